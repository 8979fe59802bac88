package top

import (
	"slices"

	"github.com/weir-xdp/weir/pkg/stats"
)

// memory is how many intervals a row's history and state cover.
const memory = 10

// track follows one row across intervals.
type track struct {
	talker  stats.Talker // in the latest interval
	rank    stats.Talker // the same, but fading over silent intervals instead of dropping to nothing
	history []Sample
	tokens  []float64 // sampled Steps times an interval, so that a short recovery shows
	source  stats.Source
	bucket  *stats.Bucket
	shown   bool
}

func keepLast[T any](values []T, value T, most int) []T {
	return append(slices.Delete(values, 0, max(0, len(values)+1-most)), value)
}

func fill(bucket *stats.Bucket) float64 { return bucket.Tokens / float64(bucket.Burst) }

func (t *track) noteTokens(source stats.Source) {
	level := "per_source"
	if t.talker.Subnet {
		level = "per_subnet"
	}
	var emptiest *stats.Bucket
	for i := range source.Buckets {
		if bucket := &source.Buckets[i]; bucket.Level == level && (emptiest == nil || fill(bucket) < fill(emptiest)) {
			emptiest = bucket
		}
	}
	if t.source, t.bucket = source, emptiest; emptiest != nil {
		t.tokens = keepLast(t.tokens, fill(emptiest), memory*Steps)
	}
}

// fade keeps a row near its place between two bursts.
func (t *track) fade() {
	for _, count := range []*stats.Count{&t.rank.Offered, &t.rank.Refused} {
		count.Packets, count.Bytes = count.Packets/2, count.Bytes/2
	}
}

// lingers reports whether the row is worth showing while it is silent, as between two bursts.
func (t *track) lingers() bool { return slices.ContainsFunc(t.history, wasRefused) }

func wasRefused(s Sample) bool { return s.Dropped > 0 }

// state takes whether the rule's shared limits have lately refused anyone.
func (t *track) state(crowding bool) State {
	const low = 0.25
	first := slices.IndexFunc(t.history, wasRefused)
	neverLow := len(t.tokens) == 0 || slices.Min(t.tokens) > low
	switch {
	case !t.talker.Subnet && t.source.BannedFor > 0:
		return Banned
	case first < 0:
		return Fine
	case neverLow && t.talker.Subnet:
		return Limited
	case neverLow && crowding:
		return Crowded
	case neverLow && t.bucket != nil: // it emptied and refilled between two samples
		return Bursting
	case t.recovered() || t.paused(first):
		return Bursting
	default:
		return Empty
	}
}

// recovered reports whether the bucket has gained a real share of its tokens since it ran low.
func (t *track) recovered() bool {
	if t.bucket == nil {
		return false
	}
	// Even a steady flood leaves a packet's worth to come and go.
	packet := 1.0
	if t.bucket.Unit == "bytes" {
		packet = 1514
	}
	gain, least := max(0.25, 2*packet/float64(t.bucket.Burst)), 1.0
	for _, tokens := range t.tokens {
		if tokens-least >= gain {
			return true
		}
		least = min(least, tokens)
	}
	return false
}

// paused reports whether the source has been silent for a whole interval, for buckets too small to
// show a recovery. Under a slow limit, even a source that is always empty is silent at times.
func (t *track) paused(since int) bool {
	const slow = 5
	return (t.bucket == nil || t.bucket.Rate >= slow) && slices.Contains(t.history[since:], Sample{})
}
