package observe_test

import (
	"bufio"
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/stats"
	"github.com/weir-xdp/weir/test/weirtest"
)

type topRow struct {
	Address, Rule, State, Note string
	Offered, Dropped           stats.Rate
	Bucket                     *stats.Bucket
}

type topFrame struct {
	stats.Rates
	Sources, Subnets []topRow
}

func (f *topFrame) row(address string) topRow {
	for _, row := range append(f.Sources, f.Subnets...) {
		if row.Address == address {
			return row
		}
	}
	return topRow{}
}

func TestTopFindsTenHeavySourcesAmongAMillionForged(t *testing.T) {
	pair, weir := protected(t, "rules: [{name: all, per_source: {rate: 500/s, burst: 100}}]")
	kerneltest.Sink(t, pair.Host.Namespace)
	heavy := func(i uint64) netip.Addr { return netip.AddrFrom4([4]byte{198, 18, byte(i), 1}) }
	// Heavy source i takes i+1 of every 55 turns, and every eleventh packet is a turn. One sender keeps
	// the shares exact even if it falls behind.
	var turns []netip.Addr
	for i := range uint64(10) {
		turns = append(turns, slices.Repeat([]netip.Addr{heavy(i)}, int(i+1))...)
	}
	forged := testbed.Scatter(testbed.Forged4)
	background(t, pair, testbed.Stream{Rate: 330_000, Duration: time.Minute, Sources: func(i uint64) netip.Addr {
		if i%11 == 0 {
			return turns[i/11%55]
		}
		return forged(i)
	}})
	var frame topFrame
	for interval := "4500ms"; frame.Seconds*(frame.Passed.Packets+frame.Dropped.Packets) < 1_100_000; interval = "15s" {
		if frame.Seconds > 10 {
			t.Fatalf("the flood was too slow: %+v", frame.Flow)
		}
		weir.JSON(&frame, "top", "--json", "--interval", interval)
	}
	all := frame.Passed.Packets + frame.Dropped.Packets
	if len(frame.Sources) < 10 {
		t.Fatalf("got %+v", frame)
	}
	for place, row := range frame.Sources[:10] {
		i := uint64(9 - place)
		want := all / 11 * float64(i+1) / 55
		t.Logf("%s: %.0f/s, want %.0f/s", row.Address, row.Offered.Packets, want)
		if row.Address != heavy(i).String() {
			t.Errorf("place %d has %s, want %s", place+1, row.Address, heavy(i))
		}
		near(t, row.Address+" offered", row.Offered.Packets, want, 0.05)
		if want > 2000 {
			near(t, row.Address+" dropped", row.Dropped.Packets, want-500, 0.05)
		}
		near(t, row.Address+"'s subnet", frame.row(fmt.Sprintf("198.18.%d.0/24", i)).Offered.Packets, want, 0.05)
	}
}

// everyState starts traffic that puts a source in each state that top tells apart.
func everyState(t *testing.T) (weir *weirtest.Weir, denyFile string) {
	t.Helper()
	denyFile = weirtest.File(t, "drop.txt", "198.18.0.0/24\n2001:db8:bad::7\n")
	pair, weir := protected(t, fmt.Sprintf(`allow: [198.51.100.7]
deny: [{file: %q}]
rules:
  - {name: ssh, match: {port: 22}, per_source: {rate: 10/s}, ban: {after: 200ms, for: 10m}}
  - {name: game, match: {port: 27015}, per_source: {rate: 10k/s}, total: {rate: 10k/s, burst: 100}}
  - {name: dns, per_source: {rate: 200/s, burst: 100}}`, denyFile))
	weir.Must("ban", "198.19.0.1", "--for", "1h", "--reason", "scanner")
	to := func(port uint16, stream testbed.Stream) testbed.Stream {
		stream.Frame = frame.Spec{DstPort: port}
		return stream
	}
	streams := []testbed.Stream{
		from(flooder, 3000), from(addr("198.51.100.1"), 50), from(addr("198.51.100.7"), 900), from(addr("198.18.0.1"), 800),
		from(addr("2001:db8:bad::7"), 700), from(addr("198.19.0.1"), 600), to(22, from(addr("203.0.113.22"), 500)),
		to(27015, testbed.Clients(netip.MustParsePrefix("100.64.0.0/30"), 4, 3500, time.Minute)),
	}
	for i := range 60 {
		streams = append(streams, testbed.Stream{Sources: testbed.One(addr("203.0.113.5")), Count: 400, Delay: time.Duration(i) * 700 * time.Millisecond})
	}
	background(t, pair, streams...)
	return weir, denyFile
}

func TestTopTellsSourcesApart(t *testing.T) {
	weir, denyFile := everyState(t)
	time.Sleep(time.Second) // for the buckets to drain
	var frame topFrame
	weir.JSON(&frame, "top", "--once", "--json", "--interval", "2s")
	for address, want := range map[string]topRow{
		"203.0.113.66":      {Rule: "dns", State: "empty"},
		"203.0.113.5":       {Rule: "dns", State: "bursts"},
		"198.51.100.1":      {Rule: "dns", State: "ok"},
		"100.64.0.1":        {Rule: "game", State: "crowded"},
		"203.0.113.22":      {Rule: "ssh", State: "banned", Note: "automatic"},
		"198.19.0.1":        {Rule: "weir:ban", State: "banned", Note: "left: scanner"},
		"198.51.100.7":      {Rule: "weir:allow", State: "allowed", Note: "198.51.100.7 in the policy"},
		"198.18.0.1":        {Rule: "weir:deny", State: "denied", Note: "198.18.0.0/24 in " + denyFile},
		"2001:db8:bad::/64": {Rule: "weir:deny", State: "denied", Note: "2001:db8:bad::7 in " + denyFile},
	} {
		if got := frame.row(address); got.Rule != want.Rule || got.State != want.State || !strings.HasSuffix(got.Note, want.Note) {
			t.Errorf("%s: got %+v, want %+v", address, got, want)
		}
	}
	near(t, "the flooder's rate", frame.row(flooder.String()).Offered.Packets, 3000, 0.05)
	if bucket := frame.row("198.51.100.1").Bucket; bucket == nil || bucket.Tokens < 50 {
		t.Errorf("the quiet source's bucket is %+v", bucket)
	}
	text := weir.Must("top", "--interval", "200ms", "--filter", "198.18.0.0/16").Stdout
	if mentions(t, text, "198.18.0.1 ", denyFile); strings.Contains(text, "203.0.113") || strings.Contains(text, "\x1b") {
		t.Errorf("filtered, in a pipe:\n%s", text)
	}
}

func TestTopFollowsAReloadAndEndsAtADetach(t *testing.T) {
	t.Parallel()
	pair, weir := protected(t, "rules: [{name: old, per_source: {rate: 10/s}}]")
	background(t, pair, from(flooder, 500))
	top := weir.Command("top", "--json", "--follow", "--interval", "200ms")
	pipe, err := top.StdoutPipe()
	if err = cmp.Or(err, top.Start()); err != nil {
		t.Fatal(err)
	}
	lines := bufio.NewScanner(pipe)
	await := func(address, rule string) {
		for range 100 {
			if !lines.Scan() {
				break
			}
			if frame := decode[topFrame](t, lines.Text()); frame.row(address).Rule == rule {
				return
			}
		}
		t.Fatalf("top never showed %s under %s", address, rule)
	}
	await("203.0.113.66", "old")
	mentions(t, weir.Must("top", "--interval", "200ms").Stdout, "203.0.113.66") // a second one beside it
	weir.Must("apply", "-f", weirtest.File(t, "new.yaml", "rules: [{name: new, per_source: {rate: 10/s, ipv4_prefix: 30}}]"))
	await("203.0.113.64/30", "new")
	weir.Must("detach")
	if _ = top.Wait(); top.ProcessState.ExitCode() != 1 {
		t.Errorf("after a detach: %v", top.ProcessState)
	}
}

// terminal is weir top in an 80×24 tmux window.
type terminal struct {
	tb   testing.TB
	tmux func(args ...string) string
}

func topInTerminal(tb testing.TB, weir *weirtest.Weir, flags string) *terminal {
	tb.Helper()
	program := kerneltest.Program(tb, "tmux")
	dir, err := os.MkdirTemp("", "tmux") //nolint:usetesting // A test's own directory is too long for a socket.
	if err != nil {
		tb.Fatal(err)
	}
	base := []string{"-u", "-f", os.DevNull, "-S", filepath.Join(dir, "socket")}
	tb.Cleanup(func() {
		_ = exec.Command(program, append(base, "kill-server")...).Run()
		_ = os.RemoveAll(dir)
	})
	term := &terminal{tb, func(args ...string) string {
		result := weir.Finish(weir.Program(program, slices.Concat(base, args)...))
		if result.Status != 0 {
			tb.Fatalf("tmux %q: %s", args, result)
		}
		return result.Stdout
	}}
	term.tmux("new-session", "-d", "-x", "80", "-y", "24", "sh", "-c", `"$0" top `+flags+`; echo "exit $?"; sleep 60`, weirtest.Binary(tb))
	return term
}

// await returns the screen once it matches a pattern.
func (term *terminal) await(pattern string) (screen string) {
	term.tb.Helper()
	for deadline := time.Now().Add(15 * time.Second); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		if screen = term.tmux("capture-pane", "-p"); regexp.MustCompile(pattern).MatchString(screen) {
			return screen
		}
	}
	term.tb.Fatalf("the screen never matched %q:\n%s", pattern, screen)
	return ""
}

func TestTopInATerminal(t *testing.T) {
	weir, _ := everyState(t)
	term := topInTerminal(t, weir, "--interval 400ms")
	screen := term.await(`203\.0\.113\.66 +dns .* empty(?s:.*) denied drop`)
	t.Log("\n" + screen)
	mentions(t, screen, "passed", "dropped", "source_rate", "TOKENS", "SUBNET", "▆")
	if lines := strings.Split(screen, "\n"); !strings.HasPrefix(lines[0], "weir on host0") || !strings.HasPrefix(lines[23], "q quit") {
		t.Errorf("it does not fit 80×24:\n%s", screen)
	}
	term.tmux("send-keys", "s")
	term.await(`STATE\n203\.0\.113\.66 (?s:.*)sort: dropped`)
	term.tmux("send-keys", "/", "b", "a", "n", "Enter", "Down")
	if screen := term.await(`198\.19\.0\.1, rule weir:ban.*\nbanned .*scanner`); strings.Contains(screen, "203.0.113") {
		t.Errorf("the filter let others through:\n%s", screen)
	}
	term.tmux("resize-window", "-x", "20", "-y", "4")
	term.tmux("send-keys", "Tab", "Tab", "Tab")
	term.tmux("resize-window", "-x", "80", "-y", "24")
	term.await(`WHY\nssh (?s:.*)weir:deny`)
	term.tmux("send-keys", "q")
	term.await(`^exit 0\n`)
}
