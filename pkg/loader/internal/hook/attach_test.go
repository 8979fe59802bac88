package hook

import (
	"errors"
	"os/exec"
	"slices"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
)

var hookInMode = map[Mode]string{Native: "a:native:weir", Generic: "a:generic:weir", TC: "a:tc:weir_t"}

func eachMode(t *testing.T, test func(*rig, Mode)) {
	for mode := range hookInMode {
		t.Run(string(mode), func(t *testing.T) { inNamespace(t, func(r *rig) { test(r, mode) }) })
	}
}

func TestProgramNames(t *testing.T) {
	for bits := range 16 {
		v := Variant{bits&1 != 0, bits&2 != 0, bits&4 != 0, bits&8 != 0}
		if got, ours := parseProgramName(v.ProgramName()); got != v || !ours || len(v.ProgramName()) > 15 {
			t.Errorf("%+v is named %q, which reads as %+v, %v", v, v.ProgramName(), got, ours)
		}
	}
	for name, want := range map[string]bool{"": false, "weird": false, "xdp_weir": false, "weir_tz": true} {
		if _, ours := parseProgramName(name); ours != want {
			t.Errorf("%q: ours = %v", name, ours)
		}
	}
}

func TestAttachAndDetachAreRepeatable(t *testing.T) {
	eachMode(t, func(r *rig, mode Mode) {
		r.veths("a")
		r.attach(mode, "a", "a")
		first := r.hooks()
		for _, again := range []Mode{mode, Auto} {
			_, err := Attach([]string{"a"}, again, newCounter(r).programs)
			kerneltest.Must(r, err)
		}
		r.want(hookInMode[mode])
		r.wantChargedOnce("a", "a")
		kerneltest.Must(r, Detach(first, nil))
		kerneltest.Must(r, Detach(first, nil))
		r.want()
		if r.hasClsact("a") {
			r.Error("weir left its qdisc behind")
		}
	})
}

func TestDetachCommandWorksOnAnyName(t *testing.T) {
	bash := kerneltest.Program(t, "bash")
	kerneltest.Program(t, "tc")
	eachMode(t, func(r *rig, mode Mode) {
		for _, name := range []string{"a", "b';$(exit)", "c\x1b[2J"} {
			r.veths(name)
			r.attach(mode, name)
			command := r.hooks()[0].DetachCommand()
			if output, err := exec.CommandContext(r.Context(), bash, "-c", command).CombinedOutput(); err != nil {
				r.Fatalf("%s: %v: %s", command, err, output)
			}
			if slices.Contains([]byte(command), 0x1b) {
				r.Errorf("%q would drive the terminal", command)
			}
			r.want()
		}
	})
}

func TestChangeOfModeLeavesNoGap(t *testing.T) {
	inNamespace(t, func(r *rig) {
		r.veths("a")
		r.attach(Native, "a")
		for _, mode := range []Mode{Generic, TC, Native, TC, Generic, Native} {
			_, err := Attach([]string{"a"}, mode, func(v Variant) (*ebpf.Program, error) {
				r.wantChargedOnce("a", "a") // just before each new hook goes on
				return r.programs(v)
			})
			kerneltest.Must(r, err)
			r.want(hookInMode[mode])
			r.wantChargedOnce("a", "a")
		}
	})
}

func TestAutoFallsBackVisibly(t *testing.T) {
	inNamespace(t, func(r *rig) {
		r.veths("a")
		wantText(t, r.attach(Auto, "a", "lo"), "lo: the loopback driver has no native XDP; attached in tc mode")
		r.want("a:native:weir", "lo:tc:weir_t")
	})
}

func TestFallbackQuotesTheDriver(t *testing.T) {
	inNamespace(t, func(r *rig) {
		veth := netlink.NewVeth(named("a"))
		veth.PeerName, veth.NumRxQueues, veth.NumTxQueues = "ap", 1, 4
		r.add(veth)
		found, err := Inspect([]string{"a"})
		kerneltest.Must(r, err)
		if found[0].Mode != fallback {
			t.Errorf("predicted %+v", found[0])
		}
		wantText(t, found[0].Obstacles, "ethtool -L ap tx 1")
		wantText(t, r.attach(Auto, "a"), "the veth driver refuses native XDP", "rx queues")
	})
}

func TestJumboFramesUseFrags(t *testing.T) {
	inNamespace(t, func(r *rig) {
		r.veths("a", "b")
		// veth judges by its peer's MTU, so b finds out only by being refused.
		for _, name := range []string{"a", "ap", "bp"} {
			kerneltest.Must(r, netlink.LinkSetMTU(r.link(name), 9000))
		}
		if notes := r.attach(Auto, "a", "b"); len(notes) > 0 {
			t.Errorf("notes: %q", notes)
		}
		kerneltest.Must(r, Swap(r.hooks(), newCounter(r).programs))
		r.want("a:native:weir_f", "b:native:weir_f")
	})
}

func TestTunIsRawIP(t *testing.T) {
	eachMode(t, func(r *rig, mode Mode) {
		tun := &netlink.Tuntap{LinkAttrs: named("a"), Mode: netlink.TUNTAP_MODE_TUN, Flags: netlink.TUNTAP_NO_PI, Queues: 1}
		r.add(tun)
		r.Cleanup(func() { _ = tun.Fds[0].Close() })
		predicted, err := Inspect([]string{"a"})
		kerneltest.Must(r, err)
		want := mode
		if mode == Native { // which only tap has
			mode, want = Auto, predicted[0].Mode
		}
		r.attach(mode, "a")
		if h := r.hooks()[0]; !h.Variant.RawIP || h.Mode != want {
			r.Errorf("got %+v", h)
		}
		_, err = tun.Fds[0].Write(append([]byte{0x45}, make([]byte, 39)...))
		kerneltest.Must(r, err)
		r.wantTotal(r.counter, 1)
	})
}

func TestFailedAttachChangesNothing(t *testing.T) {
	inNamespace(t, func(r *rig) {
		r.veths("a", "b")
		r.attach(TC, "b")
		_, err := Attach([]string{"a", "b", "lo"}, Native, r.programs)
		wantText(t, err, "lo: the loopback driver has no native XDP")
		r.want("b:tc:weir_t")
		r.wantChargedOnce("b", "b")

		_, err = Attach([]string{"a", "eth9"}, Auto, r.programs)
		wantText(t, err, "eth9: no such interface", "lo, ")
		wantText(t, Check([]string{"a"}, "fast"), `unknown mode "fast"`)
		r.want("b:tc:weir_t")
	})
}

func TestAnotherToolsXDPProgramIsLeftWorking(t *testing.T) {
	inNamespace(t, func(r *rig) {
		r.veths("a")
		other := r.foreignXDP("a")
		for _, mode := range []Mode{Native, Generic} {
			_, err := Attach([]string{"a"}, mode, r.programs)
			if !errors.Is(err, ErrOccupied) || !errors.Is(Check([]string{"a"}, mode), ErrOccupied) {
				t.Fatalf("%s: got %v", mode, err)
			}
			wantText(t, err, "weird_tool", "--mode tc")
		}
		wantText(t, r.attach(Auto, "a"), "weird_tool", "tc mode")
		r.wantChargedOnce("a", "a")
		r.wantTotal(other, 10)
		kerneltest.Must(r, Detach(r.hooks(), nil))
		if !r.link("a").Attrs().Xdp.Attached {
			t.Error("the other program is gone")
		}
	})
}

func TestAProgramThatArrivesMidChangeIsNotReplaced(t *testing.T) {
	inNamespace(t, func(r *rig) {
		r.veths("a")
		_, err := Attach([]string{"a"}, Auto, func(v Variant) (*ebpf.Program, error) {
			r.foreignXDP("a")
			return r.programs(v)
		})
		if !errors.Is(err, unix.EEXIST) {
			t.Errorf("got %v", err)
		}
		r.want()
	})
}

func ingressFilter(r *rig, name string) netlink.FilterAttrs {
	return netlink.FilterAttrs{LinkIndex: r.link(name).Attrs().Index, Parent: netlink.HANDLE_MIN_INGRESS, Priority: 1, Protocol: unix.ETH_P_ALL}
}

func TestTCRunsAheadOfOtherFilters(t *testing.T) {
	inNamespace(t, func(r *rig) {
		r.veths("a")
		kerneltest.Must(r, sendOne(clsactRequest(unix.RTM_NEWQDISC, unix.NLM_F_CREATE, r.link("a").Attrs().Index)))
		// Without direct action its result is a match, which ends the chain.
		other := newCounter(r)
		kerneltest.Must(r, netlink.FilterAdd(&netlink.BpfFilter{FilterAttrs: ingressFilter(r, "a"), Name: "other", Fd: other.load("other", Variant{TC: true}).FD()}))
		r.attach(TC, "a")
		kerneltest.Must(r, Swap(r.hooks(), r.programs))
		r.wantChargedOnce("a", "a")
		r.wantTotal(other, 10)
		kerneltest.Must(r, Detach(r.hooks(), nil))
		found, err := Inspect([]string{"a"})
		kerneltest.Must(r, err)
		wantText(t, found[0].Others, "tc: bpf other, priority 1")
	})
}

func TestTCKeepsAQdiscThatOthersUse(t *testing.T) {
	inNamespace(t, func(r *rig) {
		r.veths("a")
		r.attach(TC, "a")
		egress := ingressFilter(r, "a")
		egress.Parent = netlink.HANDLE_MIN_EGRESS
		kerneltest.Must(r, netlink.FilterAdd(&netlink.BpfFilter{FilterAttrs: egress, Name: "other", Fd: r.load("other", Variant{TC: true}).FD()}))
		kerneltest.Must(r, Detach(r.hooks(), nil))
		if !r.hasClsact("a") {
			t.Error("the qdisc went, and the egress filter with it")
		}
	})
}

func TestTCSaysWhenItCannotBeFirst(t *testing.T) {
	inNamespace(t, func(r *rig) {
		r.veths("a")
		attrs := ingressFilter(r, "a")
		kerneltest.Must(r, netlink.QdiscAdd(&netlink.Ingress{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: attrs.LinkIndex, Parent: netlink.HANDLE_INGRESS}}))
		attrs.Protocol = unix.ETH_P_IP
		kerneltest.Must(r, netlink.FilterAdd(&netlink.BpfFilter{FilterAttrs: attrs, Name: "other", Fd: r.load("other", Variant{TC: true}).FD()}))
		wantText(t, r.attach(TC, "a"), "priorities before 2")
		r.wantChargedOnce("a", "a")
		kerneltest.Must(r, Detach(r.hooks(), nil))
		r.want()
	})
}
