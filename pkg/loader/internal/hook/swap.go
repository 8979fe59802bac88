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
			swap, err := t.swap(d)
			if err != nil {
				return err
			}
			steps = append(steps, swap...)
		}
		return t.run(steps...)
	})
	return err
}

func (t *transaction) swap(d *device) ([]step, error) {
	if !d.hooked() {
		return nil, fmt.Errorf("%s: weir's program was removed during the change; try again", quote(d.Name))
	}
	covered := d.cover((*device).hooked).full()
	if covered {
		// It is still in XDP only if the devices were stacked after attaching.
		if err := t.rest(d); err != nil {
			return nil, err
		}
	}
	s, err := t.replace(d.hooks[0], covered)
	if err != nil {
		return nil, err
	}
	leftovers, err := t.removeAll(d.hooks[1:])
	return append([]step{s}, leftovers...), err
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
		if err := t.settle(leaving, stays); err != nil {
			return err
		}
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
// Upper devices come first, because XDP on one pins the programs below it.
func (n *network) devicesOf(hooks []Hook) []*device {
	var devices []*device
	for _, h := range hooks {
		if d := n.byIndex[h.Index]; d != nil && !slices.Contains(devices, d) {
			devices = append(devices, d)
		}
	}
	slices.SortStableFunc(devices, func(a, b *device) int { return b.height() - a.height() })
	return devices
}
