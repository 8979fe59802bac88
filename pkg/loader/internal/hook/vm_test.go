//go:build vm

package hook

import (
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
)

func TestVLANOnABondChargesOnce(t *testing.T) {
	inNamespace(t, func(r *rig) {
		bond := netlink.NewLinkBond(named("bond"))
		bond.Mode = netlink.BOND_MODE_BALANCE_XOR
		r.add(bond)
		r.veths("a", "b")
		r.enslave("bond", "a", "b")
		r.add(&netlink.Vlan{LinkAttrs: r.above("vlan", "bond"), VlanId: 7})
		tag := []byte{0x81, 0, 0, 7}

		// Native XDP on a bond runs on its ports.
		r.attach(Auto, "vlan", "bond")
		kerneltest.Must(r, Swap(r.hooks(), r.programs))
		r.want("bond:native:weir", "vlan:tc:weir_ts")
		r.wantChargedOnce("a", "vlan", tag...)

		r.attach(Auto, "a", "b")
		r.want("a:native:weir", "b:native:weir", "bond:tc:weir_ts", "vlan:tc:weir_ts")
		r.wantChargedOnce("b", "vlan", tag...)

		kerneltest.Must(r, Detach(r.hooks("a", "b", "bond"), r.programs))
		r.want("vlan:tc:weir_t")
		r.wantChargedOnce("a", "vlan", tag...)
	})
}

func TestWireGuardIsRawIP(t *testing.T) {
	inNamespace(t, func(r *rig) {
		r.add(&netlink.Wireguard{LinkAttrs: named("wg")})
		wantText(t, r.attach(Auto, "wg"), "the wireguard driver has no native XDP")
		if h := r.hooks()[0]; !h.Variant.RawIP {
			t.Errorf("got %+v", h)
		}
	})
}

func TestVirtioNetGetsThePredictedMode(t *testing.T) {
	host := kerneltest.VirtioPair(t).Host
	kerneltest.Must(t, host.Do(func() error {
		r := &rig{t, newCounter(t), host.Namespace}
		for _, mtu := range []int{9000, 1500} {
			kerneltest.Must(t, netlink.LinkSetMTU(r.link(host.Name), mtu))
			predicted, err := Inspect([]string{host.Name})
			kerneltest.Must(t, err)
			notes := r.attach(Auto, host.Name)
			hooks := r.hooks()
			kerneltest.Must(t, Detach(hooks, nil))
			if hooks[0].Mode != predicted[0].Mode {
				t.Errorf("MTU %d: predicted %s, got %s: %q", mtu, predicted[0].Mode, hooks[0].Mode, notes)
			}
			if hooks[0].Mode != Native {
				wantText(t, notes, "mtu 3506")
			}
		}
		return nil
	}))
}
