package fleet

import (
	_ "embed"
	"encoding/binary"
	"errors"
	"math"
	"net/url"
	"slices"
	"strconv"
	"time"

	"github.com/weir-xdp/weir/pkg/loader"
)

//go:embed usage.lua
var usageScript string

// Tokens are measured here by the time that they take to refill.
const (
	// tick is the time between exchanges. It stretches toward slowTick to keep their cost down.
	tick     = 125 * time.Millisecond
	slowTick = 200 * time.Millisecond
	// While the shared bucket is overdrawn by x, each host lets a source refill at exp(-x/response) of
	// its rate. The overdraft settles where the hosts' shares add up to the rate, and the loop's gain
	// there is 1/response however many hosts there are.
	response = 2 * tick
	// slack is how far past its burst a bucket goes before it counts as overdrawn. Usage arrives up to
	// two ticks late, with what was held back, and that must not count against a source within its limit.
	slack = 3 * tick
	// All hosts together hold back this much of a source's usage to report it in fewer pieces, and forget
	// it after horizon. So a source under a twentieth of its even share never reaches the store.
	heldBack = 100 * time.Millisecond
	horizon  = 2 * time.Second
	// sample is the grain of the kernel's usage counts.
	sample = 1 << 22 * time.Nanosecond

	batchSources = 2000 // keeps one script to a few milliseconds
	maxSources   = 1 << 17
	maxMembers   = 1 << 16
)

var errNonsense = errors.New("the store's answer makes no sense; is it Redis or Valkey?")

// buckets is the kernel's side of the loop: [loader.FleetBuckets].
type buckets interface {
	Drain(visit func(loader.FleetSource, time.Duration)) error
	Withhold([]loader.Withholding) error
}

// sharer is one host's side of the loop.
type sharer struct {
	store    conn
	stem, id []byte

	buckets buckets // nil while nothing is attached
	meters  []loader.FleetMeter
	members int
	last    time.Time
	sources map[loader.FleetSource]*source

	due          [][]*source // by meter
	withholdings []loader.Withholding
}

type source struct {
	loader.FleetSource
	name    []byte // as the script reads it
	unsent  time.Duration
	waited  time.Duration // since it was first seen or last sent
	limited bool          // it is asked after at each tick, even if nothing passes
}

// round is the outcome of one exchange.
type round struct{ members, heavy, limited, bad int }

// interval is the time to leave before the next exchange.
func (r round) interval() time.Duration {
	const perSource = 25 * time.Microsecond // some twenty times what one costs
	return min(max(tick, time.Duration(r.heavy)*perSource), slowTick)
}

func newSharer(store conn, fleet, id string) *sharer {
	return &sharer{store: store, stem: keyStem(fleet), id: []byte(id), members: 1, sources: map[loader.FleetSource]*source{}}
}

func keyStem(fleet string) []byte { return []byte("weir:" + fleet + ":") }

// use switches to the buckets of another revision of the policy, or to none.
func (s *sharer) use(b buckets, meters []loader.FleetMeter) {
	if !slices.Equal(meters, s.meters) {
		clear(s.sources)
	}
	s.buckets, s.meters, s.due = b, meters, make([][]*source, len(meters))
}

// exchange reports the usage since the last call and takes this host's share of each overdrawn source.
// Only the time between calls is used, and any amount of it is safe.
func (s *sharer) exchange(now time.Time) (r round, err error) {
	elapsed := now.Sub(s.last)
	if s.last = now; elapsed <= 0 {
		elapsed = tick
	}
	if err := s.collect(elapsed); err != nil {
		return r, err
	}
	s.withholdings = s.withholdings[:0]
	for first := true; first || slices.ContainsFunc(s.due, func(due []*source) bool { return len(due) > 0 }); first = false {
		if err := s.settleBatch(min(elapsed, 2*tick), &r); err != nil {
			clear(s.sources) // sent late, their usage would count against them
			return r, err
		}
	}
	if r.members, r.limited = s.members, len(s.withholdings); r.limited > 0 {
		err = s.buckets.Withhold(s.withholdings)
	}
	return r, err
}

// collect drains the kernel and picks the sources to send.
func (s *sharer) collect(elapsed time.Duration) error {
	if s.buckets == nil {
		return nil
	}
	recent := min(1, float64(2*tick)/float64(elapsed)) // after a stall, the rest has been refilled since
	err := s.buckets.Drain(func(key loader.FleetSource, used time.Duration) {
		known := s.sources[key]
		if known == nil {
			if len(s.sources) >= maxSources && used < tick/2 || len(s.sources) >= 2*maxSources {
				return
			}
			known = &source{FleetSource: key}
			s.sources[key] = known
		}
		known.unsent += time.Duration(float64(used) * recent)
	})
	for meter := range s.due {
		s.due[meter] = s.due[meter][:0]
	}
	worthSending := heldBack / time.Duration(s.members)
	for key, known := range s.sources {
		if known.limited || known.unsent >= worthSending {
			s.due[key.Meter] = append(s.due[key.Meter], known)
		} else if known.waited += min(elapsed, horizon); known.waited >= horizon {
			delete(s.sources, key)
		}
	}
	return err
}

// settleBatch sends the next of the due sources. With none it still tells the store of this host.
func (s *sharer) settleBatch(elapsed time.Duration, r *round) error {
	args, sent := [][]byte{s.stem, s.id}, []*source(nil)
	for meter, due := range s.due {
		n := min(len(due), batchSources-len(sent))
		if n == 0 {
			continue
		}
		m := &s.meters[meter]
		args = append(args, []byte(url.QueryEscape(m.Rule)+":"+m.Unit), s.constants(m), encodeUsage(due[len(due)-n:]))
		sent, s.due[meter] = append(sent, due[len(due)-n:]...), due[:len(due)-n]
	}
	reply, err := s.store.eval(usageScript, args...)
	if err != nil {
		return err
	}
	if len(reply) != 3 || len(reply[2]) != 4*len(sent) {
		return errNonsense
	}
	members, _ := strconv.Atoi(string(reply[0]))
	bad, _ := strconv.ParseUint(string(reply[1]), 10, 16)
	s.members, r.bad, r.heavy = min(max(members, 1), maxMembers), r.bad+int(bad), r.heavy+len(sent)

	for i, known := range sent {
		overdraft := float64(math.Float32frombits(binary.LittleEndian.Uint32(reply[2][4*i:])))
		known.unsent, known.waited, known.limited = 0, 0, overdraft >= 0
		if !known.limited {
			continue
		}
		// The shared bucket is empty, so the local one may keep no burst.
		w := loader.Withholding{FleetSource: known.FleetSource, Leave: s.meters[known.Meter].Packet}
		if overdraft == 0 {
			w.Leave += tick / time.Duration(s.members)
		}
		w.Debit = time.Duration(-math.Expm1(-overdraft/response.Seconds()) * float64(elapsed))
		s.withholdings = append(s.withholdings, w)
	}
	return nil
}

// constants encodes a meter for the script.
func (s *sharer) constants(m *loader.FleetMeter) []byte {
	// The deepest overdraft leaves each host less than an even share, with room for one packet from each.
	hosts := float64(s.members)
	deepest := response.Seconds()*math.Log(1.5*hosts) + hosts*max(m.Packet, sample).Seconds()
	line := (m.Window + slack).Seconds()
	// A flood's first moment takes a burst from every host. Paid off at once, that would silence the source
	// for long. So up to that much becomes arrears, which it pays before it earns another burst.
	mostArrears := hosts * (line + m.Packet.Seconds())
	var encoded []byte
	for _, seconds := range []float64{1, tick.Seconds(), (m.Window + tick).Seconds(), line, line + deepest, mostArrears} {
		encoded = binary.LittleEndian.AppendUint64(encoded, math.Float64bits(seconds*m.Rate))
	}
	return encoded
}

func encodeUsage(sources []*source) []byte {
	encoded := make([]byte, 0, 24*len(sources))
	for _, known := range sources {
		if known.name == nil {
			known.name = known.Prefix.AppendTo([]byte{0})
			known.name[0] = byte(len(known.name) - 1)
		}
		encoded = binary.LittleEndian.AppendUint32(append(encoded, known.name...), math.Float32bits(float32(known.unsent.Seconds())))
	}
	return encoded
}
