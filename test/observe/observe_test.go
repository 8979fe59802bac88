// Package observe_test runs top, inspect, capture, replay and suggest as their users do.
package observe_test

import (
	"bufio"
	"bytes"
	"cmp"
	"math"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/test/weirtest"
)

func TestMain(m *testing.M) { weirtest.Main(m) }

var (
	addr    = netip.MustParseAddr
	server  = addr("192.0.2.10")
	flooder = addr("203.0.113.66")
	epoch   = time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC)
)

// offline runs weir where there is no interface to protect.
func offline(tb testing.TB) *weirtest.Weir {
	tb.Helper()
	return weirtest.In(tb, kerneltest.Namespace(tb))
}

// protected attaches weir to a new host, with a policy's text.
func protected(tb testing.TB, policy string, flags ...string) (*testbed.Pair, *weirtest.Weir) {
	tb.Helper()
	pair := kerneltest.Pair(tb)
	weir := weirtest.In(tb, pair.Host.Namespace)
	weir.Must(append([]string{"attach", pair.Host.Name, "-f", weirtest.File(tb, "policy.yaml", policy)}, flags...)...)
	return pair, weir
}

func from(source netip.Addr, rate float64) testbed.Stream {
	return testbed.Stream{Sources: testbed.One(source), Rate: rate, Duration: time.Minute}
}

// background sends streams until the test ends.
func background(tb testing.TB, pair *testbed.Pair, streams ...testbed.Stream) {
	tb.Helper()
	done := make(chan struct{})
	go func() {
		defer close(done)
		if _, err := pair.Run(tb.Context(), streams...); err != nil && tb.Context().Err() == nil {
			tb.Error(err)
		}
	}()
	tb.Cleanup(func() { <-done })
}

// running is a command that has printed a line saying that it is ready.
type running struct {
	*testbed.Cmd
	stdout bytes.Buffer
	stderr *bufio.Reader
}

func start(tb testing.TB, cmd *testbed.Cmd, ready string) *running {
	tb.Helper()
	r := &running{Cmd: cmd}
	if cmd.Stdout == nil {
		cmd.Stdout = &r.stdout
	}
	pipe, err := cmd.StderrPipe()
	if err = cmp.Or(err, cmd.Start()); err != nil {
		tb.Fatal(err)
	}
	r.stderr = bufio.NewReader(pipe)
	for said := ""; !strings.Contains(said, ready); {
		line, err := r.stderr.ReadString('\n')
		if said += line; err != nil {
			tb.Fatalf("%s ended early: %s", cmd, said)
		}
	}
	return r
}

func (r *running) wait() weirtest.Result {
	rest, _ := r.stderr.ReadString(0)
	_ = r.Wait() // the result has its status
	return weirtest.Result{Stdout: r.stdout.String(), Stderr: rest, Status: r.ProcessState.ExitCode()}
}

// interrupt repeats its signal at once, as timeout(1) does.
func (r *running) interrupt(tb testing.TB) weirtest.Result {
	tb.Helper()
	if err := r.Process.Signal(os.Interrupt); err != nil {
		tb.Fatal(err)
	}
	time.Sleep(time.Millisecond)
	_ = r.Process.Signal(os.Interrupt) // it may have ended
	result := r.wait()
	if result.Status != 0 {
		tb.Fatalf("after Ctrl-C: %s", result)
	}
	return result
}

// tshark returns the given fields of each packet in a file, separated by tabs.
func tshark(tb testing.TB, path string, fields ...string) []string {
	tb.Helper()
	args := []string{"-n", "-r", path, "-T", "fields"}
	for _, field := range fields {
		args = append(args, "-e", field)
	}
	out, err := exec.CommandContext(tb.Context(), kerneltest.Program(tb, "tshark"), args...).Output()
	if err != nil {
		tb.Fatalf("tshark %q: %v", args, err)
	}
	return strings.FieldsFunc(string(out), func(r rune) bool { return r == '\n' })
}

func sampleCaptures(tb testing.TB) []string {
	tb.Helper()
	paths, _ := filepath.Glob("../../../shared/samples/captures/*.pcap*")
	if len(paths) == 0 {
		tb.Skip("no samples beside the repository")
	}
	return paths
}

type timed struct {
	at   time.Duration
	data []byte
}

// traffic is a capture in the making.
type traffic []timed

func (t *traffic) add(at time.Duration, spec frame.Spec) {
	spec.Dst = cmp.Or(spec.Dst, server)
	*t = append(*t, timed{at, spec.Bytes()})
}

// steady adds evenly spaced packets.
func (t *traffic) steady(spec frame.Spec, sources testbed.Sources, rate int, begin, span time.Duration) {
	for i := range int(span.Seconds() * float64(rate)) {
		spec.Src = sources(uint64(i))
		t.add(begin+time.Duration(i)*time.Second/time.Duration(rate), spec)
	}
}

func (t *traffic) sort() {
	slices.SortStableFunc(*t, func(a, b timed) int { return cmp.Compare(a.at, b.at) })
}

// pcap keeps the first snaplen bytes of each packet.
func (t *traffic) pcap(tb testing.TB, snaplen int) string {
	tb.Helper()
	var out strings.Builder
	w := pcapgo.NewWriterNanos(&out)
	err := w.WriteFileHeader(uint32(snaplen), layers.LinkTypeEthernet)
	for _, packet := range *t {
		kept := packet.data[:min(snaplen, len(packet.data))]
		err = cmp.Or(err, w.WritePacket(gopacket.CaptureInfo{Timestamp: epoch.Add(packet.at), CaptureLength: len(kept), Length: len(packet.data)}, kept))
	}
	if err != nil {
		tb.Fatal(err)
	}
	return out.String()
}

func (t *traffic) file(tb testing.TB) string {
	tb.Helper()
	return weirtest.File(tb, "traffic.pcap", t.pcap(tb, 65535))
}

func near[N uint64 | float64](tb testing.TB, what string, got N, want, tolerance float64) {
	tb.Helper()
	if math.Abs(float64(got)-want) > tolerance*want {
		tb.Errorf("%s: got %v, want %v within %v%%", what, got, want, 100*tolerance)
	}
}

func mentions(tb testing.TB, text string, wanted ...string) {
	tb.Helper()
	for _, want := range wanted {
		if !strings.Contains(text, want) {
			tb.Errorf("no %q in:\n%s", want, text)
		}
	}
}

func fails(tb testing.TB, result weirtest.Result, status int, message string) {
	tb.Helper()
	if result.Status != status || !strings.Contains(result.Stderr, message) {
		tb.Errorf("want exit status %d and %q; got %s", status, message, result)
	}
}
