package loader

import (
	"context"
	"math/bits"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir-xdp/weir/internal/xdp"
	"github.com/weir-xdp/weir/pkg/loader/internal/compile"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

const (
	leaseLength  = 1500 * time.Millisecond
	leaseRenewal = 200 * time.Millisecond
	// Above this many packets a second, a watch counts a sample of them.
	watchedExactly = 2_000_000
)

// keepRenewing calls renew with a later and later end for a lease, until stop is called.
func keepRenewing(renew func(until uint64)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		ticker := time.NewTicker(leaseRenewal)
		defer ticker.Stop()
		for {
			select {
			case <-ctx.Done():
				return
			case <-ticker.C:
				renew(leaseEnd())
			}
		}
	})
	return func() {
		cancel()
		running.Wait()
	}
}

func leaseEnd() uint64 { return xdp.Word(kernelNow() + leaseLength) }

func hasLapsed(lease uint64) bool { return lease <= xdp.Word(kernelNow()) }

// extendLease never shortens a lease, which other processes may share. It returns the old end.
func extendLease(lease *uint64, until uint64) uint64 {
	for {
		old := atomic.LoadUint64(lease)
		if old >= until || atomic.CompareAndSwapUint64(lease, old, until) {
			return old
		}
	}
}

// rulesBySlot returns the running rules by where they count.
func (l *Limiter) rulesBySlot() map[uint32]*policy.Rule {
	rules := map[uint32]*policy.Rule{}
	for _, rule := range compile.Rules(l.manifest.Policy) {
		if layout := l.manifest.Layout.Rule(rule.Name); layout != nil {
			rules[uint32(layout.Slot)] = rule
		}
	}
	return rules
}

// SourceOf returns the addresses that share addr's per_source bucket under a rule of the limiter.
func (l *Limiter) SourceOf(rule string) func(addr netip.Addr) netip.Prefix {
	level := compile.Levels(&policy.Rule{})[0]
	for _, candidate := range compile.Rules(l.manifest.Policy) {
		if candidate.Name == rule {
			level = compile.Levels(candidate)[0]
		}
	}
	return func(addr netip.Addr) netip.Prefix {
		_, family := xdp.AddressOf(addr)
		prefix, _ := addr.Prefix(level.PrefixLength(family))
		return prefix
	}
}

// Watch makes the data path count packets by source and by subnet. Any number may be open, and the
// counting stops within two seconds of the last one's end, however its process ends.
type Watch struct {
	limiter     *Limiter
	levels      map[uint32]watchedRule
	control     *xdp.WeirControl
	release     func()
	interrupted atomic.Bool
	before, now reading
}

type reading map[xdp.WeirTalkerKey]xdp.WeirTalker

type watchedRule struct {
	name   string
	levels []compile.Level
}

// Watch starts a watch, which must be closed before the limiter is.
func (l *Limiter) Watch() (*Watch, error) {
	control, unmap, err := mapArray[xdp.WeirControl](l.maps[mapControl])
	if err != nil {
		return nil, err
	}
	w := &Watch{
		limiter: l, control: &control[0], levels: map[uint32]watchedRule{},
		before: reading{}, now: reading{},
	}
	for slot, rule := range l.rulesBySlot() {
		w.levels[slot] = watchedRule{rule.Name, compile.Levels(rule)}
	}
	w.renew(leaseEnd())
	stop := keepRenewing(w.renew)
	w.release = func() {
		stop()
		unmap()
	}
	if _, _, err := w.Read(nil); err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

func (w *Watch) renew(until uint64) {
	if hasLapsed(extendLease(&w.control.WatchUntil, until)) {
		atomic.StoreUint32(&w.control.WatchShift, 0)
		w.interrupted.Store(true)
	}
	extendLease(&w.control.ListenUntil, until)
}

// Expect tells the watch how many packets a second arrive, so that counting stays cheap.
func (w *Watch) Expect(packetsPerSecond float64) {
	atomic.StoreUint32(&w.control.WatchShift, uint32(bits.Len64(uint64(packetsPerSecond/watchedExactly))))
}

// Read appends what each source and subnet has sent since the last Read. An address is counted from
// its second packet on. whole is false if counting stopped meanwhile, as when the process was suspended.
func (w *Watch) Read(talkers []stats.Talker) (_ []stats.Talker, whole bool, err error) {
	w.renew(leaseEnd())
	whole = !w.interrupted.Swap(false)
	w.before, w.now = w.now, w.before
	clear(w.now)
	talkers, err = w.since(w.before, w.now, talkers)
	return talkers, whole, err
}

// Peek is Read without starting a new span.
func (w *Watch) Peek(talkers []stats.Talker) ([]stats.Talker, error) {
	return w.since(w.now, nil, talkers)
}

// since appends the growth from an earlier reading, and keeps this one in keep unless that is nil.
func (w *Watch) since(earlier, keep reading, talkers []stats.Talker) ([]stats.Talker, error) {
	err := eachEntry(w.limiter.maps[xdp.WeirMapTalkers], func(keys []xdp.WeirTalkerKey, values []xdp.WeirTalker) error {
		for i, key := range keys {
			if keep != nil {
				keep[key] = values[i]
			}
			rule, known := w.levels[key.Slot]
			now, before := &values[i], earlier[key]
			if before.Since != now.Since { // evicted, and entered again
				before = xdp.WeirTalker{}
			}
			if !known || now.Offered.Packets <= before.Offered.Packets {
				continue
			}
			offered := stats.Count{Packets: now.Offered.Packets - before.Offered.Packets, Bytes: now.Offered.Bytes - before.Offered.Bytes}
			talkers = append(talkers, stats.Talker{
				Rule: rule.name, Sender: senderOf(key, rule.levels[key.Subnet&1]), Subnet: key.Subnet != 0, Offered: offered,
				Refused: stats.Count{ // the counters are not read at one instant
					Packets: min(now.Refused.Packets-before.Refused.Packets, offered.Packets),
					Bytes:   min(now.Refused.Bytes-before.Refused.Bytes, offered.Bytes),
				},
			})
		}
		return nil
	})
	return talkers, err
}

func senderOf(key xdp.WeirTalkerKey, level compile.Level) stats.Sender {
	family := xdp.WeirFamily(key.Family)
	if family == xdp.WeirFamilyFAMILY_MAC {
		bytes := key.Address.Bytes()
		return stats.Sender{MAC: [6]byte(bytes[:])}
	}
	return stats.Sender{Prefix: netip.PrefixFrom(key.Address.Addr(family), level.PrefixLength(family))}
}

// Close ends the watch. Its lease is left to lapse, since another watch may share it.
func (w *Watch) Close() { w.release() }
