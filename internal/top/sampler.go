package top

import (
	"cmp"
	"slices"
	"time"

	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/stats"
)

// Steps is how many times in an interval Step is to be called.
const Steps = 8

const graphMemory = 400

type key struct {
	rule   string
	sender stats.Sender
	subnet bool
}

func keyOf(t *stats.Talker) key { return key{t.Rule, t.Sender, t.Subnet} }

// Sampler measures the limiter of the caller's network namespace, across changes of policy.
type Sampler struct {
	limiter *loader.Limiter
	watch   *loader.Watch
	query   Query
	steps   int

	readAt   time.Time
	snapshot *stats.Snapshot
	rates    stats.Rates
	talkers  []stats.Talker // in the latest interval
	history  []stats.Flow
	tracks   map[key]*track
	rows     [2][]*track // sources and subnets, in order
}

// NewSampler starts measuring. It has a frame once a step has ended an interval.
func NewSampler(query Query) (*Sampler, error) {
	s := &Sampler{query: query, tracks: map[key]*track{}}
	if err := s.open(); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Sampler) open() (err error) {
	s.Close()
	if s.limiter, err = loader.Open(); err != nil {
		return err
	}
	// The first query loads a program, which must not hold up a step.
	if _, err = s.limiter.Sources(); err != nil {
		return err
	}
	if s.watch, err = s.limiter.Watch(); err != nil {
		return err
	}
	// A new policy may have other rules and prefixes.
	s.talkers, s.rows, s.steps = nil, [2][]*track{}, 0
	clear(s.tracks)
	_, err = s.read()
	return err
}

// Close stops measuring.
func (s *Sampler) Close() {
	if s.watch != nil {
		s.watch.Close()
	}
	if s.limiter != nil {
		s.limiter.Close()
	}
	s.watch, s.limiter = nil, nil
}

// Step samples tokens, and reports whether it also ended an interval.
func (s *Sampler) Step() (ended bool, err error) {
	if s.steps++; s.steps < Steps {
		// No interval has chosen the rows yet, and the first frame needs their tokens too.
		if s.talkers, err = s.watch.Peek(s.talkers[:0]); err != nil {
			return false, err
		}
		s.choose()
	} else if s.steps%Steps == 0 {
		current, err := s.limiter.Current()
		if err == nil && !current {
			return false, s.open()
		}
		if err == nil {
			ended, err = s.measure()
		}
		if err != nil {
			return false, err
		}
	}
	return ended, s.sampleTokens()
}

func (s *Sampler) read() (whole bool, err error) {
	snapshot, err := s.limiter.Snapshot()
	if err != nil {
		return false, err
	}
	now := time.Now() // unlike the snapshot's, this clock never steps
	s.rates = stats.Between(&cmp.Or(s.snapshot, snapshot).Counters, &snapshot.Counters, now.Sub(s.readAt))
	s.snapshot, s.readAt = snapshot, now
	s.talkers, whole, err = s.watch.Read(s.talkers[:0])
	return whole, err
}

func (s *Sampler) measure() (whole bool, err error) {
	if whole, err = s.read(); err != nil || !whole {
		s.talkers = s.talkers[:0]
		return false, err
	}
	s.history = keepLast(s.history, s.rates.Flow, graphMemory)
	s.watch.Expect(offered(s.rates.Flow))

	for _, t := range s.tracks {
		t.talker.Offered, t.talker.Refused = stats.Count{}, stats.Count{}
	}
	for i := range s.talkers {
		if t := s.tracks[keyOf(&s.talkers[i])]; t != nil {
			t.talker, t.rank = s.talkers[i], s.talkers[i]
		}
	}
	for _, t := range s.tracks {
		t.history = keepLast(t.history, s.sampleOf(&t.talker), memory)
		if t.talker.Offered.Packets == 0 && t.lingers() {
			t.fade()
			s.talkers = append(s.talkers, t.rank)
		}
	}
	s.choose()
	for key, t := range s.tracks {
		if !t.shown && (!t.lingers() || len(s.tracks) > memory*s.query.Rows) {
			delete(s.tracks, key)
		}
	}
	return true, nil
}

func (s *Sampler) sampleOf(t *stats.Talker) Sample {
	return Sample{s.rateOf(t.Offered).Packets, s.rateOf(t.Refused).Packets}
}

// Ask changes which rows the frames hold, the current one included.
func (s *Sampler) Ask(query Query) error {
	s.query = query
	s.choose()
	return s.sampleTokens()
}

// choose picks the rows from all the talkers.
func (s *Sampler) choose() {
	weight := func(t *stats.Talker) uint64 {
		switch s.query.Order {
		case ByDropped:
			return t.Refused.Packets
		case ByBytes:
			return t.Offered.Bytes
		default:
			return t.Offered.Packets
		}
	}
	byAddress := func(a, b *stats.Talker) int { return cmp.Or(a.Sender.Compare(b.Sender), cmp.Compare(a.Rule, b.Rule)) }
	heavier := func(a, b *stats.Talker) int {
		if order := cmp.Or(cmp.Compare(weight(b), weight(a)), cmp.Compare(b.Offered.Packets, a.Offered.Packets)); order != 0 {
			return order
		}
		return byAddress(a, b)
	}
	var best [2][]*stats.Talker
	matches := s.query.matcher()
	for i := range s.talkers {
		talker, list := &s.talkers[i], &best[0]
		if talker.Subnet {
			list = &best[1]
		}
		if full := len(*list) == s.query.Rows; full && heavier(talker, (*list)[len(*list)-1]) > 0 || !matches(talker) {
			continue
		}
		place, _ := slices.BinarySearchFunc(*list, talker, heavier)
		*list = slices.Insert(*list, place, talker)[:min(len(*list)+1, s.query.Rows)]
	}

	for _, t := range s.tracks {
		t.shown = false
	}
	for level, talkers := range best {
		if s.query.Order == ByAddress {
			slices.SortFunc(talkers, byAddress)
		}
		s.rows[level] = s.rows[level][:0]
		for _, talker := range talkers {
			t := s.tracks[keyOf(talker)]
			if t == nil {
				t = &track{talker: *talker, rank: *talker}
				if s.Ready() {
					t.history = []Sample{s.sampleOf(talker)}
				}
				s.tracks[keyOf(talker)] = t
			}
			t.shown, s.rows[level] = true, append(s.rows[level], t)
		}
	}
}

func (s *Sampler) sampleTokens() error {
	var probes []loader.Probe
	var probed []*track
	for _, t := range slices.Concat(s.rows[:]...) {
		if prefix := t.talker.Sender.Prefix; prefix.IsValid() {
			probes, probed = append(probes, loader.Probe{Rule: t.talker.Rule, Addr: prefix.Addr()}), append(probed, t)
		}
	}
	if len(probes) == 0 {
		return nil
	}
	sources, err := s.limiter.Sources(probes...)
	for i, source := range sources {
		probed[i].noteTokens(source)
	}
	return err
}

// Ready reports whether an interval has ended under the running policy.
func (s *Sampler) Ready() bool { return s.steps >= Steps }

// Frame returns the latest interval.
func (s *Sampler) Frame() (*Frame, error) {
	now := s.snapshot
	frame := &Frame{
		Time: now.Time, Interfaces: s.limiter.Interfaces(), Policy: now.Origin, Observe: now.Observe, Bans: now.Bans,
		Rates: s.rates, History: slices.Clone(s.history), Sources: []Row{}, Subnets: []Row{},
	}
	frame.Rules = []stats.RuleRates{}
	rules := map[string]stats.Rule{}
	for i, rule := range now.Rules {
		if rules[rule.Name] = rule; !rule.Internal || rule.Totals != (stats.Totals{}) {
			frame.Rules = append(frame.Rules, s.rates.Rules[i])
		}
	}
	for level, rows := range []*[]Row{&frame.Sources, &frame.Subnets} {
		for _, t := range s.rows[level] {
			rule := rules[t.talker.Rule]
			row := Row{
				Address: t.talker.Sender, Rule: rule.Name, Observe: rule.Observe,
				Offered: s.rateOf(t.talker.Offered), Dropped: s.rateOf(t.talker.Refused),
				Bucket: t.bucket, State: t.state(rule.Flood != nil), History: slices.Clone(t.history),
			}
			if !t.talker.Subnet {
				row.Standing = t.source.Standing
			}
			if row.State == Banned {
				left := render.Duration(t.source.BannedFor)
				row.Note, row.Brief = left+" left, automatic", left
			}
			*rows = append(*rows, row)
		}
	}
	return frame, annotate(s.limiter, frame)
}

func (s *Sampler) rateOf(count stats.Count) stats.Rate {
	return stats.Rate{Packets: float64(count.Packets) / s.rates.Seconds, Bytes: float64(count.Bytes) / s.rates.Seconds}
}
