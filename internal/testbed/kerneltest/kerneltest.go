// Package kerneltest ties the testbed to a test: it fails the test on errors and cleans up after it.
package kerneltest

import (
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"sync"
	"testing"
	"time"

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

// Must ends the test on an error.
func Must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// Eventually ends the test unless holds comes true, and returns how long that took.
func Eventually(tb testing.TB, what string, holds func() bool) time.Duration {
	tb.Helper()
	began := time.Now()
	for !holds() {
		if time.Since(began) > 30*time.Second {
			tb.Fatalf("gave up waiting for %s", what)
		}
		time.Sleep(10 * time.Millisecond)
	}
	return time.Since(began)
}

// Namespace returns an empty namespace.
func Namespace(tb testing.TB) *testbed.Namespace {
	tb.Helper()
	Require(tb)
	namespace, err := testbed.NewNamespace()
	Must(tb, err)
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
	Must(tb, err)
	return pair
}

// Run sends streams to the pair's host, all at once, and returns a result for each.
func Run(tb testing.TB, pair *testbed.Pair, streams ...testbed.Stream) []testbed.Result {
	tb.Helper()
	results, err := pair.Run(tb.Context(), streams...)
	Must(tb, err)
	return results
}

// Sink counts the UDP packets that a namespace receives on [frame.DefaultPort]. The function that
// it returns gives the count so far of one of the classes, or of [testbed.Others].
func Sink(tb testing.TB, namespace *testbed.Namespace, classes ...netip.Prefix) func(netip.Prefix) uint64 {
	tb.Helper()
	sink, err := namespace.NewSink(frame.DefaultPort, classes...)
	Must(tb, err)
	tb.Cleanup(sink.Close)
	return func(class netip.Prefix) uint64 {
		tb.Helper()
		counts, err := sink.Counts()
		Must(tb, err)
		count, known := counts[class]
		if !known {
			tb.Fatalf("%s is not a class of this sink", class)
		}
		return count
	}
}
