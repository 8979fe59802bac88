// Package cli_test runs the real binary in throwaway network namespaces.
package cli_test

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/test/weirtest"
)

func TestMain(m *testing.M) { weirtest.Main(m) }

const (
	gateway  = "10.200.0.2" // the pair's client
	visitor  = "198.51.100.7"
	attacker = "203.0.113.9"

	smallTables = "tables: {sources: 1k, regulars: 1k, newcomers: 4k}\n"
	passAll     = "rules: []\n" + smallTables
)

// host is a namespace with host0, and weir to run there.
type host struct {
	*weirtest.Weir
	t        *testing.T
	pair     *testbed.Pair
	received func(netip.Prefix) uint64
}

func newHost(t *testing.T) *host {
	t.Helper()
	pair := kerneltest.Pair(t)
	return &host{weirtest.In(t, pair.Host.Namespace), t, pair, kerneltest.Sink(t, pair.Host.Namespace)}
}

// attachedHost runs a policy on host0.
func attachedHost(t *testing.T, policy string, flags ...string) *host {
	t.Helper()
	h := newHost(t)
	h.Must(append([]string{"attach", "host0", "-f", h.file(policy)}, flags...)...)
	return h
}

func (h *host) file(text string) string { return weirtest.File(h.t, "policy.yaml", text) }

func (h *host) configure(name, text string) {
	kerneltest.Must(h.t, os.WriteFile(filepath.Join(h.ConfigDir, name), []byte(text), 0o644))
}

// addInterface gives the host host1.
func (h *host) addInterface() {
	_, err := testbed.Connect(h.pair.Host.Namespace, kerneltest.Namespace(h.t), 1, testbed.PairOptions{})
	kerneltest.Must(h.t, err)
}

func (h *host) shell(script string) weirtest.Result {
	h.t.Helper()
	cmd := h.Program("sh", "-ec", script)
	cmd.Env = append(cmd.Env, "WEIR="+weirtest.Binary(h.t))
	return h.Finish(cmd)
}

// expectThrough sends ten packets from a source, and checks how many reach a socket.
func (h *host) expectThrough(source string, want uint64) {
	h.t.Helper()
	before := h.received(testbed.Others)
	kerneltest.Run(h.t, h.pair, testbed.Stream{Frame: frame.Spec{Src: netip.MustParseAddr(source)}, Count: 10})
	kerneltest.Must(h.t, h.pair.Settle())
	if got := h.received(testbed.Others) - before; got != want {
		h.t.Errorf("%d of 10 packets from %s got through, want %d", got, source, want)
	}
}

func (h *host) bans(flags ...string) []loader.Ban {
	h.t.Helper()
	var bans []loader.Ban
	h.JSON(&bans, append([]string{"bans", "--json"}, flags...)...)
	return bans
}

// fingerprint differs after any change of the programs, the policy or the bans.
func (h *host) fingerprint() string {
	h.t.Helper()
	link, err := h.pair.Host.Link()
	kerneltest.Must(h.t, err)
	status := h.Status()
	return fmt.Sprint(link.Attrs().Xdp, status.Interfaces, status.Revision, status.Bans)
}

// expect checks a command's exit status, and that its messages hold each phrase.
func expect(t *testing.T, result weirtest.Result, status int, phrases ...string) {
	t.Helper()
	if result.Status != status {
		t.Errorf("want exit status %d, got %s", status, result)
	}
	holds(t, result.Stderr, phrases...)
}

func holds(t *testing.T, text string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			t.Errorf("want %q in:\n%s", phrase, text)
		}
	}
}

func lacks(t *testing.T, text string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if strings.Contains(text, phrase) {
			t.Errorf("do not want %q in:\n%s", phrase, text)
		}
	}
}

// burstOf is a policy that lets exactly n packets of a new source through.
func burstOf(n int) string {
	return fmt.Sprintf("rules: [{name: all, per_source: {rate: 1/hour, burst: %d}}]\n", n) + smallTables
}
