package loader

import (
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/pkg/loader/internal/hook"
)

// Gateways returns the next hops of all routes in all tables of the calling
// thread's network namespace, sorted. It needs no privileges.
func Gateways() ([]netip.Addr, error) {
	return hook.Dump(func() ([]netip.Addr, error) {
		// A router has a million routes and few next hops, so keep only those.
		seen := addressSet{}
		addHop := func(gateway net.IP, via netlink.Destination) {
			seen.add(gateway)
			if other, ok := via.(*netlink.Via); ok { // an IPv4 route through an IPv6 router
				seen.add(other.Addr)
			}
		}
		for _, family := range []int{netlink.FAMILY_V4, netlink.FAMILY_V6} {
			anyTable := &netlink.Route{Table: unix.RT_TABLE_UNSPEC}
			err := netlink.RouteListFilteredIter(family, anyTable, netlink.RT_FILTER_TABLE, func(route netlink.Route) bool {
				addHop(route.Gw, route.Via)
				for _, hop := range route.MultiPath {
					addHop(hop.Gw, hop.Via)
				}
				return true
			})
			if err != nil {
				return nil, fmt.Errorf("list routes: %w", err)
			}
		}
		return seen.sorted(), nil
	})
}

type addressSet map[netip.Addr]struct{}

func (s addressSet) add(ip net.IP) {
	if addr, ok := netip.AddrFromSlice(ip); ok && !ip.IsUnspecified() {
		s[addr.Unmap()] = struct{}{}
	}
}

func (s addressSet) sorted() []netip.Addr {
	return slices.SortedFunc(maps.Keys(s), netip.Addr.Compare)
}
