package cli

import (
	"net/netip"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

func init() { register(newInspectCommand) }

func newInspectCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "inspect ADDR",
		Short: "Explain what happens to one address's packets",
		Long: `Show the list entry, ban or rules that apply to a source address, its tokens at
each level, whether it is a regular, and how long until its next packet passes.
The rule depends on the packet, so each one that the address can match is shown,
in order. Looking costs the address nothing.`,
		Example: "  weir inspect 203.0.113.7",
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) != 1 {
				return usagef("inspect takes one address, as in weir inspect 203.0.113.7")
			}
			entry, err := policy.ParseEntry(args[0])
			if err != nil {
				return usageError{err}
			}
			// top names an IPv6 source by its prefix, so that must be accepted.
			if entry.First != entry.Last {
				sayf(cmd, "%s is many addresses; this is its first", entry)
			}
			limiter, err := loader.Open()
			if err != nil {
				return err
			}
			defer limiter.Close()
			found, err := inspect(limiter, entry.First)
			if err != nil {
				return err
			}
			if asJSON {
				return writeJSON(cmd.OutOrStdout(), found)
			}
			return found.write(cmd.OutOrStdout())
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

// fate is what decides about an address's packets.
type fate string

const (
	fateAllowed   fate = "allowed"
	fateDenied    fate = "denied"
	fateBanned    fate = "banned"
	fateLimited   fate = "limited" // some rule would refuse its next packet
	fatePassing   fate = "passing"
	fateUnmatched fate = "unmatched"
)

type inspection struct {
	Address netip.Addr `json:"address"`
	State   fate       `json:"state"`
	Observe bool       `json:"observe"`
	// Wait is the longest that a packet has to wait under any rule, or nil if none will ever pass.
	Wait  *time.Duration  `json:"wait_ns"`
	Allow *listEntry      `json:"allow,omitempty"`
	Deny  *listEntry      `json:"deny,omitempty"`
	Bans  []loader.Ban    `json:"bans"` // the operator's
	Rules []inspectedRule `json:"rules"`
}

type listEntry struct {
	Entry string `json:"entry"`          // merged with any that it touches
	File  string `json:"file,omitempty"` // empty if the entry is in the policy itself
}

type inspectedRule struct {
	stats.Source
	Match   string     `json:"match"` // in words, apart from the source address
	From    *listEntry `json:"from,omitempty"`
	Observe bool       `json:"observe,omitempty"`
}

func findEntry(list policy.List, addr netip.Addr) *listEntry {
	source, entry, found := list.Find(addr)
	if !found {
		return nil
	}
	return &listEntry{entry.String(), source.File}
}

func inspect(limiter *loader.Limiter, addr netip.Addr) (*inspection, error) {
	found := &inspection{Address: addr, Observe: limiter.Outline().Observe, Bans: []loader.Ban{}, Rules: []inspectedRule{}}
	var probes []loader.Probe
	err := limiter.WithLists(func(p *policy.Policy) error {
		found.Allow, found.Deny = findEntry(p.Allow, addr), findEntry(p.Deny, addr)
		for _, rule := range p.Rules {
			from, match := findEntry(rule.Match.From, addr), rule.Match
			if len(match.From) > 0 && from == nil || len(match.To) > 0 && !reaches(addr, match.To) {
				continue
			}
			match.From = nil
			probes = append(probes, loader.Probe{Rule: rule.Name, Addr: addr})
			found.Rules = append(found.Rules, inspectedRule{Match: match.String(), From: from, Observe: rule.Observe})
			if match.IsEmpty() {
				break // it takes all of this address's packets
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	bans, err := limiter.BansOf(addr)
	if err != nil {
		return nil, err
	}
	sources, err := limiter.Sources(probes...)
	if err != nil {
		return nil, err
	}
	for i, source := range sources {
		found.Rules[i].Source = source
		found.Rules[i].Buckets = append([]stats.Bucket{}, source.Buckets...)
	}
	found.Bans = append(found.Bans, bans...)
	found.conclude()
	return found, nil
}

// reaches reports whether a list has a destination in the address's family.
func reaches(from netip.Addr, to policy.List) bool {
	return slices.ContainsFunc(to, func(s policy.Source) bool {
		return from.Is4() && len(s.Set.V4) > 0 || from.Is6() && len(s.Set.V6) > 0
	})
}

func (found *inspection) conclude() {
	var wait time.Duration
	found.State, found.Wait = fatePassing, &wait
	for _, rule := range found.Rules {
		if !rule.Observe {
			wait = max(wait, rule.Wait)
		}
	}
	switch {
	case found.Allow != nil:
		found.State, wait = fateAllowed, 0
	case found.Deny != nil:
		found.State, found.Wait = fateDenied, nil
	case len(found.Bans) > 0:
		found.State = fateBanned
		for _, ban := range found.Bans {
			if wait = max(wait, time.Until(ban.Until)); ban.Until.IsZero() {
				found.Wait = nil
			}
		}
	case len(found.Rules) == 0:
		found.State = fateUnmatched
	case wait > 0:
		found.State = fateLimited
	}
}
