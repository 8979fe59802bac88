package hook

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// Reasons to refuse a change before making any of it.
var (
	ErrNoInterface  = errors.New("no such interface")
	ErrOccupied     = errors.New("another tool's XDP program is in the way")
	ErrPartialCover = errors.New("only some lower devices would be protected")
)

// Check reports what Attach would refuse before changing anything.
func Check(names []string, mode Mode) error {
	n, err := survey()
	if err != nil {
		return err
	}
	if err := n.requireOwners(); err != nil {
		return err
	}
	_, err = n.plan(names, mode)
	return err
}

// plan is a checked request to attach.
type plan struct {
	named []*device
}

// protected reports whether a device has a hook once the plan is carried out.
func (p plan) protected(d *device) bool { return d.hooked() || slices.Contains(p.named, d) }

func (n *network) plan(names []string, mode Mode) (plan, error) {
	if !slices.Contains([]Mode{Auto, Native, Generic, TC}, mode) {
		return plan{}, fmt.Errorf("unknown mode %q; use auto, native, generic or tc", mode)
	}
	named, err := n.find(names)
	if err != nil {
		return plan{}, err
	}
	p := plan{named}
	for _, d := range named {
		if _, ok := d.framing(); !ok {
			return p, fmt.Errorf("%s: its link type is %s; weir reads only Ethernet and raw IP", quote(d.Name), d.EncapType)
		}
		if other := d.blocker(); other != nil && mode.isXDP() && !d.cover(p.protected).full() {
			return p, fmt.Errorf("%s: %w (%s); use --mode tc to run beside it", quote(d.Name), ErrOccupied, d.describe(other))
		}
	}
	if d, c := n.partlyCovered(named, p.protected); d != nil {
		return p, partialCoverError(d, c, "to protect them all, run: weir attach "+words(append(namesOf(named), c.open...)))
	}
	return p, nil
}

// blocker is the device whose XDP program, another tool's, keeps weir's off d.
func (d *device) blocker() *device {
	return firstForeign(append([]*device{d}, d.uppers...))
}

func firstForeign(devices []*device) *device {
	if i := slices.IndexFunc(devices, func(d *device) bool { return d.foreignXDP != "" }); i >= 0 {
		return devices[i]
	}
	return nil
}

// describe names the program on other, from d's point of view.
func (d *device) describe(other *device) string {
	if other == d {
		return d.foreignXDP
	}
	return other.foreignXDP + ", on " + quote(other.Name)
}

// neighbourXDP is blocker, or else a lower device whose owner could no longer
// update its program if d had one.
func (d *device) neighbourXDP() *device {
	if other := d.blocker(); other != nil {
		return other
	}
	return firstForeign(d.lowers)
}

// Attach protects all the named interfaces or none. One that is already
// protected keeps its program, unless mode is explicit and differs. The notes
// tell the operator of every choice that they did not ask for.
func Attach(names []string, mode Mode, programs Programs) (notes []string, err error) {
	return transact(programs, func(t *transaction) error {
		p, err := t.plan(names, mode)
		if err != nil {
			return err
		}
		// Upper hooks leave XDP first, or the kernel would refuse the lower ones.
		for _, d := range t.devices {
			if d.hooked() && d.cover(p.protected).full() {
				if err := t.move(d, TC); err != nil {
					return err
				}
			}
		}
		for _, d := range p.named {
			if err := t.protect(d, mode, d.cover(p.protected).full()); err != nil {
				return err
			}
		}
		if err := t.settle(p.named, (*device).hooked); err != nil {
			return err
		}
		for _, d := range t.devices {
			if c := d.cover(p.protected); d.hooked() && c.full() && d.restsOn(p.named) {
				t.note(d, "standing by in tc mode, because its packets are already charged on %s", list(c.by))
			}
		}
		return nil
	})
}

func (t *transaction) protect(d *device, mode Mode, covered bool) error {
	switch {
	case d.hooked() && (covered || mode == Auto):
		return t.move(d, d.hooks[0].Mode)
	case d.hooked():
		return t.move(d, mode)
	case covered:
		return t.place(d, TC, true)
	case mode != Auto:
		return t.place(d, mode, false)
	}
	if other := d.neighbourXDP(); other != nil {
		t.note(d, "another tool has an XDP program (%s); attached in tc mode, behind it, which is slower", d.describe(other))
		return t.place(d, TC, false)
	}
	var refused *noNativeError
	if err := t.place(d, Native, false); !errors.As(err, &refused) {
		return err
	}
	t.note(d, "%s; attached in %s mode, which is slower%s", refused.cause, fallback, refused.fix)
	return t.place(d, fallback, false)
}

// rest moves a device that is already covered to tc. The new hook stands by
// from the start, so no packet meets its program before the others change.
func (t *transaction) rest(d *device) error {
	if !d.has(TC) {
		if err := t.place(d, TC, true); err != nil {
			return err
		}
	}
	return t.move(d, TC)
}

// move leaves a protected device with one hook, in the given mode. The new
// hook goes on before the old one comes off, so there is no gap.
func (t *transaction) move(d *device, mode Mode) error {
	if !d.has(mode) && mode.isXDP() && (d.has(Native) || d.has(Generic)) {
		// Native and generic exclude each other, so tc holds the interface meanwhile.
		notes := t.notes
		if err := t.move(d, TC); err != nil {
			return err
		}
		t.notes = notes
	}
	if !d.has(mode) {
		if err := t.place(d, mode, d.hooks[0].Variant.Standby); err != nil {
			return err
		}
	}
	for _, h := range d.hooks {
		if h.Mode == mode {
			continue
		}
		s, err := t.remove(h)
		if err != nil {
			return err
		}
		if err := t.run(s); err != nil {
			return err
		}
	}
	return nil
}

// place adds a hook in exactly the given mode.
func (t *transaction) place(d *device, mode Mode, standby bool) error {
	h := Hook{Mode: mode, Variant: d.variant(mode, standby)}
	if mode == TC {
		return t.placeFilter(d, h)
	}
	err := t.try(d, h)
	var r *refusal
	if mode != Native || !errors.As(err, &r) {
		return err
	}
	if !h.Variant.Frags && !r.meansNoNativeXDP() {
		h.Variant.Frags = true
		if err = t.try(d, h); !errors.As(err, &r) {
			return err
		}
	}
	if r.errno == unix.EBUSY || r.errno == unix.EEXIST || r.errno == unix.ENODEV {
		return err // a race with another tool, not the driver's verdict
	}
	return d.explainRefusal(r)
}

func (r *refusal) meansNoNativeXDP() bool {
	return strings.Contains(r.reason, "does not support XDP in native mode")
}

func (t *transaction) try(d *device, h Hook) error {
	s, err := t.add(d, h)
	if err != nil {
		return err
	}
	return t.run(s)
}

// placeFilter takes the first priority that the kernel grants. BPF filters
// share one, newest first; a filter of another kind has its own to itself.
func (t *transaction) placeFilter(d *device, h Hook) error {
	h.handle = handleGuest
	if !d.hasIngress {
		err := sendOne(clsactRequest(unix.RTM_NEWQDISC, unix.NLM_F_CREATE|unix.NLM_F_EXCL, d.Index))
		if err == nil {
			h.handle = handleOwner
			t.qdiscs = append(t.qdiscs, d)
		} else if !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("%s: add a clsact qdisc: %w", quote(d.Name), err)
		}
	}
	var err error
	for h.priority = 1; int(h.priority) <= len(d.foreignFilters)+8; h.priority++ {
		if err = t.try(d, h); !errors.Is(err, unix.EINVAL) {
			break
		}
	}
	if err != nil || h.Variant.Standby {
		return err
	}
	if h.priority > 1 {
		t.note(d, "other tc filters hold the priorities before %d, and weir does not see packets that they accept or redirect; give them later priorities and attach again", h.priority)
	}
	if len(d.tcxPrograms()) > 0 {
		t.note(d, "another tool's tcx program runs first, and weir does not see packets that it accepts or redirects")
	}
	return nil
}

// settle wakes or rests the hooks that stay on or above the changed devices,
// to suit the layers below them.
func (t *transaction) settle(changed []*device, protected func(*device) bool) error {
	var steps []step
	for _, d := range t.devices {
		for _, h := range d.hooks {
			standby := d.cover(protected).full()
			if !protected(d) || standby == h.Variant.Standby || !d.restsOn(changed) {
				continue
			}
			s, err := t.replace(h, standby)
			if err != nil {
				return err
			}
			steps = append(steps, s)
		}
	}
	return t.run(steps...)
}
