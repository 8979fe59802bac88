package observe_test

import (
	"bufio"
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/ringbuf"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/internal/xdp"
	"github.com/weir-xdp/weir/test/weirtest"
)

// Each source gets one packet through each rule.
const strict = `deny: [198.18.0.0/24]
rules:
  - {name: trial, match: {port: 53}, per_source: {rate: 1/hour}, observe: true}
  - {name: rest, per_source: {rate: 1/hour}}`

func burst(source string, port uint16, count uint64) testbed.Stream {
	return testbed.Stream{Sources: testbed.One(addr(source)), Count: count, Frame: frame.Spec{DstPort: port, Size: 200}}
}

func countLines(lines []string) map[string]int {
	counts := map[string]int{}
	for _, line := range lines {
		counts[line]++
	}
	return counts
}

func TestCaptureRecordsRefusedPacketsPrivately(t *testing.T) {
	t.Parallel()
	pair, weir := protected(t, strict)
	path := weirtest.File(t, "drops.pcapng", strings.Repeat("old", 100_000))
	if err := os.Chmod(path, 0o644); err != nil {
		t.Fatal(err)
	}
	capture := start(t, weir.Command("capture", "-w", path), "capturing")
	kept := weirtest.File(t, "kept", "precious")
	fails(t, weir.Run("capture", "-w", kept), 1, "another weir capture is running")
	if text, _ := os.ReadFile(kept); string(text) != "precious" {
		t.Errorf("a capture that could not start left %q", text)
	}

	// Packets that wait while the command is stopped still carry the time of their arrival.
	if err := capture.Process.Signal(syscall.SIGSTOP); err != nil {
		t.Fatal(err)
	}
	began := time.Now()
	kerneltest.Run(t, pair, burst("203.0.113.1", 53, 4), burst("203.0.113.2", 80, 6), burst("198.18.0.1", 80, 2))
	ended := time.Now()
	time.Sleep(200 * time.Millisecond)
	if err := capture.Process.Signal(syscall.SIGCONT); err != nil {
		t.Fatal(err)
	}
	weir.Must("apply", "-f", weirtest.File(t, "next.yaml", "rules: [{name: next, per_source: {rate: 1/hour}}]"))
	kerneltest.Run(t, pair, burst("203.0.113.3", 80, 2))
	mentions(t, capture.interrupt(t).Stderr, "11 packets captured, 0 lost")

	var lines []string
	for i, line := range tshark(t, path, "frame.time_epoch", "frame.interface_name", "ip.src", "frame.cap_len", "frame.comment") {
		stamp, rest, _ := strings.Cut(line, "\t")
		seconds, _ := strconv.ParseFloat(stamp, 64)
		const slack = 20 * time.Millisecond
		if at := time.UnixMicro(int64(seconds * 1e6)); i < 10 && (at.Before(began.Add(-slack)) || at.After(ended.Add(slack))) {
			t.Errorf("packet %d is dated %v, outside %v to %v", i, at, began, ended)
		}
		lines = append(lines, rest)
	}
	if got, want := countLines(lines), map[string]int{
		"host0\t203.0.113.1\t200\tverdict=would_drop reason=source_rate rule=trial": 3,
		"host0\t203.0.113.2\t200\tverdict=dropped reason=source_rate rule=rest":     5,
		"host0\t198.18.0.1\t200\tverdict=dropped reason=denied rule=weir:deny":      2,
		"host0\t203.0.113.3\t200\tverdict=dropped reason=source_rate rule=next":     1,
	}; !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the file is %v, %v", info, err)
	}
}

func TestCaptureFilters(t *testing.T) {
	t.Parallel()
	pair, weir := protected(t, strict)
	streams := []testbed.Stream{burst("203.0.113.1", 53, 1), burst("203.0.113.2", 80, 2), burst("2001:db8::1", 80, 4), burst("198.18.0.1", 80, 8)}
	kerneltest.Run(t, pair, streams...)
	for filter, want := range map[string]int{"--rule=trial": 1, "--from=203.0.113.0/24": 3, "--from=2001:db8::1": 4, "--rule=weir:deny": 8} {
		capture := start(t, weir.Command("capture", "-w", "-", filter), "capturing")
		kerneltest.Run(t, pair, streams...)
		if said := capture.interrupt(t).Stderr; !strings.HasPrefix(said, fmt.Sprint(want, " packet")) {
			t.Errorf("%s: want %d packets; got %s", filter, want, said)
		}
	}
	link := filepath.Join(t.TempDir(), "link")
	if err := os.Symlink("elsewhere", link); err != nil {
		t.Fatal(err)
	}
	fails(t, weir.Run("capture", "-w", link), 1, "symbolic link")
	fails(t, weir.Run("capture", "-w", "-", "--rule", "nope"), 1, `no such rule: "nope"`)
	fails(t, weir.Run("capture"), 2, "needs -w FILE")

	capture := start(t, weir.Command("capture", "-w", "-"), "capturing")
	weir.Must("detach")
	fails(t, capture.wait(), 1, "weir was detached")
}

func TestCaptureKeepsToItsRateAndCountsTheRest(t *testing.T) {
	t.Parallel()
	pair, weir := protected(t, strict)
	capture := start(t, weir.Command("capture", "-w", "-", "--max-rate", "1000/s"), "capturing")
	streams := slices.Repeat([]testbed.Stream{{Sources: testbed.One(addr("198.18.0.1")), Rate: 20_000, Count: 20_000}}, 2)
	streams[0].CPU, streams[1].CPU = testbed.OnCPU(0), testbed.OnCPU(1)
	span := testbed.Merge(kerneltest.Run(t, pair, streams...)...).Span()
	var written, lost float64
	said := capture.interrupt(t).Stderr
	if _, err := fmt.Sscanf(strings.ReplaceAll(said, ",", ""), "%f packets captured %f lost", &written, &lost); err != nil ||
		written+lost != 40_000 || written < 300 || written > 200+1000*span.Seconds() {
		t.Errorf("in %v: %s", span, said)
	}
}

func TestCapturePipesToTshark(t *testing.T) {
	t.Parallel()
	pair, weir := protected(t, strict)
	reader := weir.Program(kerneltest.Program(t, "tshark"), "-n", "-l", "-r", "-", "-T", "fields", "-e", "ip.src")
	writer := weir.Command("capture", "-w", "-", "--for", "30s")
	pipe, inErr := reader.StdinPipe()
	shown, outErr := reader.StdoutPipe()
	if err := cmp.Or(inErr, outErr, reader.Start()); err != nil {
		t.Fatal(err)
	}
	writer.Stdout = pipe
	capture := start(t, writer, "capturing")
	// tshark reads a pipe 4 kB at a time.
	kerneltest.Run(t, pair, burst("198.18.0.1", 80, 50))
	if line, err := bufio.NewReader(shown).ReadString('\n'); line != "198.18.0.1\n" {
		t.Fatalf("while the capture ran, tshark showed %q, %v", line, err)
	}
	_ = reader.Process.Kill()
	_ = reader.Wait()
	kerneltest.Run(t, pair, burst("198.18.0.1", 80, 1))
	if result := capture.wait(); result.Status != 0 || !strings.Contains(result.Stderr, "51 packets captured") {
		t.Errorf("after its reader left: %s", result)
	}
}

// listening returns how many bytes wait in the data path's ring, and the packets and entries in top's table.
func listening(tb testing.TB, pair *testbed.Pair) (ring int, counted uint64, entries int) {
	tb.Helper()
	check := func(err error) {
		if err != nil {
			tb.Fatal(err)
		}
	}
	link, err := pair.Host.Link()
	check(err)
	program, err := ebpf.NewProgramFromID(ebpf.ProgramID(link.Attrs().Xdp.ProgId))
	check(err)
	defer program.Close()
	info, err := program.Info()
	check(err)
	ids, _ := info.MapIDs()
	for _, id := range ids {
		m, err := ebpf.NewMapFromID(id)
		check(err)
		defer m.Close()
		info, err := m.Info()
		check(err)
		switch info.Name {
		case xdp.WeirMapCaptures:
			reader, err := ringbuf.NewReader(m)
			check(err)
			ring = reader.AvailableBytes()
			check(reader.Close())
		case xdp.WeirMapTalkers:
			keys, talkers := make([]xdp.WeirTalkerKey, 2*m.MaxEntries()), make([]xdp.WeirTalker, 2*m.MaxEntries())
			entries, _ = m.BatchLookup(new(ebpf.MapBatchCursor), keys, talkers, nil) // it ends with an error
			for _, talker := range talkers[:entries] {
				counted += talker.Offered.Packets
			}
		}
	}
	return ring, counted, entries
}

func TestListeningStopsWhenItsCommandIsKilled(t *testing.T) {
	t.Parallel()
	pair, weir := protected(t, strict)
	send := func() (ring int, counted uint64) {
		kerneltest.Run(t, pair, burst("198.18.0.1", 80, 10))
		ring, counted, _ = listening(t, pair)
		return ring, counted
	}
	if ring, counted := send(); ring > 0 || counted > 0 {
		t.Errorf("with nobody listening, %d bytes were copied and %d packets counted", ring, counted)
	}
	top := weir.Command("top", "--json", "--follow", "--interval", "200ms")
	frames, err := top.StdoutPipe()
	if err = cmp.Or(err, top.Start()); err != nil {
		t.Fatal(err)
	}
	if _, err := bufio.NewReader(frames).ReadString('\n'); err != nil {
		t.Fatal(err)
	}
	capture := start(t, weir.Command("capture", "-w", "-"), "capturing")
	for _, cmd := range []*testbed.Cmd{top, capture.Cmd} {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	}
	ring, counted := send()
	if ring == 0 || counted == 0 {
		t.Fatalf("just after the kill, %d bytes were copied and %d packets counted", ring, counted)
	}
	time.Sleep(2 * time.Second)
	if ringLater, countedLater := send(); ringLater != ring || countedLater != counted {
		t.Errorf("two seconds on, bytes went from %d to %d and packets from %d to %d", ring, ringLater, counted, countedLater)
	}
	mentions(t, weir.Must("capture", "-w", "-", "--for", "100ms").Stderr, "\n0 packets captured, 0 lost")
}

func TestALaterInterruptEndsACaptureThatNobodyReads(t *testing.T) {
	t.Parallel()
	pair, weir := protected(t, strict)
	unread, output, err := os.Pipe()
	kerneltest.Must(t, err)
	defer unread.Close()
	cmd := weir.Command("capture", "-w", "-")
	cmd.Stdout = output
	capture := start(t, cmd, "capturing")
	kerneltest.Must(t, output.Close())
	drops := burst("198.18.0.1", 80, 500) // more than a pipe holds
	drops.Frame.Size, drops.Rate = 1500, 500
	kerneltest.Run(t, pair, drops)

	ended := make(chan weirtest.Result, 1)
	go func() { ended <- capture.wait() }()
	kerneltest.Eventually(t, "the capture to end", func() bool {
		_ = capture.Process.Signal(os.Interrupt) // it may have ended
		return len(ended) > 0
	})
	if result := <-ended; result.Status != -1 {
		t.Errorf("it was not ended by the signal: %s", result)
	}
}
