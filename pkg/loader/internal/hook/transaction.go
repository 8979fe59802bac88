package hook

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// step adds, replaces or removes one program; a nil program means none.
type step struct {
	device       *device
	from, to     Hook
	old, program *ebpf.Program
}

func (s step) reversed() step {
	return step{device: s.device, from: s.to, to: s.from, old: s.program, program: s.old}
}

func (s step) request() *nl.NetlinkRequest {
	if s.to.Mode == TC {
		return filterRequest(s.to, s.old, s.program)
	}
	return xdpRequest(s.to, s.old, s.program)
}

// record keeps the survey in step with the kernel.
func (s step) record() {
	d := s.device
	d.hooks = slices.DeleteFunc(slices.Clone(d.hooks), func(h Hook) bool { return h.Mode == s.to.Mode })
	if s.program != nil {
		d.hooks = append(d.hooks, s.to)
	}
}

// transaction is a series of steps that is undone if one fails.
type transaction struct {
	*network
	programs Programs
	done     []step
	// opened keeps replaced programs alive, so that they can be put back.
	opened map[ebpf.ProgramID]*ebpf.Program
	// qdiscs are devices whose clsact is weir's, to be removed if left empty.
	qdiscs []*device
	notes  []string
}

func transact(programs Programs, change func(*transaction) error) ([]string, error) {
	n, err := survey()
	if err != nil {
		return nil, err
	}
	if err := n.requireOwners(); err != nil {
		return nil, err
	}
	t := &transaction{network: n, programs: programs, opened: map[ebpf.ProgramID]*ebpf.Program{}}
	defer t.cleanUp()
	if err := change(t); err != nil {
		return nil, errors.Join(err, t.rollBack())
	}
	return t.notes, nil
}

func (t *transaction) note(d *device, format string, args ...any) {
	t.notes = append(t.notes, quote(d.Name)+": "+fmt.Sprintf(format, args...))
}

// add plans to put a new hook on a device.
func (t *transaction) add(d *device, h Hook) (step, error) {
	program, err := t.programs(h.Variant)
	if err != nil {
		return step{}, err
	}
	info, err := program.Info()
	if err != nil {
		return step{}, fmt.Errorf("inspect the new program: %w", err)
	}
	if want := h.Variant.ProgramName(); info.Name != want {
		return step{}, fmt.Errorf("the new program is named %q, not %q, and could not be found again", info.Name, want)
	}
	h.Index, h.Name = d.Index, d.Name
	h.Program, _ = info.ID()
	return step{device: d, from: h, to: h, program: program}, nil
}

// remove plans to take a hook away.
func (t *transaction) remove(h Hook) (step, error) {
	old := t.opened[h.Program]
	if old == nil {
		var err error
		if old, err = ebpf.NewProgramFromID(h.Program); err != nil {
			return step{}, fmt.Errorf("%s: open the running program: %w", quote(h.Name), err)
		}
		t.opened[h.Program] = old
	}
	d := t.byIndex[h.Index]
	if h.handle == handleOwner {
		t.qdiscs = append(t.qdiscs, d)
	}
	return step{device: d, from: h, to: h, old: old}, nil
}

// replace plans to change a hook's program in place.
func (t *transaction) replace(h Hook, standby bool) (step, error) {
	removal, err := t.remove(h)
	if err != nil {
		return step{}, err
	}
	h.Variant.Standby = standby
	s, err := t.add(removal.device, h)
	s.from, s.old = removal.from, removal.old
	return s, err
}

// run takes the steps in one system call, and returns the first refusal.
func (t *transaction) run(steps ...step) error {
	if len(steps) == 0 {
		return nil
	}
	requests := make([]*nl.NetlinkRequest, len(steps))
	for i, s := range steps {
		requests[i] = s.request()
	}
	results, err := send(requests...)
	if err != nil {
		return err
	}
	for i, s := range steps {
		if results[i] == nil {
			s.record()
			t.done = append(t.done, s)
		} else if gone := s.old != nil && errors.Is(results[i], unix.ENODEV); err == nil && !gone {
			err = s.explain(results[i])
		}
	}
	return err
}

func (s step) explain(err error) error {
	d := s.device
	for _, upper := range d.uppers {
		if s.to.Mode == TC || !errors.Is(err, unix.EEXIST) {
			break
		}
		const blocked = "%s: the kernel allows no XDP change below %s while that has an XDP program; %s"
		if upper.foreignXDP != "" {
			return fmt.Errorf(blocked, quote(d.Name), quote(upper.Name), "stop the tool that owns it ("+upper.foreignXDP+") first")
		}
		if upper.hooked() && upper.hooks[0].Mode.isXDP() {
			return fmt.Errorf(blocked, quote(d.Name), quote(upper.Name), "first run: weir detach "+quote(upper.Name))
		}
	}
	return fmt.Errorf("%s: the kernel refuses the change in %s mode: %w", quote(d.Name), s.to.Mode, err)
}

func (t *transaction) rollBack() error {
	var steps []step
	for _, s := range slices.Backward(t.done) {
		steps = append(steps, s.reversed())
	}
	if err := t.run(steps...); err != nil {
		return fmt.Errorf("undoing the change failed too, so check weir status: %w", err)
	}
	return nil
}

func (t *transaction) cleanUp() {
	for _, program := range t.opened {
		_ = program.Close()
	}
	for _, d := range t.qdiscs {
		if !hasFilters(d, netlink.HANDLE_MIN_INGRESS) && !hasFilters(d, netlink.HANDLE_MIN_EGRESS) {
			_ = sendOne(clsactRequest(unix.RTM_DELQDISC, 0, d.Index)) // an empty clsact does no harm
		}
	}
}

// hasFilters errs toward yes.
func hasFilters(d *device, parent uint32) bool {
	filters, err := netlink.FilterList(d.link, parent)
	return err != nil || len(filters) > 0
}
