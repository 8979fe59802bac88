package events

import (
	"log/slog"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

// counting is the real data path, and counts the calls that walk a table.
type counting struct {
	*loader.Simulator

	walks int
}

func (c *counting) Bans() ([]loader.Ban, error) {
	c.walks++
	return c.Simulator.Bans()
}

func (c *counting) AutoBans() ([]loader.Ban, error) {
	c.walks++
	return c.Simulator.AutoBans()
}

func TestAFloodsLifeCostsNoWalks(t *testing.T) {
	kerneltest.Require(t)
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	const text = `rules: [{name: "a\n\e[2J", per_source: {rate: 10/s}, total: {rate: 100/s}, ban: {after: 1s, for: 1h}}]`
	p, _, err := policy.Parse("policy", []byte(text), policy.Options{})
	check(err)
	simulator, err := loader.NewSimulator(loader.Config{Policy: p})
	check(err)
	defer simulator.Close()
	limiter := &counting{Simulator: simulator}

	var log strings.Builder
	logger, err := NewLogger(&log, "text", slog.LevelInfo)
	check(err)
	w := &Watcher{log: logger, floods: map[string]stats.Flood{}}
	send := func(sources testbed.Sources, packets int, from, gap time.Duration) {
		t.Helper()
		for i := range packets {
			data := frame.Spec{Src: sources(uint64(i)), Dst: netip.MustParseAddr("192.0.2.1")}.Bytes()
			_, err := simulator.Run(nil, loader.Packet{Time: from + time.Duration(i)*gap, Data: data})
			check(err)
		}
	}
	expect := func(walks int, events ...string) {
		t.Helper()
		log.Reset()
		limiter.walks = 0
		check(w.look(limiter))
		ok := limiter.walks == walks && strings.Count(log.String(), "\n") == len(events) && !strings.Contains(log.String(), "\x1b")
		for _, event := range events {
			ok = ok && strings.Contains(log.String(), "msg="+event+" ")
		}
		if !ok {
			t.Errorf("want %d walks and %q, got %d and %q", walks, events, limiter.walks, log.String())
		}
	}

	expect(1, "policy")
	check(simulator.Ban(loader.Ban{Prefix: netip.MustParsePrefix("198.51.100.0/24")}))
	send(testbed.One(netip.MustParseAddr("203.0.113.7")), 200, 0, 10*time.Millisecond)
	expect(2, "ban", "auto_ban")
	send(testbed.Scatter(testbed.Forged4), 500, 10*time.Second, time.Millisecond)
	expect(0, "flood_start")
	send(testbed.Scatter(testbed.Forged4), 1, 69*time.Second, 0)
	expect(0)
	send(testbed.Scatter(testbed.Forged4), 1, 72*time.Second, 0)
	expect(0, "flood_end")
}
