//go:build vm

package kerneltest

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/weir-xdp/weir/internal/testbed"
)

const virtioDriver = "/sys/bus/virtio/drivers/virtio_net"

// VirtioPair returns the guest's two virtio_net cards, freshly reset, as a pair. One test at a time
// can have them. Unlike a veth, the hub between them can lose packets, so pace what you send.
func VirtioPair(tb testing.TB) *testbed.Pair {
	tb.Helper()
	// The environment alone is no proof, and on any other machine these would be its real cards.
	cmdline, err := os.ReadFile("/proc/cmdline")
	Must(tb, err)
	if !slices.Contains(strings.Fields(string(cmdline)), "WEIR_VM=1") {
		tb.Fatal("tests with the build tag vm run only under make test-kernels")
	}
	cards, err := filepath.Glob(virtioDriver + "/virtio*")
	Must(tb, err)
	for _, action := range []string{"unbind", "bind"} {
		for _, card := range cards {
			Must(tb, os.WriteFile(filepath.Join(virtioDriver, action), []byte(filepath.Base(card)), 0o200))
		}
	}
	host, client := Namespace(tb), Namespace(tb)
	for name, namespace := range map[string]*testbed.Namespace{"eth0": host, "eth1": client} {
		link, err := netlink.LinkByName(name)
		Must(tb, err)
		Must(tb, netlink.LinkSetNsFd(link, namespace.FD()))
	}
	pair, err := testbed.Adopt(host, "eth0", client, "eth1")
	Must(tb, err)
	return pair
}
