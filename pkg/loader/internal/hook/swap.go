package hook

import (
	"fmt"
	"slices"
)

// Swap replaces the hooks' programs in place, all or none, in one system call.
// A device that has gained an unprotected port is woken, since charging some
// packets twice is safer than leaving a path open; Hook.Warning says so.
func Swap(hooks []Hook, programs Programs) error {
	_, err := transact(programs, func(t *transaction) error {
		var steps []step
		for _, d := range t.devicesOf(hooks) {
			if !d.hooked() {
				return fmt.Errorf("%s: weir's program was removed during the change; try again", quote(d.Name))
			}
			s, err := t.replace(d.hooks[0], d.cover((*device).hooked).full())
			if err != nil {
				return err
			}
			leftovers, err := t.removeAll(d.hooks[1:])
			if err != nil {
				return err
			}
			steps = append(append(steps, s), leftovers...)
		}
		return t.run(steps...)
	})
	return err
}

// Detach removes the hooks, all or none. It calls programs only to wake an
// upper device that relied on them, which it does first.
func Detach(hooks []Hook, programs Programs) error {
	_, err := transact(programs, func(t *transaction) error {
		leaving := t.devicesOf(hooks)
		stays := func(d *device) bool { return d.hooked() && !slices.Contains(leaving, d) }
		if d, c := t.partlyCovered(leaving, stays); d != nil {
			return partialCoverError(d, c, fmt.Sprintf("run: weir detach %[1]s %[2]s, or: weir detach %[1]s %[3]s",
				words(namesOf(leaving)), words(c.by), quote(d.Name)))
		}
		if err := t.settle(stays); err != nil {
			return err
		}
		// Upper devices go first: XDP on one pins the programs below it.
		slices.SortStableFunc(leaving, func(a, b *device) int { return b.height() - a.height() })
		var doomed []Hook
		for _, d := range leaving {
			doomed = append(doomed, d.hooks...)
		}
		steps, err := t.removeAll(doomed)
		if err != nil {
			return err
		}
		return t.run(steps...)
	})
	return err
}

func (t *transaction) removeAll(hooks []Hook) ([]step, error) {
	steps := make([]step, len(hooks))
	for i, h := range hooks {
		var err error
		if steps[i], err = t.remove(h); err != nil {
			return nil, err
		}
	}
	return steps, nil
}

// devicesOf returns each hook's device once, without those since deleted.
func (n *network) devicesOf(hooks []Hook) []*device {
	var devices []*device
	for _, h := range hooks {
		if d := n.byIndex[h.Index]; d != nil && !slices.Contains(devices, d) {
			devices = append(devices, d)
		}
	}
	return devices
}
