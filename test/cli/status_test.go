package cli_test

import (
	"context"
	"io"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/stats"
)

func TestStatusWithNothingAttached(t *testing.T) {
	h := newHost(t)
	holds(t, h.Must().Stdout, "not attached", "weir attach")
	var status map[string]any
	h.JSON(&status, "status", "--json")
	for _, verdict := range []string{"passed", "dropped"} {
		if count, _ := status[verdict].(map[string]any); count["packets"] != 0.0 || count["bytes"] != 0.0 {
			t.Errorf("%s is %v", verdict, status[verdict])
		}
	}
	for key, value := range status {
		if value == nil {
			t.Errorf("%s is null", key)
		}
	}
	for _, command := range []string{"show", "confirm", "apply --rate 5/s"} {
		expect(t, h.Run(strings.Fields(command)...), 1, "not attached", "weir attach")
	}
}

// flood sends 20,000 packets a second until the returned function is called.
func flood(h *host, sources testbed.Sources) (stop func()) {
	ctx, cancel := context.WithCancel(h.t.Context())
	done, sent := make(chan struct{}), new(atomic.Uint64)
	go func() {
		defer close(done)
		_, _ = h.pair.Run(ctx, testbed.Stream{Sources: sources, Rate: 20_000, Duration: time.Minute, Progress: sent}) // it ends by cancellation
	}()
	kerneltest.Eventually(h.t, "the flood is under way", func() bool { return sent.Load() > 12_000 })
	return func() { cancel(); <-done }
}

func TestStatusTellsFloodsApart(t *testing.T) {
	h := attachedHost(t, "rules: [{name: dns, per_source: {rate: 100/s}}]")
	stop := flood(h, testbed.One(netip.MustParseAddr(attacker)))
	text := h.Must("status").Stdout
	stop()
	holds(t, text, "dropping", "by per_source")
	lacks(t, text, "\n! ", "\x1b")

	stop = flood(h, testbed.Scatter(testbed.Forged4))
	holds(t, h.Must("status", "--sample", "500ms").Stdout, "! a forged flood seems to be passing: rule dns", "total: {rate:")
	stop()
	holds(t, h.Must("status", "--sample", "0").Stdout, "! a forged flood seems to have passed: rule dns")

	h.Must("apply", "-f", h.file("rules: [{name: dns, per_source: {rate: 100/s}, total: {rate: 1000/s}}]"))
	defer flood(h, testbed.Scatter(testbed.Forged4).Skip(1<<20))()
	text = h.Must("status").Stdout
	holds(t, text, "! rule dns is under flood", "by total")
	lacks(t, text, "forged")

	var status struct{ Rates stats.Rates }
	h.JSON(&status, "status", "--json", "--sample", "500ms")
	if rule := status.Rates.Rules[0]; rule.NewSources < 5000 || len(rule.Refusing) == 0 || rule.Refusing[0].Level != "total" {
		t.Errorf("the rule's rates are %+v", rule)
	}
}

func TestStatusSaysWhatARebootWouldChange(t *testing.T) {
	h := attachedHost(t, burstOf(3))
	expectChanges := func(phrases ...string) {
		t.Helper()
		var status struct {
			Changes []string `json:"reboot_changes"`
		}
		if h.JSON(&status, "status", "--json", "--sample", "1ms"); len(status.Changes) != len(phrases) {
			t.Errorf("got %q, want %q", status.Changes, phrases)
		}
		holds(t, strings.Join(status.Changes, "\n"), phrases...)
	}
	expectChanges("host0 would be unprotected")
	h.configure("interfaces", "# uplinks\nhost0 tc\nhost1\n")
	expectChanges("host0 would be in tc mode", "host1 would be protected", "built-in policy")
	h.configure("interfaces", "host0 fast\n")
	expectChanges("interfaces:1")
	h.configure("interfaces", "\ufeffhost0  Native # uplink\r\n")
	h.configure("policy.yaml", "rules: [oops")
	expectChanges("does not load")
	h.configure("policy.yaml", burstOf(4))
	expectChanges("differ")
	holds(t, h.Must("status").Stdout, "After a reboot")
	h.configure("policy.yaml", h.Must("show").Stdout)
	expectChanges()
	h.Must("apply", "--observe")
	expectChanges("--observe would end")

	// The machine's own configuration says nothing about another namespace.
	h.Env = []string{"WEIR_CONFIG_DIR="}
	expectChanges()
}

func TestColourOnlyOnATerminal(t *testing.T) {
	h := attachedHost(t, passAll)
	for variable, want := range map[string]bool{"NO_COLOR=": true, "NO_COLOR=1": false} {
		outer, inner := openTerminal(t)
		cmd := h.Command("status", "--sample", "0")
		cmd.Stdout, cmd.Env = inner, append(cmd.Env, "TERM=xterm", variable)
		kerneltest.Must(t, cmd.Run())
		kerneltest.Must(t, inner.Close())
		screen, _ := io.ReadAll(outer) // a terminal ends with EIO
		if holds(t, string(screen), "limiting"); strings.Contains(string(screen), "\x1b[0m") != want {
			t.Errorf("with %s: %q", variable, screen)
		}
	}
}
