package loader

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/cilium/ebpf"

	"github.com/weir-xdp/weir/internal/xdp"
	"github.com/weir-xdp/weir/pkg/loader/internal/compile"
	"github.com/weir-xdp/weir/pkg/policy"
)

// Bans returns the operator's bans that are in force, in order of address.
func (l *Limiter) Bans() ([]Ban, error) {
	now, reasons := l.now(), map[uint64]string{}
	most, err := bansHeld(l.maps)
	if err != nil {
		return nil, err
	}
	bans := slices.Grow([]Ban(nil), most)
	err = eachEntry(l.maps[xdp.WeirMapBans], func(keys []xdp.WeirBanKey, values []xdp.WeirBan) error {
		for i := range keys {
			if values[i].Until > xdp.Word(now.kernel) {
				bans = append(bans, l.describeBan(&keys[i], &values[i], reasons))
			}
		}
		return nil
	})
	sortBans(bans)
	return bans, err
}

// BanMark returns a number that the limiter keeps for its caller, such as the version of a file of
// bans that it is known to hold. It starts as 0.
func (l *Limiter) BanMark() (mark uint64, err error) {
	err = l.maps.withControl(func(control *xdp.WeirControl) error {
		mark = control.BanMark
		return nil
	})
	return mark, err
}

// ComparePrefixes is the order in which bans are listed. For masked prefixes it is that of
// [netip.Prefix.Compare], without the cost of masking them again.
func ComparePrefixes(a, b netip.Prefix) int {
	return cmp.Or(a.Addr().Compare(b.Addr()), a.Bits()-b.Bits())
}

func sortBans(bans []Ban) {
	slices.SortFunc(bans, func(a, b Ban) int { return ComparePrefixes(a.Prefix, b.Prefix) })
}

func (l *Limiter) describeBan(key *xdp.WeirBanKey, value *xdp.WeirBan, reasons map[uint64]string) Ban {
	text, known := reasons[value.Reason]
	if !known {
		var reason xdp.WeirBanReason
		_ = l.maps[xdp.WeirMapBanReasons].Lookup(&value.Reason, &reason) // a ban may have none
		text = string(reason.Text[:reason.Length])
		reasons[value.Reason] = text
	}
	ban := Ban{
		Prefix: netip.PrefixFrom(key.Address.Addr(xdp.WeirFamily(key.Family)), int(key.Length)),
		Since:  time.Unix(0, value.SinceUnixNano),
		Reason: text,
	}
	if value.UntilUnixNano != 0 {
		ban.Until = time.Unix(0, value.UntilUnixNano)
	}
	return ban
}

// BansOf returns the operator's bans in force that hold an address, narrowest first.
func (l *Limiter) BansOf(addr netip.Addr) ([]Ban, error) {
	var bans []Ban
	now := l.now()
	for length := addr.BitLen(); length >= 0; length-- {
		var value xdp.WeirBan
		key := keyOfBan(netip.PrefixFrom(addr, length))
		if err := l.maps[xdp.WeirMapBans].Lookup(&key, &value); err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
			return nil, fmt.Errorf("look up a ban: %w", err)
		}
		if value.Until > xdp.Word(now.kernel) {
			bans = append(bans, l.describeBan(&key, &value, map[uint64]string{}))
		}
	}
	return bans, nil
}

// bansHeld reads no ban, so it includes expired ones not yet swept.
func bansHeld(maps mapSet) (count int, err error) {
	err = maps.withControl(func(control *xdp.WeirControl) error {
		count = int(control.Bans)
		return nil
	})
	return count, err
}

// countBans is exact while there are few. Beyond that it is bansHeld.
func countBans(maps mapSet, now instant) (int, error) {
	count, err := bansHeld(maps)
	if err != nil || count == 0 || count > fewBans {
		return count, err
	}
	count = 0
	err = eachEntry(maps[xdp.WeirMapBans], func(_ []xdp.WeirBanKey, bans []xdp.WeirBan) error {
		for _, ban := range bans {
			if ban.Until > xdp.Word(now.kernel) {
				count++
			}
		}
		return nil
	})
	return count, err
}

// AutoBans returns the automatic bans in force, in order of address.
func (l *Limiter) AutoBans() ([]Ban, error) {
	enforces := func(rule policy.Rule) bool { return rule.Ban != nil && !rule.Observe && !l.manifest.Observe }
	if !slices.ContainsFunc(l.manifest.Policy.Rules, enforces) {
		return nil, nil
	}
	var bans []Ban
	err := l.eachAutoBan(func(_ xdp.WeirBucketKey, rule *policy.Rule, ban Ban) {
		// A ban made under a longer prefix length matches no packet now.
		if enforces(*rule) && ban.Prefix == ban.Prefix.Masked() {
			ban.Reason = "over its limit for " + policy.FormatDuration(rule.Ban.After)
			bans = append(bans, ban)
		}
	})
	sortBans(bans)
	return bans, err
}

// eachAutoBan visits the automatic bans that have not expired. That includes those that the policy
// suspends, which a later one would bring back.
func (l *Limiter) eachAutoBan(visit func(xdp.WeirBucketKey, *policy.Rule, Ban)) error {
	rules := map[uint32]*policy.Rule{}
	for _, rule := range compile.Rules(l.manifest.Policy) {
		rules[l.manifest.Layout.Rule(rule.Name).ID] = rule
	}
	now := l.now()
	return eachEntry(l.maps[xdp.WeirMapOffenders], func(keys []xdp.WeirBucketKey, offenders []xdp.WeirOffender) error {
		for i, key := range keys {
			rule, family := rules[key.Id], xdp.WeirFamily(key.Family)
			if rule == nil || offenders[i].BannedUntil <= xdp.Word(now.kernel) {
				continue
			}
			visit(key, rule, Ban{
				Prefix: netip.PrefixFrom(key.Address.Addr(family), compile.Levels(rule)[0].PrefixLength(family)),
				Since:  now.wallTime(xdp.Duration(offenders[i].RefusedAt)),
				Until:  now.wallTime(xdp.Duration(offenders[i].BannedUntil)),
				Rule:   rule.Name,
			})
		}
		return nil
	})
}

// pardon lifts the automatic bans that overlap the prefixes, and marks those prefixes in lifted.
func (l *Limiter) pardon(prefixes []netip.Prefix, lifted []bool) error {
	wanted := policy.SetOf(prefixes...)
	var keys []xdp.WeirBucketKey
	var pardoned []netip.Prefix
	err := l.eachAutoBan(func(key xdp.WeirBucketKey, _ *policy.Rule, ban Ban) {
		if prefix := ban.Prefix.Masked(); wanted.Overlaps(prefix) {
			keys, pardoned = append(keys, key), append(pardoned, prefix)
		}
	})
	if err != nil || len(keys) == 0 {
		return err
	}
	for _, key := range keys {
		if err := l.maps[xdp.WeirMapOffenders].Delete(&key); err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
			return fmt.Errorf("lift an automatic ban: %w", err)
		}
	}
	freed := policy.SetOf(pardoned...)
	for i, prefix := range prefixes {
		lifted[i] = lifted[i] || freed.Overlaps(prefix)
	}
	return nil
}

// WithLists calls use with the running policy, whose lists lie in the kernel's memory, so that a
// lookup costs the same however long they are. use must neither change nor keep the policy.
func (l *Limiter) WithLists(use func(*policy.Policy) error) error {
	return withLists(l.maps, func(m *manifest) error { return use(m.Policy) })
}
