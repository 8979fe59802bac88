package loader

import (
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/pkg/loader/internal/compile"
)

// simulationSecret puts a source in the same table lines in every simulation. Tests may vary it.
var simulationSecret = "simulation"

// describeHost reads the facts about this machine and network namespace that a program is built on.
func describeHost(kernelTypes *btf.Cache) (compile.Host, error) {
	var host compile.Host
	var tick unix.Timespec
	if err := unix.ClockGetres(unix.CLOCK_MONOTONIC_COARSE, &tick); err != nil {
		return host, fmt.Errorf("read the kernel's tick: %w", err)
	}
	host.Tick = time.Duration(tick.Nano())

	ports, err := os.ReadFile("/proc/sys/net/ipv4/ip_local_port_range")
	if err == nil {
		_, err = fmt.Sscan(string(ports), &host.Ephemeral.First, &host.Ephemeral.Last)
	}
	if err != nil {
		return host, fmt.Errorf("read the ephemeral port range: %w", err)
	}
	if kernelTypes == nil {
		host.Secret = simulationSecret
		return host, nil // a simulation must not depend on which CPU runs it
	}
	host.Conntrack = offersConntrack(kernelTypes)
	host.CPUs, err = ebpf.PossibleCPU()
	return host, err
}

// offersConntrack reports whether BPF programs can look connections up, which needs kernel BTF and
// conntrack built in or loaded.
func offersConntrack(kernelTypes *btf.Cache) bool {
	declares := func(spec *btf.Spec, err error) bool {
		var lookup *btf.Func
		return err == nil && spec.TypeByName("bpf_xdp_ct_lookup", &lookup) == nil
	}
	return declares(kernelTypes.Kernel()) || declares(kernelTypes.Module("nf_conntrack"))
}

// timeNamespaceOffset is how far this process's monotonic clock is ahead of the one that BPF reads.
// A kernel without time namespaces has no such file, and no offset.
var timeNamespaceOffset = sync.OnceValue(func() time.Duration {
	var seconds, nanoseconds int64
	offsets, _ := os.ReadFile("/proc/self/timens_offsets")
	_, _ = fmt.Sscanf(string(offsets), "monotonic %d %d", &seconds, &nanoseconds)
	return time.Duration(seconds)*time.Second + time.Duration(nanoseconds)
})

// kernelNow returns the time since boot on the clock that the data path reads.
func kernelNow() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // cannot fail for this clock
	return time.Duration(now.Nano()) - timeNamespaceOffset()
}

// instant is one moment on both the kernel's clock and the wall clock.
type instant struct {
	kernel time.Duration
	wall   time.Time
}

func thisInstant() instant { return instant{kernelNow(), time.Now().Round(0)} }

func (i instant) wallTime(kernel time.Duration) time.Time { return i.wall.Add(kernel - i.kernel) }
