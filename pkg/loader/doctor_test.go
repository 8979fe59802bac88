package loader_test

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
)

// onSpoiltThread runs f on a thread that ends with it, so f may alter the thread.
func onSpoiltThread(f func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		result <- f()
	}()
	return <-result
}

func dropCapabilities(drop uint32) error {
	header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	if err := unix.Capget(&header, &sets[0]); err != nil {
		return err
	}
	sets[0].Effective &^= drop
	return unix.Capset(&header, &sets[0])
}

func runScript(t *testing.T, namespace *testbed.Namespace, script string) {
	t.Helper()
	kerneltest.Program(t, "tc") // iproute2, not busybox
	if output, err := namespace.Command(t.Context(), "sh", "-ec", script).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v: %s", script, err, output)
	}
}

func TestPreflight(t *testing.T) {
	kerneltest.Require(t)
	if err := loader.Preflight(); err != nil {
		t.Fatal(err)
	}
	const uname26, nobody = 0x0020000, 65534
	raw := func(call, a, b, c uintptr) func() error {
		return func() error {
			if _, _, errno := unix.RawSyscall(call, a, b, c); errno != 0 {
				return errno
			}
			return nil
		}
	}
	for text, c := range map[string]struct {
		spoil func() error
		want  error
	}{
		"boot Linux 6.1 or later":   {raw(unix.SYS_PERSONALITY, uname26, 0, 0), loader.ErrOldKernel},
		"run it with sudo":          {raw(unix.SYS_SETRESUID, nobody, nobody, nobody), loader.ErrPrivileges},
		"with CAP_NET_ADMIN, which": {func() error { return dropCapabilities(1 << unix.CAP_NET_ADMIN) }, loader.ErrPrivileges},
	} {
		err := onSpoiltThread(func() error { return errors.Join(c.spoil(), loader.Preflight()) })
		if !errors.Is(err, c.want) || !strings.Contains(err.Error(), text) {
			t.Errorf("got %v, want %q", err, text)
		}
	}
}

func TestDiagnoseGivesACommandThatAllowsNativeMode(t *testing.T) {
	kerneltest.Program(t, "ethtool")
	namespace := kerneltest.Namespace(t)
	runScript(t, namespace, `ip link add name a mtu 9000 numrxqueues 1 numtxqueues 4 type veth peer name b numtxqueues 4
		ip link add name br type bridge`)
	diagnose := func() (d *loader.Diagnosis) {
		err := onSpoiltThread(func() (err error) {
			if err := errors.Join(unix.Setns(namespace.FD(), unix.CLONE_NEWNET), dropCapabilities(^uint32(0))); err != nil {
				return err
			}
			d, err = loader.Diagnose("a", "br")
			return err
		})
		if err != nil {
			t.Fatal(err)
		}
		return d
	}
	d := diagnose()
	if d.Privileged || !d.KernelSupported || len(d.Problems) != 1 {
		t.Errorf("without privileges: %+v", d)
	}
	veth, bridge := d.Interfaces[0], d.Interfaces[1]
	if veth.Driver != "veth" || veth.MTU != 9000 || veth.RxQueues != 1 || veth.Mode == "native" || len(veth.Offloads) == 0 {
		t.Errorf("veth: %+v", veth)
	}
	if bridge.Mode == "native" || bridge.NativeCommand != "" || !strings.Contains(bridge.Reason, "bridge driver") {
		t.Errorf("bridge: %+v", bridge)
	}
	runScript(t, namespace, veth.NativeCommand)
	if veth = diagnose().Interfaces[0]; veth.Mode != "native" || veth.Reason != "" {
		t.Errorf("after the command: %+v", veth)
	}
}

func TestGateways(t *testing.T) {
	namespace := kerneltest.Namespace(t)
	runScript(t, namespace, `ip link add name a type veth peer name b
		ip link set dev a addrgenmode none up
		ip link set dev b addrgenmode none up
		ip address add 10.0.0.9/24 dev a
		ip address add fd00::9/64 dev a nodad
		ip route add default via 10.0.0.1
		ip route add 10.1.0.0/16 via 10.0.0.1
		ip route add 10.2.0.0/16 via 10.0.0.2 table 7
		ip route add 10.3.0.0/16 via inet6 fd00::3
		ip -6 route add default nexthop via fd00::1 nexthop via fe80::1 dev a`)
	var got []netip.Addr
	err := namespace.Do(func() (err error) {
		got, err = loader.Gateways()
		return err
	})
	if want := "[10.0.0.1 10.0.0.2 fd00::1 fd00::3 fe80::1]"; err != nil || fmt.Sprint(got) != want {
		t.Errorf("got %v, %v; want %s", got, err, want)
	}
}
