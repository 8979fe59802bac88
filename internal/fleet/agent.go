package fleet

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log/slog"
	mathrand "math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/weir-xdp/weir/internal/guard"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/stats"
)

const (
	// lease is how long the kernel goes on recording usage, and status on saying that the fleet's limit
	// holds, after the store last answered.
	lease       = 2 * time.Second
	banInterval = 200 * time.Millisecond
	// idleChecks is how many ticks pass between looks for a new policy while no source is heavy.
	idleChecks = 4

	storeRole guard.Role = "the fleet's store"
)

// Agent is one host's membership of a fleet.
type Agent struct {
	link    *link
	log     *slog.Logger
	control net.Listener

	mutex    sync.Mutex
	state    stats.Fleet
	answered time.Time
	failing  map[string]string // the last error of each loop that is failing
}

// Join prepares to join a fleet. It fails if its files cannot be read or this network namespace has an
// agent already, but not if the store is down.
func Join(ctx context.Context, target *Target, log *slog.Logger, childLog io.Writer) (*Agent, error) {
	if _, err := target.login(); err != nil {
		return nil, err
	}
	control, err := listenForCommands()
	if err != nil {
		return nil, err
	}
	return &Agent{
		link: &link{ctx: ctx, target: target, childLog: childLog}, log: log, control: control,
		state:    stats.Fleet{Serving: true, Name: target.options.Name, Store: target.String()},
		answered: time.Now(), failing: map[string]string{},
	}, nil
}

// Run works until the context given to [Join] ends. The bans stay in force afterwards.
func (a *Agent) Run() {
	go a.answerCommands()
	go a.runBans() // not waited for: it may be waiting for the writer's lock, and is safe to kill
	a.runShares()
	_ = a.control.Close()
	a.link.close()
}

// Status returns the agent's state, without the rules.
func (a *Agent) Status() stats.Fleet {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	state := a.state
	state.SyncAge = time.Since(a.answered)
	if state.Synced = state.Synced && state.SyncAge < lease; !state.Synced {
		state.Members, state.Heavy, state.Limited = 0, 0, 0
	}
	return state
}

// note records how one turn of a loop went, and logs when that changes.
func (a *Agent) note(loop string, err error, update func(*stats.Fleet)) {
	a.mutex.Lock()
	update(&a.state)
	before := a.failing[loop]
	if a.failing[loop] = ""; err != nil {
		a.state.Errors++
		a.state.LastError, a.failing[loop] = err.Error(), err.Error()
	}
	a.mutex.Unlock()
	if err != nil && before == "" && a.link.ctx.Err() == nil {
		a.log.Error("fleet_error", "in", loop, "store", a.link.target.String(), "error", err.Error())
	} else if err == nil && before != "" {
		a.log.Info("fleet_recovered", "in", loop)
	}
}

// repeat calls step, which returns the time from its start to the next. The phase is random, so that
// hosts started together take turns.
func (a *Agent) repeat(step func() time.Duration) {
	for next := time.Now().Add(mathrand.N(tick)); a.link.ctx.Err() == nil; {
		time.Sleep(time.Until(next))
		began := time.Now()
		next = began.Add(step())
	}
}

// host is the limiter that the usage loop works on.
type host struct {
	*sharer

	limiter *loader.Limiter
	kernel  *loader.FleetBuckets
	ticks   int
}

func (h *host) release() {
	if h.limiter != nil {
		h.limiter.Close()
	}
	h.limiter, h.kernel, h.buckets = nil, nil, nil
	clear(h.due)
}

// follow keeps up with reloads, detach and attach.
func (h *host) follow(busy bool) (err error) {
	if h.ticks++; h.ticks%idleChecks != 1 && !busy {
		return nil
	}
	if h.limiter != nil {
		if current, err := h.limiter.Current(); err != nil || current {
			return err
		}
	}
	h.release()
	if h.limiter, err = loader.Open(); errors.Is(err, loader.ErrNotAttached) {
		return nil
	}
	if err == nil {
		h.kernel, err = h.limiter.FleetBuckets()
	}
	if err != nil {
		h.release()
		return fmt.Errorf("read the limiter: %w", err)
	}
	h.use(h.kernel, h.kernel.Meters)
	return nil
}

func (a *Agent) runShares() {
	h := &host{sharer: newSharer(a.link, a.state.Name, rand.Text())}
	defer h.release()
	var r round
	a.repeat(func() time.Duration {
		err := h.follow(r.heavy > 0)
		if r = (round{}); err == nil {
			r, err = h.exchange(time.Now())
		}
		if err == nil && h.kernel != nil {
			err = h.kernel.Lease(lease)
		}
		a.note("usage", err, func(state *stats.Fleet) {
			state.BadEntries += uint64(r.bad)
			if state.Synced = err == nil; state.Synced {
				state.Members, state.Heavy, state.Limited = r.members, r.heavy, r.limited
				state.Syncs++
				a.answered = time.Now()
			}
		})
		return r.interval()
	})
}

func (a *Agent) runBans() {
	e := &enforcer{
		follower: &follower{
			banStore:   banStore{a.link, keyStem(a.state.Name)},
			connection: a.link.connections.Load, changed: map[netip.Prefix]bool{},
		},
		peers: a.peers, log: a.log,
		revisit: map[netip.Prefix]time.Time{}, refused: map[netip.Prefix]bool{},
	}
	var enforceAt time.Time
	var enforceErr error
	a.repeat(func() time.Duration {
		err := e.catchUp()
		if now := time.Now(); now.After(enforceAt) {
			if enforceErr = e.enforce(now); enforceErr != nil {
				enforceAt = time.Now().Add(max(auditInterval, 10*time.Since(now)))
			}
		}
		a.note("bans", errors.Join(err, enforceErr), func(state *stats.Fleet) {
			state.BadEntries += uint64(e.bad)
			state.Bans, state.RefusedBans, e.bad = len(e.bans), len(e.refused), 0
		})
		return banInterval
	})
}

// peers returns the addresses that no fleet ban may cover on this host.
func (a *Agent) peers() ([]guard.Peer, error) {
	peers, err := guard.Peers()
	if store := a.link.peer.Load(); store != nil && !store.IsLoopback() {
		peers = append(peers, guard.Peer{Addr: *store, Role: storeRole})
	}
	return append(peers, sshLogins()...), err
}
