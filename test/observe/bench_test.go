package observe_test

import (
	"bufio"
	"cmp"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
)

// attack writes 200,000 UDP packets a second: half from 1,000 clients, and the rest from one flooder
// and from forged sources. With TCP, or DNS to dissect, tshark would be slower.
func attack(b *testing.B, packets uint64) string {
	b.Helper()
	path := filepath.Join(b.TempDir(), "attack.pcap")
	file, err := os.Create(path)
	if err != nil {
		b.Fatal(err)
	}
	buffered := bufio.NewWriter(file)
	w, packet := pcapgo.NewWriter(buffered), frame.Spec{Src: flooder, Dst: server}.Build()
	clients := testbed.Pool(testbed.Regulars4, 1000)
	senders := []testbed.Sources{clients, testbed.One(flooder), clients.Skip(500), testbed.Pool(testbed.Forged4, 250_000)}
	err = w.WriteFileHeader(65535, layers.LinkTypeEthernet)
	for i := range packets {
		packet.SetSource(senders[i%4](i / 4))
		info := gopacket.CaptureInfo{Timestamp: epoch.Add(time.Duration(i) * 5 * time.Microsecond), CaptureLength: len(packet.Bytes), Length: len(packet.Bytes)}
		err = cmp.Or(err, w.WritePacket(info, packet.Bytes))
	}
	if err := cmp.Or(err, buffered.Flush(), file.Close()); err != nil {
		b.Fatal(err)
	}
	return path
}

// timeCommand runs a command, and returns its seconds and its peak memory in MB.
func timeCommand(b *testing.B, run func() error, cmd *exec.Cmd) (seconds, megabytes float64) {
	b.Helper()
	began := time.Now()
	if err := run(); err != nil {
		b.Fatalf("%s: %v", cmd, err)
	}
	usage, _ := cmd.ProcessState.SysUsage().(*syscall.Rusage)
	return time.Since(began).Seconds(), float64(usage.Maxrss) / 1000
}

func BenchmarkReplay(b *testing.B) {
	weir, small, large := offline(b), attack(b, 1_000_000), attack(b, 5_000_000)
	replay := func(path string) (seconds, megabytes float64) {
		cmd := weir.Command("replay", path, "--rate", "1000/s")
		return timeCommand(b, cmd.Run, cmd.Cmd)
	}
	for b.Loop() {
		_, smallMemory := replay(small)
		seconds, memory := replay(large)
		tshark := exec.CommandContext(b.Context(), kerneltest.Program(b, "tshark"), "-n", "-q", "-z", "endpoints,ip", "-r", large)
		tsharkSeconds, tsharkMemory := timeCommand(b, tshark.Run, tshark)
		b.ReportMetric(tsharkSeconds/seconds, "x-tshark")
		b.ReportMetric(seconds, "s")
		b.ReportMetric(tsharkSeconds, "tshark-s")
		b.ReportMetric(smallMemory, "MB-at-1M")
		b.ReportMetric(memory, "MB-at-5M")
		b.ReportMetric(tsharkMemory, "tshark-MB")
	}
	b.ReportMetric(0, "ns/op")
}

// BenchmarkTop measures the terminal view while 400,000 sources, each over its limit, fill the
// buckets and top's own table.
func BenchmarkTop(b *testing.B) {
	pair, weir := protected(b, "rules: [{name: all, per_source: {rate: 1/min}, per_subnet: {rate: 1000/s}}]")
	kerneltest.Sink(b, pair.Host.Namespace)
	pool := testbed.Pool(testbed.Forged4, 400_000)
	background(b, pair, testbed.Stream{Rate: 300_000, Duration: testbed.MaxDuration, Sources: func(i uint64) netip.Addr { return pool(i / 3) }})
	time.Sleep(4 * time.Second)
	term := topInTerminal(b, weir, "")
	term.await(`STATE\n\d`)
	shell := strings.TrimSpace(term.tmux("display-message", "-p", "#{pane_pid}"))
	children, err := os.ReadFile("/proc/" + shell + "/task/" + shell + "/children")
	if err != nil {
		b.Fatal(err)
	}
	used := func() (total time.Duration) {
		threads, _ := filepath.Glob("/proc/" + strings.TrimSpace(string(children)) + "/task/*/schedstat")
		for _, thread := range threads {
			text, _ := os.ReadFile(thread)
			first, _, _ := strings.Cut(string(text), " ")
			nanoseconds, _ := strconv.ParseInt(first, 10, 64)
			total += time.Duration(nanoseconds)
		}
		if total == 0 {
			b.Fatal("the kernel gives no CPU time for top")
		}
		return total
	}
	for b.Loop() {
		began, before := time.Now(), used()
		time.Sleep(10 * time.Second)
		b.ReportMetric(100*(used()-before).Seconds()/time.Since(began).Seconds(), "%core")
	}
	_, _, talkers := listening(b, pair)
	b.ReportMetric(float64(talkers), "talkers")
	b.ReportMetric(float64(weir.Status().Tables.Promoted), "buckets-entered")
	b.ReportMetric(0, "ns/op")
}
