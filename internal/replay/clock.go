package replay

import (
	"time"

	"github.com/weir-xdp/weir/pkg/loader"
)

// reordering is how far back a packet may be dated and still be only out of order.
const reordering = 100 * time.Millisecond

// clock turns a capture's times into one that never steps back.
//
// A packet that is a little out of order counts as arriving with the one before it. After a longer
// step back, time runs on from the new date: standing still until the old one came round again would
// refill no bucket.
type clock struct {
	elapsed   time.Duration
	latest    time.Time
	abandoned time.Time // the date before the last long step back, in case the capture returns to it
	stepsBack uint64
}

func (c *clock) advance(to time.Time) time.Duration {
	if to.IsZero() {
		return c.elapsed
	}
	if c.latest.IsZero() {
		c.latest = to
	}
	gap := to.Sub(c.latest)
	switch {
	case gap < -reordering:
		c.stepsBack++
		c.latest, c.abandoned = to, c.latest
		return c.elapsed
	case gap < 0:
		c.stepsBack++
		return c.elapsed
	case gap > reordering && !c.abandoned.IsZero() && to.Sub(c.abandoned) > -reordering:
		gap, c.abandoned = max(0, to.Sub(c.abandoned)), time.Time{}
	}
	// A silence of years is cut to weeks, so that any capture fits a simulation.
	c.elapsed += min(gap, (loader.MaxSimulatedTime-c.elapsed)/128)
	c.latest = to
	return c.elapsed
}
