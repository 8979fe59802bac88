package fleet

import (
	"errors"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/weir-xdp/weir/internal/guard"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

const (
	// auditInterval is how often the kernel is asked whether someone else has changed its bans.
	auditInterval = time.Second
	// guardInterval is how often a refused ban is tried again.
	guardInterval = 10 * time.Second
	// endTolerance is the difference between two readings of one ban's end that is only latency.
	endTolerance = 500 * time.Millisecond
)

// enforcer keeps the kernel's fleet bans equal to the follower's copy. An operator's ban of the same
// prefix stays as it is, and the fleet's takes over when that has gone.
type enforcer struct {
	*follower

	peers func() ([]guard.Peer, error)
	log   *slog.Logger

	adopted  bool // the fleet bans that an earlier process left in the kernel have been found
	revision uint64
	audited  time.Time
	revisit  map[netip.Prefix]time.Time // the fleet's ban ends, the operator's does, or the guard may relent
	nextDue  time.Time                  // the earliest of those, or earlier
	refused  map[netip.Prefix]bool
}

// enforce does nothing, and takes no lock, unless something has changed.
func (e *enforcer) enforce(now time.Time) error {
	if e.bans == nil {
		return nil
	}
	if !now.Before(e.nextDue) {
		e.markDue(now)
	}
	if len(e.changed) == 0 && (now.Sub(e.audited) < auditInterval || e.adopted && len(e.bans) == 0) {
		return nil
	}
	e.audited = now
	limiter, err := loader.Open()
	if errors.Is(err, loader.ErrNotAttached) {
		clear(e.changed) // the next limiter has another revision, so all are looked at then
		e.adopted, e.revision = true, 0
		return nil
	}
	if err != nil {
		return err
	}
	err = e.audit(limiter)
	limiter.Close()
	if err != nil || len(e.changed) == 0 {
		return err
	}
	return e.edit()
}

func (e *enforcer) markDue(now time.Time) {
	e.nextDue = now.Add(time.Hour)
	for prefix, at := range e.revisit {
		if at.After(now) {
			e.schedule(prefix, at)
			continue
		}
		delete(e.revisit, prefix)
		if !e.bans[prefix].inForce(now) {
			delete(e.bans, prefix)
			delete(e.refused, prefix)
		}
		e.changed[prefix] = true
	}
}

// schedule has a prefix looked at again at a time, or sooner.
func (e *enforcer) schedule(prefix netip.Prefix, at time.Time) {
	if before, known := e.revisit[prefix]; !known || at.Before(before) {
		e.revisit[prefix] = at
	}
	if at.Before(e.nextDue) {
		e.nextDue = at
	}
}

// audit marks the prefixes that the kernel may have wrong.
func (e *enforcer) audit(limiter *loader.Limiter) error {
	revision, err := limiter.BanRevision()
	if err != nil || revision == e.revision {
		return err
	}
	if !e.adopted {
		held, err := limiter.Bans()
		if err != nil {
			return err
		}
		for _, ban := range held {
			if Owns(ban.Reason) {
				e.changed[ban.Prefix] = true
			}
		}
	}
	for prefix := range e.bans {
		e.changed[prefix] = true
	}
	e.adopted, e.revision = true, revision
	return nil
}

func (e *enforcer) edit() error {
	editor, err := loader.Edit()
	if err != nil {
		return err
	}
	defer editor.Close()
	limiter, err := editor.Running()
	if err == nil {
		err = e.audit(limiter) // now that nobody else can write
	}
	if err != nil {
		return err
	}
	add, lift, err := e.plan(limiter)
	if err == nil && len(lift) > 0 {
		_, err = editor.Unban(lift...)
	}
	if err == nil && len(add) > 0 {
		if add, err = e.guarded(limiter, add); err == nil {
			err = editor.Ban(add...)
		}
	}
	if err != nil {
		return err
	}
	e.changed = map[netip.Prefix]bool{}
	e.revision, err = limiter.BanRevision()
	return err
}

func (e *enforcer) plan(limiter *loader.Limiter) (add []loader.Ban, lift []netip.Prefix, err error) {
	for prefix := range e.changed {
		held, left, err := limiter.ExactBan(prefix)
		if err != nil {
			return nil, nil, err
		}
		now, wanted, ours := time.Now(), e.bans[prefix], left > 0 && Owns(held.Reason)
		if wanted.Reason != nil && !wanted.end.IsZero() {
			e.schedule(prefix, wanted.end)
		}
		sameEnd := wanted.end.IsZero() == held.Until.IsZero() &&
			(wanted.end.IsZero() || (wanted.end.Sub(now)-left).Abs() < endTolerance)
		switch {
		case !wanted.inForce(now):
			delete(e.refused, prefix)
			if ours && left > endTolerance/10 { // otherwise it is running out by itself
				lift = append(lift, prefix)
			}
		case left > 0 && !ours:
			delete(e.refused, prefix)
			if !held.Until.IsZero() {
				e.schedule(prefix, now.Add(left))
			}
		case !ours || !sameEnd || held.Reason != wanted.marked():
			ban := loader.Ban{Prefix: prefix, Reason: wanted.marked()}
			if !wanted.end.IsZero() {
				ban.Until = now.Add(wanted.end.Sub(now)) // by the wall clock as it is now
			}
			add = append(add, ban)
		}
	}
	return add, lift, nil
}

// guarded leaves out the bans that would cut this host off from someone it depends on.
func (e *enforcer) guarded(limiter *loader.Limiter, bans []loader.Ban) (safe []loader.Ban, err error) {
	peers, err := e.peers()
	if err != nil {
		return nil, err
	}
	exposed := map[netip.Addr]guard.Role{}
	err = limiter.WithLists(func(p *policy.Policy) error {
		for _, peer := range peers {
			if !p.Allow.Contains(peer.Addr) {
				exposed[peer.Addr] = peer.Role
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	addrs := slices.Collect(maps.Keys(exposed))
	for _, ban := range bans {
		i := slices.IndexFunc(addrs, ban.Prefix.Contains)
		if i < 0 {
			delete(e.refused, ban.Prefix)
			safe = append(safe, ban)
			continue
		}
		if !e.refused[ban.Prefix] {
			e.log.Warn("fleet_ban_refused", "prefix", ban.Prefix.String(), "protects", addrs[i].String(), "role", string(exposed[addrs[i]]))
		}
		e.refused[ban.Prefix] = true
		e.schedule(ban.Prefix, time.Now().Add(guardInterval))
	}
	return safe, nil
}
