package testbed_test

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
)

// passAll attaches a native XDP program, which puts the veth's 256-entry rings in the path.
func passAll(t *testing.T, host testbed.End) {
	t.Helper()
	const xdpPass = 2
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Type: ebpf.XDP, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, xdpPass), asm.Return()},
	})
	kerneltest.Must(t, err)
	defer program.Close()
	kerneltest.Must(t, host.Do(func() error {
		attached, err := link.AttachXDP(link.XDPOptions{Program: program, Interface: host.Index, Flags: link.XDPDriverMode})
		if err == nil {
			t.Cleanup(func() { kerneltest.Must(t, attached.Close()) })
		}
		return err
	}))
}

func TestEveryPacketSentArrivesAndIsCounted(t *testing.T) {
	for name, queues := range map[string]int{"a ring for each CPU": 0, "one shared ring": 1} {
		t.Run(name, func(t *testing.T) {
			pair := kerneltest.PairWith(t, testbed.PairOptions{Queues: queues})
			passAll(t, pair.Host)
			classes := []netip.Prefix{testbed.Forged4, testbed.Forged6, testbed.Regulars4}
			received := kerneltest.Sink(t, pair.Host.Namespace, classes...)
			before, err := pair.Arrived()
			kerneltest.Must(t, err)

			const span = 300 * time.Millisecond
			results := kerneltest.Run(t, pair,
				testbed.Stream{Sources: testbed.Scatter(testbed.Forged4), Duration: span, CPU: testbed.OnCPU(0)},
				testbed.Stream{Sources: testbed.Scatter(testbed.Forged6), Duration: span, CPU: testbed.OnCPU(1)},
				testbed.Clients(testbed.Regulars4, 500, 4, span),
				testbed.Stream{Count: 1000},
			)
			kerneltest.Must(t, pair.Settle())
			for i, class := range append(classes, testbed.Others) {
				if got, sent := received(class), results[i].Sent; got != sent || sent == 0 {
					t.Errorf("%s: sent %d, received %d", class, sent, got)
				}
			}
			after, err := pair.Arrived()
			kerneltest.Must(t, err)
			if sent := testbed.Merge(results...).Sent; after-before != sent {
				t.Errorf("sent %d, the device took %d", sent, after-before)
			}
		})
	}
}

func TestIdlePairIsSilent(t *testing.T) {
	pair := kerneltest.Pair(t)
	before, err := pair.Arrived()
	kerneltest.Must(t, err)
	time.Sleep(1200 * time.Millisecond) // past the default timers of MLD and address detection
	after, err := pair.Arrived()
	kerneltest.Must(t, err)
	if after != before {
		t.Errorf("%d packets arrived", after-before)
	}
}

// The kernel answers only a packet whose lengths and checksums are right.
func TestHostAnswersEveryKindOfFrameFromAnySource(t *testing.T) {
	pair := kerneltest.Pair(t)
	v4, v6 := testbed.Scatter(testbed.Forged4), testbed.Scatter(testbed.Forged6)
	syn := frame.Spec{Protocol: frame.TCP, TCPFlags: frame.SYN}
	for name, stream := range map[string]testbed.Stream{
		"IPv4 SYN":        {Sources: v4, Frame: syn},
		"IPv6 SYN":        {Sources: v6, Frame: syn},
		"IPv4 echo":       {Sources: v4, Frame: frame.Spec{Protocol: frame.ICMP, ICMPType: 8, Size: 101}},
		"IPv6 echo":       {Sources: v6, Frame: frame.Spec{Protocol: frame.ICMP, ICMPType: 128, Size: 101}},
		"priority tag":    {Sources: v4, Frame: frame.Spec{VLANs: []uint16{0}}},
		"IPv4 options":    {Sources: v4.Skip(10), Frame: frame.Spec{Options: []byte{1, 1, 1}}},
		"IPv6 extensions": {Sources: v6, Frame: frame.Spec{Extensions: []uint8{frame.Routing}, Fragment: &frame.Fragment{}}},
	} {
		answers := func() uint64 {
			client, err := pair.Client.Link()
			kerneltest.Must(t, err)
			return client.Attrs().Statistics.RxPackets
		}
		before := answers()
		stream.Count = 5
		kerneltest.Run(t, pair, stream)
		if got := answers() - before; got != stream.Count {
			t.Errorf("%s: %d answers to %d packets", name, got, stream.Count)
		}
	}
}

func TestPacedStreamNeverRunsAhead(t *testing.T) {
	result := kerneltest.Run(t, kerneltest.Pair(t), testbed.Stream{Rate: 1000, Count: 101})[0]
	if result.Sent != 101 || result.Span() < 100*time.Millisecond {
		t.Errorf("sent %d in %v", result.Sent, result.Span())
	}
}

func TestStreamsAreBounded(t *testing.T) {
	pair := kerneltest.Pair(t)
	if _, err := pair.Run(t.Context(), testbed.Stream{}); err == nil {
		t.Error("a stream with no end was sent")
	}
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	if _, err := pair.Run(ctx, testbed.Stream{Rate: 10, Duration: time.Minute}); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a cancelled stream returned %v", err)
	}
}

func TestCommandRunsInsideAndCallerStaysOutside(t *testing.T) {
	pair := kerneltest.Pair(t)
	out, err := pair.Host.Command(t.Context(), kerneltest.Program(t, "cat"), "/proc/net/dev").Output()
	kerneltest.Must(t, err)
	if !strings.Contains(string(out), pair.Host.Name) {
		t.Errorf("the program saw:\n%s", out)
	}
	own, err := os.ReadFile("/proc/thread-self/net/dev")
	kerneltest.Must(t, err)
	if strings.Contains(string(own), pair.Host.Name) {
		t.Error("the caller is still in the namespace")
	}
}

func TestScatterVisitsEachSourceOnce(t *testing.T) {
	for text, sourceBits := range map[string]int{"192.0.2.0/24": 32, "10.0.0.0/19": 32, "3fff::/52": 64, "3fff::/119": 128} {
		prefix := netip.MustParsePrefix(text)
		sources, size := testbed.Scatter(prefix), 1<<(sourceBits-prefix.Bits())
		seen := map[netip.Prefix]bool{}
		for i := range size {
			if addr := sources(uint64(i)); prefix.Contains(addr) {
				seen[netip.PrefixFrom(addr, sourceBits).Masked()] = true
			}
		}
		if len(seen) != size {
			t.Errorf("%s: %d distinct sources of %d", prefix, len(seen), size)
		}
	}
}
