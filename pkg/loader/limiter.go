package loader

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/cilium/ebpf"

	"github.com/weir-xdp/weir/pkg/loader/internal/hook"
)

// Limiter reads one revision of a running limiter. After a change of policy or a detach it goes on
// describing that revision: see [Limiter.Current]. It is for one goroutine at a time.
type Limiter struct {
	hooks         []hook.Hook
	maps          mapSet
	manifest      *manifest // without its addresses
	now           func() instant
	querier       *querier      // made on first use
	simulatedTime time.Duration // 0 unless this is a simulation
}

// Open finds the limiter of the calling thread's network namespace. It returns [ErrNotAttached] if
// there is none.
func Open() (*Limiter, error) {
	if err := Preflight(); err != nil {
		return nil, err
	}
	// A writer may free a program between our listing it and opening it.
	const attempts = 20
	for attempt := 1; ; attempt++ {
		hooks, err := hook.List()
		if err != nil {
			return nil, err
		}
		limiter, err := openHooks(hooks)
		if !errors.Is(err, os.ErrNotExist) || attempt == attempts {
			return limiter, err
		}
	}
}

// openHooks opens the state behind the newest program. The hooks share their state, unless an
// interface has brought its own from another namespace; the next change gives it this one.
func openHooks(hooks []hook.Hook) (_ *Limiter, err error) {
	if len(hooks) == 0 {
		return nil, ErrNotAttached
	}
	l := &Limiter{hooks: hooks, now: thisInstant}
	seen := map[ebpf.ProgramID]bool{}
	for _, h := range hooks {
		if seen[h.Program] {
			continue
		}
		seen[h.Program] = true
		maps, err := mapsOf(h.Program)
		var m *manifest
		if err == nil {
			m, err = readManifest(maps)
		}
		if err == nil && (l.manifest == nil || m.Revision > l.manifest.Revision) {
			l.manifest, l.maps, maps = m, maps, l.maps
		}
		maps.close()
		if err != nil {
			l.Close()
			return nil, fmt.Errorf("%s: %w", h.Name, err)
		}
	}
	return l, nil
}

func mapsOf(id ebpf.ProgramID) (mapSet, error) {
	program, err := ebpf.NewProgramFromID(id)
	if err != nil {
		return nil, err
	}
	defer program.Close()
	info, err := program.Info()
	if err != nil {
		return nil, err
	}
	ids, _ := info.MapIDs()
	maps := mapSet{}
	for _, id := range ids {
		m, err := ebpf.NewMapFromID(id)
		if err != nil {
			return maps, err
		}
		info, err := m.Info()
		if err != nil {
			_ = m.Close()
			return maps, err
		}
		maps[info.Name] = m
	}
	return maps, nil
}

// Close releases the handle. The limiter goes on running.
func (l *Limiter) Close() {
	l.querier.close()
	l.maps.close()
}

// Current reports whether this revision is still the one attached, on the same interfaces.
func (l *Limiter) Current() (bool, error) {
	hooks, err := hook.List()
	if err != nil || len(hooks) != len(l.hooks) {
		return false, err
	}
	for i, h := range hooks {
		if h.Program != l.hooks[i].Program || h.Name != l.hooks[i].Name {
			return false, nil
		}
	}
	return true, nil
}

// Interfaces returns the names of the protected interfaces.
func (l *Limiter) Interfaces() []string {
	names := make([]string, len(l.hooks))
	for i, h := range l.hooks {
		names[i] = h.Name
	}
	return names
}

// Config returns the running policy, with a copy of every list as it was when applied.
func (l *Limiter) Config() (Config, error) {
	m, err := readWholeManifest(l.maps)
	if err != nil {
		return Config{}, err
	}
	return m.Config, nil
}

// Outline is Config without the addresses in the lists, so it costs nothing. The caller must not
// change it.
func (l *Limiter) Outline() Config { return l.manifest.Config }

// Revision grows by one with each change of policy.
func (l *Limiter) Revision() uint64 { return l.manifest.Revision }

// Trial returns how long the policy has left to be confirmed, which is negative once it is overdue.
// pending is false if it needs no confirmation.
func (l *Limiter) Trial() (left time.Duration, pending bool) {
	if l.manifest.Trial == nil {
		return 0, false
	}
	return l.manifest.Trial.Deadline - l.now().kernel, true
}
