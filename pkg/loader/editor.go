package loader

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"

	"github.com/weir-xdp/weir/pkg/loader/internal/hook"
)

// ErrNoTrial means that the running policy does not await confirmation.
var ErrNoTrial = errors.New("no policy is waiting to be confirmed")

// Editor changes the limiter of one network namespace. Only one exists there at a time, so what it
// reads stays true until it writes. Each change is all or nothing, even if the process is killed.
type Editor struct {
	unlock  func()
	running *Limiter
}

// Edit waits until no other editor is open in the calling thread's network namespace. Use the editor
// from that namespace.
func Edit() (*Editor, error) {
	if err := Preflight(); err != nil {
		return nil, err
	}
	unlock, err := hook.Lock()
	if err != nil {
		return nil, err
	}
	return &Editor{unlock: unlock}, nil
}

// Close lets the next editor in.
func (e *Editor) Close() {
	e.forget()
	e.unlock()
}

func (e *Editor) forget() {
	if e.running != nil {
		e.running.Close()
		e.running = nil
	}
}

// Running returns the running limiter, or [ErrNotAttached]. The editor closes it at its next change
// of policy or interfaces.
func (e *Editor) Running() (_ *Limiter, err error) {
	if e.running == nil {
		e.running, err = Open()
	}
	return e.running, err
}

// Attach protects interfaces, and runs config on them and on those already protected. The bans are
// in force from the first packet. The notes tell of each choice that the caller did not make, such as
// a slower mode. A policy that awaits confirmation still does afterwards.
func (e *Editor) Attach(interfaces []string, mode Mode, config Config, bans ...Ban) (notes []string, err error) {
	if err := hook.Check(interfaces, mode); err != nil {
		return nil, err
	}
	running, err := e.Running()
	if err != nil && !errors.Is(err, ErrNotAttached) {
		return nil, err
	}
	defer e.forget()
	next := &manifest{Config: config}
	if running != nil && running.manifest.Trial != nil {
		whole, err := readWholeManifest(running.maps)
		if err != nil {
			return nil, err
		}
		next.Trial = whole.Trial
	}
	d, err := prepare(next, running)
	if err != nil {
		return nil, err
	}
	defer d.close()
	if err := addBans(d.maps, thisInstant(), bans); err != nil {
		return nil, err
	}

	// The interfaces that are protected go first, so that a kill leaves them all on one policy.
	if running != nil {
		if err := d.replace(running.hooks); err != nil {
			return nil, err
		}
	}
	return hook.Attach(interfaces, mode, d.program)
}

func prepare(next *manifest, running *Limiter) (*datapath, error) {
	if next.Policy == nil {
		return nil, errors.New("the configuration has no policy")
	}
	next.AppliedAt = time.Now()
	return newDatapath(next, running, kernelNow(), btf.NewCache())
}

func (d *datapath) replace(hooks []hook.Hook) error {
	for _, h := range hooks {
		if _, err := d.program(h.Variant); err != nil {
			return err
		}
	}
	return d.takeOver(kernelNow, func() error { return hook.Swap(hooks, d.program) })
}

// Apply replaces the running policy in place. Buckets, regulars, bans and counters carry over by rule
// name. It settles any policy that awaited confirmation.
func (e *Editor) Apply(config Config) error {
	return e.change(func(*Limiter) (*manifest, error) { return &manifest{Config: config}, nil })
}

// Try is Apply with a way back: the policy before it, lists included, stays in the kernel until
// [Editor.Confirm] or [Editor.RollBack]. The caller arranges for one of them to follow, within the
// time that [Limiter.Trial] counts down. A second Try keeps the last confirmed policy as its way back.
func (e *Editor) Try(config Config, within time.Duration) error {
	return e.change(func(running *Limiter) (*manifest, error) {
		m, err := readWholeManifest(running.maps)
		if err != nil {
			return nil, err
		}
		previous := m.Config
		if m.Trial != nil {
			previous = m.Trial.Previous
		}
		return &manifest{Config: config, Trial: &trial{Deadline: kernelNow() + within, Previous: previous}}, nil
	})
}

// Confirm keeps the policy on trial, or returns [ErrNoTrial].
func (e *Editor) Confirm() error { return e.endTrial(func(m *manifest) Config { return m.Config }) }

// RollBack returns to the policy before the one on trial, or returns [ErrNoTrial].
func (e *Editor) RollBack() error {
	return e.endTrial(func(m *manifest) Config { return m.Trial.Previous })
}

func (e *Editor) endTrial(choose func(*manifest) Config) error {
	return e.change(func(running *Limiter) (*manifest, error) {
		if running.manifest.Trial == nil {
			return nil, ErrNoTrial
		}
		m, err := readWholeManifest(running.maps)
		if err != nil {
			return nil, err
		}
		return &manifest{Config: choose(m)}, nil
	})
}

func (e *Editor) change(describe func(running *Limiter) (*manifest, error)) error {
	running, err := e.Running()
	if err != nil {
		return err
	}
	next, err := describe(running)
	if err != nil {
		return err
	}
	defer e.forget()
	d, err := prepare(next, running)
	if err != nil {
		return err
	}
	defer d.close()
	return d.replace(running.hooks)
}

// Detach removes weir from the named interfaces, or from all, and returns those that it was on. The
// limiter's state goes with the last one. It works whichever version of weir attached.
func (e *Editor) Detach(interfaces ...string) (detached []string, err error) {
	hooks, err := hook.List()
	if err != nil {
		return nil, err
	}
	var unprotected []string
	for _, name := range interfaces {
		if !slices.ContainsFunc(hooks, func(h hook.Hook) bool { return h.Name == name }) {
			unprotected = append(unprotected, name)
		}
	}
	if len(unprotected) > 0 {
		if _, err := hook.Inspect(unprotected); err != nil { // a misspelt name must not look like success
			return nil, err
		}
	}
	hooks = slices.DeleteFunc(hooks, func(h hook.Hook) bool {
		return len(interfaces) > 0 && !slices.Contains(interfaces, h.Name)
	})
	for _, h := range hooks {
		detached = append(detached, h.Name)
	}

	defer e.forget()
	var d *datapath
	err = hook.Detach(hooks, func(variant hook.Variant) (*ebpf.Program, error) {
		if d == nil {
			if d, err = e.rebuild(); err != nil {
				return nil, fmt.Errorf("wake an upper device: %w", err)
			}
		}
		return d.program(variant)
	})
	if d != nil {
		d.close()
	}
	if err != nil {
		return nil, err
	}
	return detached, nil
}

// rebuild makes another datapath for the running policy.
func (e *Editor) rebuild() (*datapath, error) {
	running, err := e.Running()
	if err != nil {
		return nil, err
	}
	m, err := readWholeManifest(running.maps)
	if err != nil {
		return nil, err
	}
	return prepare(&manifest{Config: m.Config, Trial: m.Trial}, running)
}
