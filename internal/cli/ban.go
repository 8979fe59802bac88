package cli

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/banstore"
	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

func init() { register(newBanCommand) }

type banOptions struct {
	span   spanFlag
	reason string
	force  bool
}

func newBanCommand() *cobra.Command {
	var options banOptions
	cmd := &cobra.Command{
		Use:   "ban ADDR|CIDR...",
		Short: "Drop everything from addresses, for a time or for good",
		Long: `Drop everything from addresses, prefixes or ranges. "-" reads a list from
standard input, in any form that a deny file may have. All are banned or none.

Without --for a ban is permanent. Banning again replaces the time and reason.
Bans are saved, so they outlast apply, detach and a reboot. The policy's allow
list beats a ban.

A bare IPv6 address bans only that /128. One client usually holds a whole /64,
so ban that.`,
		Example: `  weir ban 203.0.113.7 --for 1h --reason "login guessing"
  weir ban 198.51.100.0/24 2001:db8:1:2::/64
  weir ban - --for 7d < scanners.txt`,
		Args:              needAddresses,
		ValidArgsFunction: cobra.NoFileCompletions,
		PreRun:            dieOnInterrupt,
		RunE:              options.run,
	}
	cmd.Flags().Var(&options.span, "for", "lift the ban after `TIME`, such as 10m, 1h or 7d (default: never)")
	cmd.Flags().StringVar(&options.reason, "reason", "", "note `TEXT` with the ban, for weir bans")
	cmd.Flags().BoolVar(&options.force, "force", false, forceUsage)
	return withFleetBan(cmd, &options)
}

func (o *banOptions) run(cmd *cobra.Command, args []string) error {
	if len(o.reason) > loader.MaxBanReason {
		return usagef("--reason has %d bytes; shorten it to %d", len(o.reason), loader.MaxBanReason)
	}
	prefixes, err := readBanTargets(cmd, args, policy.ListOptions{Force: o.force})
	if err != nil {
		return err
	}
	editor, running, err := startEditing(cmd)
	if err != nil {
		return err
	}
	defer editor.Close()
	store, err := storeInUse(cmd, running)
	if err == nil && !o.force {
		err = guardBans(running, prefixes)
	}
	if err == nil {
		err = checkRoomForBans(store, running, prefixes)
	}
	if err != nil {
		return err
	}

	// The store goes first: after a kill between the two, apply or attach adds what the kernel lacks.
	bans := o.bans(prefixes)
	err = changeBans(editor, store, running, func() error {
		if err := saveBans(store, bans); err != nil || running == nil {
			return err
		}
		if err := editor.Ban(bans...); err != nil {
			return errors.Join(err, unsaveBans(store, running, prefixes))
		}
		return nil
	})
	if err != nil {
		return err
	}
	return o.report(cmd, store, running, prefixes)
}

func (o *banOptions) bans(prefixes []netip.Prefix) []loader.Ban {
	ban := loader.Ban{Since: time.Now(), Reason: o.reason}
	if o.span > 0 {
		ban.Until = ban.Since.Add(time.Duration(o.span))
	}
	bans := make([]loader.Ban, len(prefixes))
	for i, prefix := range prefixes {
		ban.Prefix = prefix
		bans[i] = ban
	}
	return bans
}

// checkRoomForBans reads the bans themselves only if their count leaves a doubt, or weir is detached.
func checkRoomForBans(store banstore.Store, running *loader.Limiter, prefixes []netip.Prefix) error {
	if running != nil {
		snapshot, err := running.Snapshot()
		if err != nil || snapshot.Bans+len(prefixes) <= loader.MaxBans {
			return err
		}
	}
	held, err := bansInForce(store, running)
	if err != nil {
		return err
	}
	total := len(prefixes)
	for _, ban := range held {
		if !holdsPrefix(prefixes, ban.Prefix) {
			total++
		}
	}
	if total > loader.MaxBans {
		return fmt.Errorf("that would make %s bans: %w", render.Count(total), loader.ErrTooManyBans)
	}
	return nil
}

// unsaveBans makes the store agree with the kernel about prefixes that the kernel has refused,
// or the next attach would fail on them too.
func unsaveBans(store banstore.Store, running *loader.Limiter, prefixes []netip.Prefix) error {
	held, err := ownBans(running)
	if err != nil {
		return err
	}
	held = slices.DeleteFunc(held, func(ban loader.Ban) bool { return !holdsPrefix(prefixes, ban.Prefix) })
	absent := slices.DeleteFunc(slices.Clone(prefixes), func(prefix netip.Prefix) bool {
		_, found := slices.BinarySearchFunc(held, loader.Ban{Prefix: prefix}, compareBans)
		return found
	})
	return errors.Join(store.Remove(absent), saveBans(store, held))
}

// term says how long the bans last.
func (o *banOptions) term() string {
	if o.span == 0 {
		return "permanently"
	}
	return "for " + o.span.String()
}

func (o *banOptions) report(cmd *cobra.Command, store banstore.Store, running *loader.Limiter, prefixes []netip.Prefix) error {
	sayf(cmd, "banned %s %s", describePrefixes(prefixes), o.term())
	switch {
	case running == nil:
		warnf(cmd, "weir is not attached, so nothing is dropped until: weir attach IFACE")
		return nil
	case running.Outline().Observe:
		warnf(cmd, observingAdvice)
	}
	if store.Dir == "" {
		sayf(cmd, "note: weir was attached with no --state-dir, so bans end when it is detached")
	}
	return running.WithLists(func(p *policy.Policy) error {
		if allowed := prefixesTouching(p.Allow, prefixes); len(allowed) > 0 {
			warnf(cmd, "allow overrides the ban of %s: addresses in the policy's allow list still pass", describePrefixes(allowed))
		}
		return nil
	})
}
