package hook

import (
	"slices"
	"testing"
)

func TestObstacles(t *testing.T) {
	for _, c := range []struct {
		nic    NIC
		mtu    int
		kernel Kernel
		want   []string
	}{
		{NIC{Driver: "ena", TxQueues: 8, MaxTxQueues: 8, combined: true}, 9001, Kernel{6, 12}, []string{"ip link set dev e mtu 3498", "ethtool -L e combined 4"}},
		{NIC{Driver: "ena", TxQueues: 4, MaxTxQueues: 8, combined: true}, 3498, Kernel{6, 1}, nil},
		{NIC{Driver: "gve"}, 1460, Kernel{6, 1}, []string{""}},
		{NIC{Driver: "gve", TxQueues: 4, MaxTxQueues: 4}, 1460, Kernel{6, 4}, []string{"ethtool -L e rx 2 tx 2"}},
		{NIC{Driver: "virtio_net"}, 9000, Kernel{6, 1}, []string{"ip link set dev e mtu 3506"}},
		{NIC{Driver: "virtio_net"}, 9000, Kernel{7, 0}, nil},
		{NIC{Driver: "hv_netvsc", Offloads: map[string]bool{"lro": true}}, 1500, Kernel{6, 1}, []string{"ethtool -K e lro off"}},
		{NIC{Driver: "unheard_of"}, 9000, Kernel{6, 1}, nil},
	} {
		var got []string
		for _, o := range c.nic.obstacles("e", c.mtu, c.kernel) {
			got = append(got, o.Command)
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s at MTU %d on %v: got %q, want %q", c.nic.Driver, c.mtu, c.kernel, got, c.want)
		}
	}
}
