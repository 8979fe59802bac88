package serve_test

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/test/serve/servetest"
	"github.com/weir-xdp/weir/test/weirtest"
)

func TestMain(m *testing.M) { weirtest.Main(m) }

var flooder = netip.MustParseAddr("203.0.113.7")

type rig struct {
	*weirtest.Weir

	t    *testing.T
	pair *testbed.Pair
}

func newRig(t *testing.T) rig {
	t.Parallel()
	pair := kerneltest.Pair(t)
	return rig{weirtest.In(t, pair.Host.Namespace), t, pair}
}

func (r rig) attach(policy string) {
	r.Must("attach", r.pair.Host.Name, "-f", weirtest.File(r.t, "policy.yaml", policy))
}

func (r rig) serve(args ...string) *servetest.Server {
	return servetest.Start(r.t, r.pair.Host.Namespace, r.Command(append([]string{"serve"}, args...)...))
}

func expect(t *testing.T, m servetest.Metrics, want float64, name string, labels ...string) {
	t.Helper()
	if got := m.Sum(name, labels...); got != want {
		t.Errorf("%s%q = %v, want %v", name, labels, got, want)
	}
}

func TestMetricsFollowTheLimiter(t *testing.T) {
	r := newRig(t)
	server := r.serve()
	m := server.Scrape()
	expect(t, m, 1, "weir_build_info")
	expect(t, m, 0, "weir_attached")

	r.Must("attach", r.pair.Host.Name, "--rate", "1/min", "--burst", "20")
	kerneltest.Run(t, r.pair, testbed.Stream{Sources: testbed.One(flooder), Count: 100})
	r.Must("ban", "198.51.100.9")
	m = server.Scrape()
	expect(t, m, 1, "weir_interface_info", "interface", r.pair.Host.Name, "mode", "native")
	expect(t, m, 20, "weir_packets_total", "rule", "all", "verdict", "passed")
	expect(t, m, 80, "weir_packets_total", "rule", "all", "verdict", "dropped", "reason", "source_rate")
	expect(t, m, 80*64, "weir_bytes_total", "verdict", "dropped")
	expect(t, m, 1, "weir_new_sources_total", "rule", "all")
	expect(t, m, 20, "weir_limit_burst", "rule", "all", "level", "per_source", "unit", "packets")
	expect(t, m, 1, "weir_table_promoted_total")
	expect(t, m, 1, "weir_bans")
	if strings.Contains(m.Text, flooder.String()) || strings.Contains(m.Text, "198.51.100") {
		t.Errorf("an address is in the metrics:\n%s", m.Text)
	}
	lint := r.Program(kerneltest.Program(t, "promtool"), "check", "metrics")
	lint.Stdin = strings.NewReader(m.Text)
	if result := r.Finish(lint); result.Status != 0 {
		t.Errorf("promtool: %s", result)
	}

	r.Must("apply", "--rate", "1/hour", "--burst", "7", "--observe")
	kerneltest.Run(t, r.pair, testbed.Stream{Sources: testbed.One(flooder), Count: 5})
	m = server.Scrape()
	expect(t, m, 7, "weir_limit_burst", "rule", "all")
	expect(t, m, 80, "weir_packets_total", "verdict", "dropped")
	expect(t, m, 5, "weir_packets_total", "verdict", "would_drop")

	r.Must("detach")
	m = server.Scrape()
	expect(t, m, 0, "weir_attached")
	expect(t, m, -1, "weir_packets_total")
	r.Must("attach", r.pair.Host.Name, "--rate", "5/s")
	expect(t, server.Scrape(), 5, "weir_limit_rate", "rule", "all")
}

func TestUsersTextStaysText(t *testing.T) {
	r := newRig(t)
	const name = "a\"b\n\x1b[2J\u009b"
	quoted := strconv.Quote(name) // and a rule whose name is the other's as it is shown
	r.attach(fmt.Sprintf("rules:\n- {name: %q, match: {protocol: udp}, total: {rate: 10/s}}\n- {name: %q, per_source: {rate: 9/s}}\n", name, quoted))
	server := r.serve()
	r.Must("ban", "198.51.100.9", "--reason", "x\n{\"msg\":\"forged\"}\x1b[31m")
	kerneltest.Run(t, r.pair, testbed.Stream{Sources: testbed.Scatter(testbed.Forged4), Count: 1000})
	server.Await("ban", "reason", "x\n{\"msg\":\"forged\"}\x1b[31m")
	server.Await("flood_start", "rule", quoted)

	m := server.Scrape()
	expect(t, m, 10, "weir_limit_rate", "rule", quoted)
	expect(t, m, 9, "weir_limit_rate", "rule", strconv.Quote(quoted))
	if strings.ContainsAny(m.Text+server.Log(), "\x1b\u009b") || len(server.Events("forged")) > 0 {
		t.Errorf("a user's text got out:\n%q\n%q", m.Text, server.Log())
	}
}

func TestEvents(t *testing.T) {
	r := newRig(t)
	const rule = "rules: [{name: udp, per_source: {rate: 10/s}, ban: {after: 1s, for: 1h}%s}]"
	r.attach(fmt.Sprintf(rule, ", total: {rate: 1000/s}"))
	r.Must("ban", "192.0.2.1")
	server := r.serve()
	server.Await("policy")

	kerneltest.Run(t, r.pair, testbed.Stream{Sources: testbed.One(flooder), Rate: 500, Duration: 1500 * time.Millisecond})
	server.Await("auto_ban", "prefix", "203.0.113.7/32", "rule", "udp")
	kerneltest.Run(t, r.pair,
		testbed.Stream{Sources: testbed.One(flooder.Next()), Rate: 500, Duration: 1500 * time.Millisecond},
		testbed.Stream{Sources: testbed.Scatter(testbed.Forged4), Count: 5000, Delay: 1500 * time.Millisecond})
	server.Await("auto_ban", "prefix", "203.0.113.8/32")
	server.Await("flood_start", "rule", "udp", "limit", "total")
	expect(t, server.Scrape(), 1, "weir_flood", "rule", "udp", "level", "total")

	r.Must("ban", "192.0.2.2", "--for", "1h", "--reason", "first")
	if event := server.Await("ban", "prefix", "192.0.2.2/32", "reason", "first"); event["until"] == nil {
		t.Errorf("no end in %v", event)
	}
	r.Must("ban", "192.0.2.2", "--reason", "second") // the count of bans stays the same
	server.Await("ban", "prefix", "192.0.2.2/32", "reason", "second")
	r.Must("unban", "192.0.2.1")
	server.Await("unban", "prefix", "192.0.2.1/32")
	for message, want := range map[string]int{"auto_ban": 2, "ban": 2, "unban": 1, "flood_start": 1} {
		if got := server.Events(message); len(got) != want {
			t.Errorf("want %d of %s, got %v", want, message, got)
		}
	}

	const many = 5000
	var list strings.Builder
	for i := range uint64(many) {
		fmt.Fprintln(&list, testbed.Scatter(netip.MustParsePrefix("11.0.0.0/8"))(i))
	}
	if result := r.Feed(list.String(), "ban", "-"); result.Status != 0 {
		t.Fatal(result)
	}
	suppressed, _ := server.Await("suppressed", "event", "ban")["count"].(float64)
	if logged := len(server.Events("ban")) - 2; logged > 150 || logged+int(suppressed) != many {
		t.Errorf("of %d bans, %d were logged and %v counted", many, logged, suppressed)
	}

	r.Must("detach")
	server.Await("flood_end", "rule", "udp")
	server.Await("detached")
}
