package loader

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"time"

	"github.com/cilium/ebpf"

	"github.com/weir-xdp/weir/internal/xdp"
	"github.com/weir-xdp/weir/pkg/loader/internal/compile"
)

// FleetMeter is one per_source bucket of a rule with scope: fleet.
type FleetMeter struct {
	Rule   string
	Unit   string        // packets or bytes
	Rate   float64       // tokens a second
	Window time.Duration // how long the burst takes to refill
	Packet time.Duration // how long the tokens for one full-sized packet take
}

// FleetSource is one source's bucket.
type FleetSource struct {
	Meter  int // an index into [FleetBuckets.Meters]
	Prefix netip.Prefix
}

// Withholding takes tokens from a source's bucket. Both amounts are the time that the tokens take
// to refill.
type Withholding struct {
	FleetSource
	Leave time.Duration // first, tokens beyond these go
	Debit time.Duration // then these, even if that leaves less than none
}

// FleetBuckets reports what sources take from the buckets of fleet rules, and charges them for what
// they take on other hosts. It can only tighten a limit, and whatever it does lapses by itself.
// It lasts as long as its [Limiter].
type FleetBuckets struct {
	Meters []FleetMeter

	limiter *Limiter
	places  []meterPlace   // of each of Meters
	byID    map[uint32]int // into Meters
	keys    []xdp.WeirBucketKey
	used    []uint64
	queries []xdp.WeirQuery
}

type meterPlace struct {
	rule, kind uint32
	level      compile.Level
}

// FleetBuckets returns the buckets of the running policy's fleet rules, of which there may be none.
func (l *Limiter) FleetBuckets() (*FleetBuckets, error) {
	const (
		fullPacket = 1514
		drainBatch = 4096
	)
	f := &FleetBuckets{limiter: l, byID: map[uint32]int{}}
	for _, rule := range compile.Rules(l.manifest.Policy) {
		level := compile.Levels(rule)[0]
		for unit, bucket := range level.Buckets() {
			if !rule.Fleet || bucket == nil {
				continue
			}
			layout, kind := l.manifest.Layout.Rule(rule.Name), int(level.Packets)+unit
			meter, packet := layout.Meters[kind], [2]uint64{max(rule.Cost, 1), fullPacket}[unit]
			f.byID[meter.ID] = len(f.Meters)
			f.places = append(f.places, meterPlace{uint32(layout.Index), uint32(kind), level})
			f.Meters = append(f.Meters, FleetMeter{
				Rule: rule.Name, Unit: unitNames[unit], Rate: bucket.Rate.PerSecond(),
				Window: xdp.Duration(meter.Window), Packet: xdp.Duration(uint64(math.Ceil(meter.Token * float64(packet)))),
			})
		}
	}
	if len(f.Meters) == 0 {
		return f, nil
	}
	f.keys, f.used = make([]xdp.WeirBucketKey, drainBatch), make([]uint64, drainBatch)
	return f, l.query(nil) // loads the program now, and not in the middle of a flood
}

// Lease has the data path record usage for a while. Without a lease a fleet rule costs nothing.
func (f *FleetBuckets) Lease(length time.Duration) error {
	return f.limiter.maps.withControl(func(control *xdp.WeirControl) error {
		control.FleetUntil = xdp.Word(f.limiter.now().kernel + length)
		return nil
	})
}

// Drain visits each source that has taken tokens since the last call, with the time that they take
// to refill. The amounts are samples, right on average. Link-local and MAC sources are left out,
// since they name different senders on different hosts.
func (f *FleetBuckets) Drain(visit func(FleetSource, time.Duration)) error {
	var cursor ebpf.MapBatchCursor
	for last := len(f.Meters) == 0; !last; {
		n, err := f.limiter.maps[xdp.WeirMapUsage].BatchLookupAndDelete(&cursor, f.keys, f.used, nil)
		if last = errors.Is(err, ebpf.ErrKeyNotExist); err != nil && !last {
			return fmt.Errorf("read the fleet's usage: %w", err)
		}
		for i, key := range f.keys[:n] {
			family := xdp.WeirFamily(key.Family)
			if meter, ok := f.byID[key.Id]; ok && family <= xdp.WeirFamilyFAMILY_IPV6 {
				prefix := netip.PrefixFrom(key.Address.Addr(family), f.places[meter].level.PrefixLength(family))
				visit(FleetSource{meter, prefix}, xdp.Duration(f.used[i]))
			}
		}
	}
	return nil
}

// Withhold takes tokens from sources' buckets.
func (f *FleetBuckets) Withhold(withholdings []Withholding) error {
	f.queries = f.queries[:0]
	for _, w := range withholdings {
		address, family := xdp.AddressOf(w.Prefix.Addr())
		place := &f.places[w.Meter]
		f.queries = append(f.queries, xdp.WeirQuery{
			Address: address, Family: uint32(family), Rule: place.rule, Withhold: 1, Meter: uint16(place.kind),
			LeastOwed: xdp.Word(max(0, f.Meters[w.Meter].Window-w.Leave)), Debit: xdp.Word(w.Debit),
		})
	}
	return f.limiter.query(f.queries)
}

// BanRevision returns a number that changes whenever an operator's ban is added, replaced or lifted.
// Its cost does not grow with the bans.
func (l *Limiter) BanRevision() (revision uint64, err error) {
	info, err := l.maps[xdp.WeirMapBans].Info()
	if err != nil {
		return 0, err
	}
	table, _ := info.ID() // tells this limiter from one attached before it
	err = l.maps.withControl(func(control *xdp.WeirControl) error {
		revision = uint64(table)<<32 + control.BanRevision
		return nil
	})
	return revision, err
}

// ExactBan returns the operator's ban of exactly this prefix, and how long it has left on the
// kernel's clock. That is 0 if there is none, and years if it is permanent.
func (l *Limiter) ExactBan(prefix netip.Prefix) (ban Ban, left time.Duration, err error) {
	var value xdp.WeirBan
	key := keyOfBan(prefix)
	if err := l.maps[xdp.WeirMapBans].Lookup(&key, &value); err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
		return Ban{}, 0, fmt.Errorf("look up a ban: %w", err)
	}
	if left = xdp.Duration(value.Until) - l.now().kernel; left <= 0 {
		return Ban{}, 0, nil
	}
	return l.describeBan(&key, &value, map[uint64]string{0: ""}), left, nil
}
