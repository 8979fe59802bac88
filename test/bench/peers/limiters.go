package main

import (
	"context"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/test/rig"
)

const (
	sourceRate, sourceBurst = 1000, 100
	totalRate               = 20_000
	regulars, regularRate   = 500, 4
)

var (
	flooder   = netip.MustParseAddr("203.0.113.7")
	perSource = fmt.Sprintf("per_source: {rate: %d/s, burst: %d}", sourceRate, sourceBurst)
)

type limiterResult struct {
	Name           string  `json:"name"`
	AllowanceShare float64 `json:"one_source_share_of_allowance"`
	ForgedRate     float64 `json:"forged_packets_per_second"`
	ForgedShare    float64 `json:"forged_share_let_in"`
	RegularShare   float64 `json:"regulars_share_delivered"`
}

func command(name string, args ...string) setUp {
	return func(ctx context.Context, pair *testbed.Pair) error {
		if out, err := pair.Host.Command(ctx, name, args...).CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w: %s", name, err, out)
		}
		return nil
	}
}

// nftables has a set as large as weir's default table.
func nftables(lastRule string) setUp {
	return command("nft", fmt.Sprintf(`table ip limiter {
		set sources { type ipv4_addr; flags dynamic, timeout; timeout 10s; size 262144; }
		chain limits {
			type filter hook prerouting priority raw
			update @sources { ip saddr limit rate over %d/second burst %d packets } drop
			%s
		}
	}`, sourceRate, sourceBurst, lastRule))
}

func compareLimiters(ctx context.Context, flood time.Duration) (results []limiterResult, err error) {
	for _, limiter := range []struct {
		name    string
		install setUp
	}{
		{"nftables dynamic set", nftables("")},
		{"nftables, total 20k/s", nftables(fmt.Sprintf("limit rate over %d/second burst %[1]d packets drop", totalRate))},
		{"iptables hashlimit", command("iptables", strings.Fields(fmt.Sprintf(
			"-t raw -A PREROUTING -m hashlimit --hashlimit-name sources --hashlimit-mode srcip "+
				"--hashlimit-above %d/sec --hashlimit-burst %d -j DROP", sourceRate, sourceBurst))...)},
		{"weir", weir(loader.Native, rig.OneRule(perSource))},
		{"weir, total 20k/s", weir(loader.Native, rig.OneRule(fmt.Sprintf("%s, total: {rate: %d/s}", perSource, totalRate)))},
	} {
		result := limiterResult{Name: limiter.name}
		if err := withPair(ctx, func(pair *testbed.Pair) error { return result.measure(ctx, pair, flood) }, limiter.install); err != nil {
			return nil, fmt.Errorf("%s: %w", limiter.name, err)
		}
		results = append(results, result)
	}
	return results, nil
}

// measure floods from one source and then from forged ones. The first flood is also the time in
// which a limiter can get to know the regulars.
func (r *limiterResult) measure(ctx context.Context, pair *testbed.Pair, flood time.Duration) error {
	sink, err := pair.Host.NewSink(frame.DefaultPort, testbed.Only(flooder), testbed.Forged4, testbed.Regulars4)
	if err != nil {
		return err
	}
	defer sink.Close()
	clients := testbed.Clients(testbed.Regulars4, regulars, regularRate, flood)

	sent, err := pair.Run(ctx, clients,
		testbed.Stream{Sources: testbed.One(flooder), Duration: flood, CPU: testbed.OnCPU(0)},
		testbed.Stream{Sources: testbed.One(flooder), Duration: flood, CPU: testbed.OnCPU(1)})
	if err != nil {
		return err
	}
	first, err := sink.Counts()
	if err != nil {
		return err
	}
	r.AllowanceShare = float64(first[testbed.Only(flooder)]) / (sourceBurst + sourceRate*testbed.Merge(sent[1:]...).Span().Seconds())

	sent, err = pair.Run(ctx, clients, testbed.Stream{Sources: testbed.Scatter(testbed.Forged4), Duration: flood, CPU: testbed.OnCPU(0)})
	if err != nil {
		return err
	}
	second, err := sink.Counts()
	r.ForgedRate = float64(sent[1].Sent) / sent[1].Span().Seconds()
	r.ForgedShare = float64(second[testbed.Forged4]) / float64(sent[1].Sent)
	r.RegularShare = float64(second[testbed.Regulars4]-first[testbed.Regulars4]) / float64(sent[0].Sent)
	return err
}
