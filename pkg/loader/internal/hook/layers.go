package hook

import (
	"fmt"
	"slices"
)

// A packet crosses every layer of a stack: a port, then its bond, then a VLAN
// on that. It is charged at the lowest hook, and the hooks above stand by.
//
// Those upper hooks are always in tc mode, because the kernel refuses to add,
// replace or remove an XDP program below a device that has one.

func (n *network) linkLayers() {
	stack := func(lower, upper *device) {
		lower.uppers = append(lower.uppers, upper)
		upper.lowers = append(upper.lowers, lower)
	}
	for _, d := range n.devices {
		// The ports of a VRF or of Open vSwitch do not pass their master's hooks.
		if master := n.byIndex[d.MasterIndex]; master != nil && master.link.Type() != "vrf" && master.link.Type() != "openvswitch" {
			stack(d, master)
		}
		switch d.link.Type() {
		case "vlan", "macvlan", "macvtap", "ipvlan", "ipvtap":
			// A parent in another namespace has an index that means nothing here.
			if parent := n.byIndex[d.ParentIndex]; parent != nil && d.NetNsID < 0 {
				stack(parent, d)
			}
		}
	}
}

// cover sorts the paths into a device by whether a lower hook is on them.
type cover struct{ by, open []string }

func (c cover) full() bool    { return len(c.by) > 0 && len(c.open) == 0 }
func (c cover) partial() bool { return len(c.by) > 0 && len(c.open) > 0 }

func (d *device) cover(protected func(*device) bool) cover {
	var c cover
	for _, lower := range d.lowers {
		if protected(lower) {
			c.by = append(c.by, lower.Name)
		} else if below := lower.cover(protected); len(below.by) > 0 {
			c.by, c.open = append(c.by, below.by...), append(c.open, below.open...)
		} else {
			c.open = append(c.open, lower.Name)
		}
	}
	return c
}

// restsOn reports whether d is one of others or lies above one.
func (d *device) restsOn(others []*device) bool {
	return slices.Contains(others, d) || slices.ContainsFunc(d.lowers, func(lower *device) bool { return lower.restsOn(others) })
}

// partlyCovered finds a protected device, on or above the changed ones, that
// could neither charge nor stand by without being wrong for some of its ports.
func (n *network) partlyCovered(changed []*device, protected func(*device) bool) (*device, cover) {
	for _, d := range n.devices {
		if !protected(d) {
			continue
		}
		if c := d.cover(protected); c.partial() && d.restsOn(changed) {
			return d, c
		}
	}
	return nil, cover{}
}

func partialCoverError(d *device, c cover, fix string) error {
	return fmt.Errorf("%w: packets through %s would be charged again on %s, which must stay active for %s; %s",
		ErrPartialCover, list(c.by), quote(d.Name), list(c.open), fix)
}

func namesOf(devices []*device) []string {
	names := make([]string, len(devices))
	for i, d := range devices {
		names[i] = d.Name
	}
	return names
}

// height is the number of layers below a device.
func (d *device) height() int {
	height := 0
	for _, lower := range d.lowers {
		height = max(height, lower.height()+1)
	}
	return height
}
