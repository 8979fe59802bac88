package policy

import (
	"fmt"
	"math/big"
)

const (
	maxRefill        = 2 * year
	defaultByteBurst = 64 << 10 // the largest packet that the kernel merges
)

// tokensIn returns the whole tokens that the rate yields in a number of seconds.
func (r Rate) tokensIn(seconds int64) uint64 {
	tokens := scale(r.exactPerSecond(), seconds, 1)
	return new(big.Int).Quo(tokens.Num(), tokens.Denom()).Uint64()
}

// newBucket gives a burst of 0 its default: one second of the rate, and no less than least.
// Its error writes amounts with format.
func newBucket(rate Rate, burst, least uint64, format func(uint64) string) (*Bucket, error) {
	if burst == 0 {
		burst = max(rate.tokensIn(1), least)
	}
	if most := rate.tokensIn(int64(maxRefill.Seconds())); burst > most {
		return nil, fmt.Errorf("a burst of %s takes over 2 years to refill at this rate; lower it to %s or raise the rate",
			format(burst), format(most))
	}
	return &Bucket{Rate: rate, Burst: burst}, nil
}

// FromRate returns a policy of one rule, named "all", that limits every source to rate.
// An empty burst means the default.
func FromRate(rate, burst string) (*Policy, error) {
	parsed, err := ParseRate(rate)
	if err != nil {
		return nil, err
	}
	var size uint64
	if burst != "" {
		if size, err = parseCount("burst", burst); err != nil {
			return nil, err
		}
	}
	bucket, err := newBucket(parsed, size, 1, FormatCount)
	if err != nil {
		return nil, err
	}
	limit := &Limit{Packets: bucket, IPv4Prefix: sourceLevel.v4, IPv6Prefix: sourceLevel.v6}
	return &Policy{Rules: []Rule{{Name: "all", PerSource: limit, Cost: 1}}, Tables: DefaultTables()}, nil
}
