package hook

import (
	"encoding/binary"
	"fmt"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Interface is what can be learnt of an interface without changing it.
type Interface struct {
	NIC
	Name   string
	MTU    int
	Up     bool
	RawIP  bool
	Others []string // other tools' programs and ingress filters
	// Attached says that Mode is in use. Otherwise it is what Auto is expected
	// to choose, or empty if Attach would refuse; only attaching is certain.
	Attached  bool
	Mode      Mode
	Reason    string // for a Mode other than Native
	Obstacles []Obstacle
}

// Inspect describes the named interfaces, or all. It needs no privileges,
// but without them cannot tell weir's XDP programs from others.
func Inspect(names []string) ([]Interface, error) {
	n, err := survey()
	if err != nil {
		return nil, err
	}
	devices := n.devices
	if len(names) > 0 {
		if devices, err = n.find(names); err != nil {
			return nil, err
		}
	}
	kernel, _ := RunningKernel()
	found := make([]Interface, len(devices))
	for i, d := range devices {
		f := Interface{NIC: d.nic(), Name: d.Name, MTU: d.MTU, Up: d.RawFlags&unix.IFF_UP != 0, Attached: d.hooked()}
		f.RawIP, _ = d.framing()
		if d.foreignXDP != "" {
			f.Others = append(f.Others, "XDP: "+d.foreignXDP)
		}
		for _, id := range d.tcxPrograms() {
			f.Others = append(f.Others, fmt.Sprintf("tcx: id %d", id))
		}
		for _, filter := range d.foreignFilters {
			f.Others = append(f.Others, "tc: "+filter)
		}
		f.Obstacles = append(f.obstacles(d.Name, d.MTU, kernel), n.vethObstacles(d, f.NIC)...)
		f.Mode, f.Reason = n.predict(d, f)
		if d.hooked() && d.hooks[0].Mode != f.Mode {
			f.Mode, f.Reason = d.hooks[0].Mode, "weir was attached in this mode"
		}
		if f.Mode == Native {
			f.Obstacles = nil
		}
		found[i] = f
	}
	return found, nil
}

func (n *network) predict(d *device, f Interface) (Mode, string) {
	if _, err := n.plan([]string{d.Name}, Auto); err != nil {
		return "", err.Error()
	}
	if c := d.cover((*device).hooked); c.full() {
		return TC, "its packets are already charged on " + list(c.by)
	}
	if other := d.neighbourXDP(); other != nil {
		return TC, fmt.Sprintf("an XDP program is there already (%s)", d.describe(other))
	}
	if len(f.Obstacles) > 0 {
		return fallback, fmt.Sprintf("the %s driver refuses native XDP as it is set up", f.Driver)
	}
	if !d.hasNativeXDP(f.Driver) {
		return fallback, fmt.Sprintf("the %s driver is not known to have native XDP", f.Driver)
	}
	return Native, ""
}

// vethObstacles can see a peer only in this namespace.
func (n *network) vethObstacles(d *device, nic NIC) []Obstacle {
	peer := n.byIndex[d.ParentIndex]
	if nic.Driver != "veth" || peer == nil || d.NetNsID >= 0 {
		return nil
	}
	if peer.nic().TxQueues <= nic.RxQueues {
		return nil
	}
	return []Obstacle{{
		"its peer has more transmit queues than it has receive queues",
		fmt.Sprintf("ethtool -L %s tx %d", quote(peer.Name), nic.RxQueues),
	}}
}

func (d *device) hasNativeXDP(driver string) bool {
	// These run XDP without always advertising it.
	if _, known := driverNeeds[driver]; known || (driver == "tun" && d.EncapType == "ether") {
		return true
	}
	if advertised, known := d.advertisesXDP(); known {
		return advertised
	}
	if driver != "bonding" {
		return false
	}
	for _, port := range d.lowers {
		if !port.hasNativeXDP(port.nic().Driver) {
			return false
		}
	}
	return true
}

// advertisesXDP asks the netdev family, which Linux has had since 6.3.
func (d *device) advertisesXDP() (advertised, known bool) {
	const commandGet, attrIndex, attrFeatures, featureBasic = 1, 1, 3, 1 // linux/netdev.h
	family, err := netlink.GenlFamilyGet("netdev")
	if err != nil {
		return false, false
	}
	r := nl.NewNetlinkRequest(int(family.ID), 0)
	r.AddRawData([]byte{commandGet, 1, 0, 0})
	r.AddRawData(nl.NewRtAttr(attrIndex, nl.Uint32Attr(uint32(d.Index))).Serialize())
	replies, err := r.Execute(unix.NETLINK_GENERIC, 0)
	if err != nil || len(replies) == 0 {
		return false, false
	}
	attributes, _ := nl.ParseRouteAttr(replies[0][nl.SizeofGenlmsg:])
	for _, a := range attributes {
		if a.Attr.Type == attrFeatures {
			return binary.NativeEndian.Uint64(a.Value)&featureBasic != 0, true
		}
	}
	return false, false
}

// tcxPrograms run ahead of every tc filter. There are none before Linux 6.6,
// and none that an ordinary user can see.
func (d *device) tcxPrograms() []ebpf.ProgramID {
	result, err := link.QueryPrograms(link.QueryOptions{Target: d.Index, Attach: ebpf.AttachTCXIngress})
	if err != nil {
		return nil
	}
	ids := make([]ebpf.ProgramID, len(result.Programs))
	for i, program := range result.Programs {
		ids[i] = program.ID
	}
	return ids
}
