package hook

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
)

const (
	xdpPass = 2
	tcNext  = -1
)

func wantText(t *testing.T, got any, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if text := fmt.Sprint(got); !strings.Contains(text, part) {
			t.Errorf("got %q, want it to contain %q", text, part)
		}
	}
}

// counter is a family of programs that count the packets they are charged.
type counter struct {
	tb     testing.TB
	count  *ebpf.Map
	loaded map[Variant]*ebpf.Program
}

func newCounter(tb testing.TB) *counter {
	tb.Helper()
	count, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Array, KeySize: 4, ValueSize: 8, MaxEntries: 1})
	kerneltest.Must(tb, err)
	tb.Cleanup(func() { _ = count.Close() })
	return &counter{tb, count, map[Variant]*ebpf.Program{}}
}

func (c *counter) load(name string, v Variant) *ebpf.Program {
	spec, verdict := &ebpf.ProgramSpec{Name: name, Type: ebpf.XDP, License: "MIT"}, int32(xdpPass)
	if v.TC {
		spec.Type, verdict = ebpf.SchedCLS, tcNext
	}
	if v.Frags {
		spec.Flags = unix.BPF_F_XDP_HAS_FRAGS
	}
	if !v.Standby {
		spec.Instructions = asm.Instructions{
			asm.LoadMapValue(asm.R1, c.count.FD(), 0), asm.Mov.Imm(asm.R2, 1), asm.StoreXAdd(asm.R1, asm.R2, asm.DWord),
		}
	}
	spec.Instructions = append(spec.Instructions, asm.Mov.Imm(asm.R0, verdict), asm.Return())
	program, err := ebpf.NewProgram(spec)
	kerneltest.Must(c.tb, err)
	c.tb.Cleanup(func() { _ = program.Close() })
	return program
}

func (c *counter) programs(v Variant) (*ebpf.Program, error) {
	if c.loaded[v] == nil {
		c.loaded[v] = c.load(v.ProgramName(), v)
	}
	return c.loaded[v], nil
}

func (c *counter) total() (n uint64) {
	kerneltest.Must(c.tb, c.count.Lookup(uint32(0), &n))
	return n
}

// rig is a silent namespace that the test's goroutine is inside.
type rig struct {
	*testing.T
	*counter
	namespace *testbed.Namespace
}

func inNamespace(t *testing.T, test func(*rig)) {
	t.Helper()
	kerneltest.Require(t)
	namespace := kerneltest.Namespace(t)
	kerneltest.Must(t, namespace.Sysctl("ipv6/conf/default/disable_ipv6", "1"))
	kerneltest.Must(t, namespace.Do(func() error {
		test(&rig{t, newCounter(t), namespace})
		return nil
	}))
}

func (r *rig) link(name string) netlink.Link {
	link, err := netlink.LinkByName(name)
	kerneltest.Must(r, err)
	return link
}

func (r *rig) add(link netlink.Link) {
	kerneltest.Must(r, netlink.LinkAdd(link))
	kerneltest.Must(r, netlink.LinkSetUp(link))
}

func named(name string) netlink.LinkAttrs {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = name
	return attrs
}

func (r *rig) above(name, parent string) netlink.LinkAttrs {
	attrs := named(name)
	attrs.ParentIndex = r.link(parent).Attrs().Index
	return attrs
}

// veths makes each named device, with a peer that has "p" after the name.
func (r *rig) veths(names ...string) {
	for _, name := range names {
		veth := netlink.NewVeth(named(name))
		veth.PeerName = name + "p"
		r.add(veth)
		kerneltest.Must(r, netlink.LinkSetUp(r.link(veth.PeerName)))
	}
}

func (r *rig) enslave(master string, ports ...string) {
	for _, port := range ports {
		kerneltest.Must(r, netlink.LinkSetDown(r.link(port)))
		kerneltest.Must(r, netlink.LinkSetMaster(r.link(port), r.link(master)))
		kerneltest.Must(r, netlink.LinkSetUp(r.link(port)))
		r.waitUntilUp(port)
	}
}

// waitUntilUp allows for the second that the kernel may take to notice carrier.
func (r *rig) waitUntilUp(name string) {
	for i := 0; r.link(name).Attrs().OperState != netlink.OperUp; i++ {
		if i == 1000 {
			r.Fatalf("%s did not come up", name)
		}
		time.Sleep(5 * time.Millisecond)
	}
}

// bridge makes "br" with a new veth for each port.
func (r *rig) bridge(ports ...string) {
	const name = "br"
	snooping := false // it would send reports
	r.add(&netlink.Bridge{LinkAttrs: named(name), MulticastSnooping: &snooping})
	r.veths(ports...)
	r.enslave(name, ports...)
}

func (r *rig) attach(mode Mode, names ...string) []string {
	r.Helper()
	notes, err := Attach(names, mode, r.programs)
	kerneltest.Must(r, err)
	return notes
}

// hooks lists the hooks on the named interfaces, or all.
func (r *rig) hooks(names ...string) []Hook {
	hooks, err := List()
	kerneltest.Must(r, err)
	return slices.DeleteFunc(hooks, func(h Hook) bool { return len(names) > 0 && !slices.Contains(names, h.Name) })
}

// want checks all hooks, written as "interface:mode:program name".
func (r *rig) want(want ...string) {
	r.Helper()
	var got []string
	for _, h := range r.hooks() {
		got = append(got, fmt.Sprintf("%s:%s:%s", h.Name, h.Mode, h.Variant.ProgramName()))
	}
	slices.Sort(got)
	slices.Sort(want)
	if !slices.Equal(got, want) {
		r.Fatalf("hooks are %q, want %q", got, want)
	}
}

func (r *rig) foreignXDP(name string) *counter {
	other := newCounter(r)
	kerneltest.Must(r, netlink.LinkSetXdpFd(r.link(name), other.load("weird_tool", Variant{}).FD()))
	return other
}

func (r *rig) hasClsact(name string) bool {
	qdiscs, err := netlink.QdiscList(r.link(name))
	kerneltest.Must(r, err)
	return slices.ContainsFunc(qdiscs, func(q netlink.Qdisc) bool { return q.Type() == "clsact" })
}

func frameTo(mac net.HardwareAddr, tag ...byte) []byte {
	const experimentalType = "\x88\xb5"
	return slices.Concat(mac, []byte{2, 0, 0, 0, 0, 1}, tag, []byte(experimentalType), make([]byte, 50))
}

// wantChargedOnce sends frames into a veth, addressed to it or a device above.
func (r *rig) wantChargedOnce(veth, to string, tag ...byte) {
	r.Helper()
	sender, err := r.namespace.NewSender(veth + "p")
	kerneltest.Must(r, err)
	defer sender.Close()
	before := r.total()
	const frames = 10
	_, err = sender.Send(slices.Repeat([][]byte{frameTo(r.link(to).Attrs().HardwareAddr, tag...)}, frames)...)
	kerneltest.Must(r, err)
	r.wantTotal(r.counter, before+frames)
}

func (r *rig) wantTotal(c *counter, want uint64) {
	r.Helper()
	for i := 0; i < 400 && c.total() < want; i++ {
		time.Sleep(5 * time.Millisecond)
	}
	time.Sleep(5 * time.Millisecond) // for a charge too many
	if got := c.total(); got != want {
		r.Fatalf("%d packets were charged, want %d", got, want)
	}
}
