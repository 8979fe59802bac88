package suggest

import (
	"cmp"
	"math"
	"math/bits"
	"slices"
	"time"

	"github.com/weir-xdp/weir/pkg/stats"
)

const (
	sourceHeadroom = 3
	// Two busy seconds may meet in one instant, and strangers may use only 5/8 of a total's burst.
	totalHeadroom   = 4
	leastTotal      = 1000
	leastConnection = 500_000 // for each source's open TCP connections
	mostRate        = 100_000_000

	// An outlier sends this many times as fast as every ordinary source, and at least this fast.
	outlierGap  = 10
	outlierRate = 200
	// A steady source is active in this many seconds. Scanners are not, and must not outvote real clients.
	steadySeconds = 3
)

// leastRate leaves room for a client that the observation did not show.
var leastRate = [kinds]uint64{syn: 50, tcp: 200, udp: 100, icmp: 50, other: 200}

// fitted is one rule and its evidence. Rates are packets a second.
type fitted struct {
	*service
	sourcePeak, totalPeak    uint64
	busiest                  stats.Sender
	rate, total, established uint64
	outliers                 []member // heaviest first
}

type member struct {
	sender stats.Sender
	*source
}

// fit returns the rules in order: for each kind, its busy ports and then the rest.
func (s *Survey) fit() []fitted {
	members := map[*service][]member{}
	for key, from := range s.sources {
		if key.service.busy || key.service == s.rest[key.service.kind] {
			members[key.service] = append(members[key.service], member{key.sender, from})
		}
	}
	services := slices.Clone(s.busy)
	slices.SortFunc(services, func(a, b *service) int { return cmp.Compare(a.port, b.port) })
	services = append(services, s.rest[:]...)
	slices.SortStableFunc(services, func(a, b *service) int { return cmp.Compare(a.kind, b.kind) })

	// Less than a second of traffic stands for a whole one.
	scale := max(1, float64(time.Second)/float64(max(s.Span, 100*time.Millisecond)))
	rules := make([]fitted, len(services))
	for i, service := range services {
		if !service.busy && service.measured == s.movedOn[service.kind] {
			service.current, service.peak, members[service] = histogram{}, histogram{}, nil
		}
		rules[i] = fitService(service, members[service], scale)
	}
	return rules
}

func fitService(service *service, members []member, scale float64) fitted {
	scaled := func(count uint32) uint64 { return uint64(math.Ceil(float64(count) * scale)) }
	slices.SortFunc(members, func(a, b member) int {
		return cmp.Or(cmp.Compare(b.peakRequests, a.peakRequests), a.sender.Compare(b.sender))
	})
	unusual := countOutliers(members, service.sources)
	rule := fitted{service: service}
	var bulk uint64
	for _, m := range members[unusual:] {
		if need := scaled(m.need); need > rule.sourcePeak {
			rule.sourcePeak, rule.busiest = need, m.sender
		}
		bulk = max(bulk, scaled(m.peakAll))
	}
	rule.rate = roundUp(max(sourceHeadroom*rule.sourcePeak, leastRate[service.kind]))
	for _, m := range members[:unusual] {
		if uint64(m.peakRequests) > rule.rate {
			rule.outliers = append(rule.outliers, m)
		}
	}

	service.endSecond()
	held := len(service.peak) - 1
	if len(rule.outliers) > 0 {
		held = min(held, bits.Len64(rule.rate-1))
	}
	rule.totalPeak = max(scaled(service.peak[held]), rule.sourcePeak)
	rule.total = roundUp(max(totalHeadroom*max(rule.totalPeak, rule.rate), leastTotal))
	if service.kind == tcp {
		rule.established = roundUp(max(totalHeadroom*bulk, leastConnection))
	}
	return rule
}

// countOutliers returns how many of the heaviest sources stand far apart from the rest. They must be
// few: a long tail, or a whole class of heavy clients, is ordinary traffic.
func countOutliers(heaviestFirst []member, seen int) int {
	steady := 0
	for _, m := range heaviestFirst {
		if m.seconds >= steadySeconds {
			steady++
		}
	}
	for n := min(max(steady/5, min(3, seen/100)), len(heaviestFirst)-1); n > 0; n-- {
		last, next := heaviestFirst[n-1].peakRequests, heaviestFirst[n].peakRequests
		if last >= outlierRate && next > 0 && last/outlierGap >= next {
			return n
		}
	}
	return 0
}

// roundUp returns the next rate that a person would have chosen.
func roundUp(rate uint64) uint64 {
	for unit := uint64(1); ; unit *= 10 {
		for _, step := range []uint64{10, 15, 20, 30, 40, 50, 60, 80} {
			if step*unit >= min(rate, mostRate) {
				return step * unit
			}
		}
	}
}
