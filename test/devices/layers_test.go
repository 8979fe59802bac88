package devices_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/test/rig"
)

// enslave makes the pair's host end a port of a new master, which takes its link address.
func enslave(t *testing.T, pair *testbed.Pair, master, kind string) {
	host, port := pair.Host.Namespace, pair.Host.Name
	ip(t, host,
		"link add "+master+" address "+pair.Host.MAC.String()+" type "+kind,
		"link set "+port+" down", "address flush dev "+port, "link set "+port+" master "+master, "link set "+port+" up")
	raise(t, host, master, pair.Host.IPv4, pair.Host.IPv6)
	running := func() uint64 {
		return uint64(strings.Count(rig.Run(t, host, "ip", "-brief", "link"), " UP "))
	}
	if settled(2, running) < 2 {
		t.Fatalf("%s and %s did not come up", port, master)
	}
}

// wantChargedOnceOnEveryLayer attaches from the top device down, and then detaches from the bottom up.
func wantChargedOnceOnEveryLayer(t *testing.T, pair *testbed.Pair, spec frame.Spec, layers ...string) {
	received := kerneltest.Sink(t, pair.Host.Namespace)
	var limiter *rig.Limiter
	var n uint64
	check := func(name, lowest string) {
		n++
		p := path{limiter, frames(t, pair, spec), received}
		if len(spec.VLANs) > 0 && modeOf(limiter, lowest) != loader.Native {
			p.send = lessTag(p.send)
		}
		t.Run(name, func(t *testing.T) { p.wantBursts(t, sources(n)) })
	}
	for _, layer := range layers {
		limiter = rig.Attach(t, pair.Host.Namespace, loader.Auto, tenEach, layer)
		check("down to "+layer, layer)
	}
	for i := len(layers) - 1; i > 0; i-- {
		limiter.Detach(layers[i])
		check("without "+layers[i], layers[i-1])
	}
}

func TestABridgeAndItsPortChargeOnce(t *testing.T) {
	pair := kerneltest.Pair(t)
	enslave(t, pair, "br0", "bridge")
	wantChargedOnceOnEveryLayer(t, pair, frame.Spec{}, "br0", pair.Host.Name)
}

// otherTool attaches an XDP program that counts packets and passes them, and returns its count.
func otherTool(t *testing.T, end testbed.End) func() uint64 {
	count, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Array, KeySize: 4, ValueSize: 8, MaxEntries: 1})
	kerneltest.Must(t, err)
	t.Cleanup(func() { count.Close() })
	const xdpPass = 2
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: "other_tool", Type: ebpf.XDP, License: "MIT", Instructions: asm.Instructions{
		asm.LoadMapValue(asm.R1, count.FD(), 0), asm.Mov.Imm(asm.R2, 1), asm.StoreXAdd(asm.R1, asm.R2, asm.DWord),
		asm.Mov.Imm(asm.R0, xdpPass), asm.Return(),
	}})
	kerneltest.Must(t, err)
	defer program.Close()
	link, err := end.Link()
	kerneltest.Must(t, errors.Join(err, end.Do(func() error { return netlink.LinkSetXdpFd(link, program.FD()) })))
	return func() (n uint64) {
		kerneltest.Must(t, count.Lookup(uint32(0), &n))
		return n
	}
}

func TestAnotherXDPProgramKeepsWorking(t *testing.T) {
	pair := kerneltest.Pair(t)
	received, seen := kerneltest.Sink(t, pair.Host.Namespace), otherTool(t, pair.Host)
	limiter := rig.Protect(t, pair, loader.Auto, tenEach)
	wantMode(t, limiter, pair.Host.Name, loader.TC)
	if !strings.Contains(strings.Join(limiter.Notes, "\n"), "other_tool") {
		t.Errorf("the notes %q do not name the other program", limiter.Notes)
	}
	send, from := frames(t, pair, frame.Spec{}), sources(0)
	path{limiter, send, received}.wantBursts(t, from)

	limiter.Detach()
	send(from[0])
	want := uint64(len(from)*(burst+excess) + 1)
	if got := settled(want, seen); got != want {
		t.Errorf("the other program saw %d packets, want %d", got, want)
	}
}
