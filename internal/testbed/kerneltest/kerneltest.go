// Package kerneltest ties the testbed to a test: it fails the test on errors and cleans up after it.
package kerneltest

import (
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"sync"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/features"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
)

var kernelUsable = sync.OnceValue(func() error {
	if os.Geteuid() != 0 {
		return errors.New("not root; run make test")
	}
	return features.HaveProgramType(ebpf.XDP)
})

// Require skips a test that cannot load BPF programs, or fails it when CI=true.
func Require(tb testing.TB) {
	tb.Helper()
	if err := kernelUsable(); err != nil {
		unavailable(tb, "the kernel's BPF", err)
	}
}

// Program returns the path of a program. Without it the test skips, or fails when CI=true.
func Program(tb testing.TB, name string) string {
	tb.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		unavailable(tb, name+", which make test installs", err)
	}
	return path
}

func unavailable(tb testing.TB, what string, why error) {
	tb.Helper()
	if os.Getenv("CI") == "true" {
		tb.Fatalf("needs %s: %v", what, why)
	}
	tb.Skipf("needs %s: %v", what, why)
}

// InVM reports whether the test runs in a guest of make test-kernels, which is slow and has
// virtio_net, VLAN, bond and WireGuard devices. Tests that need those take the build tag vm.
func InVM() bool { return os.Getenv("WEIR_VM") == "1" }

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// Namespace returns an empty namespace.
func Namespace(tb testing.TB) *testbed.Namespace {
	tb.Helper()
	Require(tb)
	namespace, err := testbed.NewNamespace()
	check(tb, err)
	tb.Cleanup(namespace.Close)
	return namespace
}

// Pair returns a veth pair with the default options, in two new namespaces.
func Pair(tb testing.TB) *testbed.Pair {
	tb.Helper()
	return PairWith(tb, testbed.PairOptions{})
}

// PairWith returns a veth pair in two new namespaces.
func PairWith(tb testing.TB, options testbed.PairOptions) *testbed.Pair {
	tb.Helper()
	pair, err := testbed.Connect(Namespace(tb), Namespace(tb), 0, options)
	check(tb, err)
	return pair
}

// Run sends streams to the pair's host, all at once, and returns a result for each.
func Run(tb testing.TB, pair *testbed.Pair, streams ...testbed.Stream) []testbed.Result {
	tb.Helper()
	results, err := pair.Run(tb.Context(), streams...)
	check(tb, err)
	return results
}

// Sink counts the UDP packets that a namespace receives on [frame.DefaultPort]. The function that
// it returns gives the count so far of one of the classes, or of [testbed.Others].
func Sink(tb testing.TB, namespace *testbed.Namespace, classes ...netip.Prefix) func(netip.Prefix) uint64 {
	tb.Helper()
	sink, err := namespace.NewSink(frame.DefaultPort, classes...)
	check(tb, err)
	tb.Cleanup(sink.Close)
	return func(class netip.Prefix) uint64 {
		tb.Helper()
		counts, err := sink.Counts()
		check(tb, err)
		count, known := counts[class]
		if !known {
			tb.Fatalf("%s is not a class of this sink", class)
		}
		return count
	}
}
