package cli

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/guard"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

const forceUsage = "go ahead even if that blocks your SSH client, a gateway or a resolver, or a prefix is shorter than /8"

// policyChange is what attach or apply is about to do, as far as it could lock the operator out.
type policyChange struct {
	running  *loader.Limiter // nil at the first attach
	next     loader.Config
	restored []loader.Ban // saved bans that the kernel does not yet have
	widens   bool         // more interfaces will be protected
}

// guard refuses a change that newly blocks an address that the operator depends on.
func (c policyChange) guard(cmd *cobra.Command) error {
	if len(c.next.Policy.Deny) == 0 && len(c.restored) == 0 && c.running == nil {
		return nil
	}
	peers, err := guard.Peers()
	if err != nil {
		return fmt.Errorf("%w; use --force to go on without the lock-out check", err)
	}
	banned, blocked, err := c.standing(peers)
	if err != nil {
		return err
	}
	change := func(verb string, blocks func(netip.Addr) bool) guard.Change {
		return guard.Change{
			Verb: verb, Blocks: blocks, Allowed: c.next.Policy.Allow.Contains,
			Already: func(addr netip.Addr) bool { return blocked[addr] },
		}
	}
	// A saved ban passed the guard when it was made, and must not keep weir from starting at boot.
	// Only an operator who is logged in through it is a reason to stop.
	restored := change("restore the saved ban of", guard.Within(peers, prefixesOfBans(c.restored)))
	logins := slices.DeleteFunc(slices.Clone(peers), func(peer guard.Peer) bool { return peer.Role != guard.SSH })
	err = errors.Join(
		guard.Check(peers, change("deny", c.next.Policy.Deny.Contains)),
		adviseUnban(guard.Check(peers, change("enforce the ban of", func(addr netip.Addr) bool { return banned[addr] }))),
		adviseUnban(guard.Check(logins, restored)),
	)
	switch {
	case err != nil && c.next.Observe:
		warnf(cmd, "nothing is dropped yet, but --enforce will stop here: %v", err)
	case err != nil:
		return err
	}
	for _, peer := range peers {
		if peer.Role != guard.SSH && guard.Check([]guard.Peer{peer}, restored) != nil {
			warnf(cmd, "a saved ban blocks %s (%s); see weir bans", peer.Addr, peer.Role)
		}
	}
	return nil
}

func adviseUnban(err error) error {
	if err != nil {
		return fmt.Errorf("%w (weir unban lifts a ban)", err)
	}
	return nil
}

// standing returns the peers that the kernel holds a ban for, and those whose packets it drops.
func (c policyChange) standing(peers []guard.Peer) (banned, blocked map[netip.Addr]bool, err error) {
	if c.running == nil {
		return nil, nil, nil
	}
	banned, blocked = map[netip.Addr]bool{}, map[netip.Addr]bool{}
	err = c.running.WithLists(func(p *policy.Policy) error {
		for _, peer := range peers {
			bans, err := c.running.BansOf(peer.Addr)
			if err != nil {
				return err
			}
			banned[peer.Addr] = len(bans) > 0
			blocked[peer.Addr] = (len(bans) > 0 || p.Deny.Contains(peer.Addr)) &&
				!p.Allow.Contains(peer.Addr) && !c.running.Outline().Observe
		}
		return nil
	})
	for _, peer := range peers {
		// The operator may be logged in through an interface that is not protected yet.
		if c.widens && peer.Role == guard.SSH {
			delete(blocked, peer.Addr)
		}
	}
	return banned, blocked, err
}

// guardBans refuses to ban an address that the operator depends on, unless allow covers it.
func guardBans(running *loader.Limiter, prefixes []netip.Prefix) error {
	peers, err := guard.Peers()
	if err != nil {
		return fmt.Errorf("%w; use --force to go on without the lock-out check", err)
	}
	change := guard.Change{Verb: "ban", Blocks: guard.Within(peers, slices.Values(prefixes))}
	if running == nil {
		return guard.Check(peers, change)
	}
	return running.WithLists(func(p *policy.Policy) error {
		change.Allowed = p.Allow.Contains
		return guard.Check(peers, change)
	})
}
