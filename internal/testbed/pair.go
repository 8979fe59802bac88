package testbed

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/frame"
)

// End is one end of a [Pair].
type End struct {
	*Namespace

	Name       string
	Index      int
	MAC        net.HardwareAddr
	IPv4, IPv6 netip.Addr
}

// Pair is a veth pair between a protected host and its clients. The first pair between two
// namespaces is host0 (10.200.0.1, fd00:200::1) and client0 (10.200.0.2, fd00:200::2).
//
// The host's default routes lead to the client, which forwards nothing, so the host accepts and
// answers any source and no packet can leave. An idle pair carries no packets at all.
type Pair struct {
	Host, Client End

	number  int
	options PairOptions
	owned   []*Namespace
}

// PairOptions changes a pair from its defaults.
type PairOptions struct {
	MTU    int
	Queues int // one for each CPU by default, so that senders on different CPUs share no ring
	// DynamicNeighbours leaves addresses to ARP and neighbour discovery instead of static entries.
	DynamicNeighbours bool
}

// NewPair makes two namespaces and joins them.
func NewPair(options PairOptions) (*Pair, error) {
	host, err := NewNamespace()
	if err != nil {
		return nil, err
	}
	client, err := NewNamespace()
	if err != nil {
		host.Close()
		return nil, err
	}
	p, err := Connect(host, client, 0, options)
	if err != nil {
		host.Close()
		client.Close()
		return nil, err
	}
	p.owned = []*Namespace{host, client}
	return p, nil
}

// Connect joins two namespaces by hostN (10.200.N.1, fd00:200:N::1) and clientN, where N is number.
// The pair lasts as long as both namespaces do.
func Connect(host, client *Namespace, number uint8, options PairOptions) (*Pair, error) {
	p := newPair(host, client, number, options)
	if err := p.create(); err != nil {
		return nil, fmt.Errorf("make the veth pair %s and %s: %w", p.Host.Name, p.Client.Name, err)
	}
	return p, nil
}

// Adopt makes pair 0 of two devices that are down and wired to each other. It renames them.
func Adopt(host *Namespace, hostDevice string, client *Namespace, clientDevice string) (*Pair, error) {
	p := newPair(host, client, 0, PairOptions{})
	if err := errors.Join(p.Host.adopt(hostDevice), p.Client.adopt(clientDevice)); err != nil {
		return nil, err
	}
	return p, p.configure()
}

func (e *End) adopt(device string) error {
	link, err := e.Netlink.LinkByName(device)
	if err != nil {
		return fmt.Errorf("%s: %w", device, err)
	}
	return errors.Join(e.Netlink.LinkSetHardwareAddr(link, e.MAC), e.Netlink.LinkSetName(link, e.Name))
}

func newPair(host, client *Namespace, number uint8, options PairOptions) *Pair {
	return &Pair{
		Host:    newEnd(host, "host", number, 1),
		Client:  newEnd(client, "client", number, 2),
		number:  int(number),
		options: options,
	}
}

func newEnd(namespace *Namespace, role string, number, side uint8) End {
	return End{
		Namespace: namespace,
		Name:      fmt.Sprint(role, number),
		MAC:       net.HardwareAddr{2, 0, 0, 0, number, side},
		IPv4:      netip.AddrFrom4([4]byte{10, 200, number, side}),
		IPv6:      netip.AddrFrom16([16]byte{0: 0xfd, 2: 2, 5: number, 15: side}),
	}
}

// Close removes the namespaces that [NewPair] made.
func (p *Pair) Close() {
	for _, namespace := range p.owned {
		namespace.Close()
	}
}

// hostEnds numbers the host ends. The kernel delays a carrier change by up to a second when both
// ends of a veth have the same index.
var hostEnds atomic.Int32

func (p *Pair) create() error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.HardwareAddr, attrs.MTU = p.Host.Name, p.Host.MAC, p.options.MTU
	attrs.Index = 1000 * int(hostEnds.Add(1))
	attrs.NumTxQueues = cmp.Or(p.options.Queues, runtime.NumCPU())
	attrs.NumRxQueues = attrs.NumTxQueues
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerHardwareAddr = p.Client.Name, p.Client.MAC
	veth.PeerNamespace = netlink.NsFd(p.Client.FD())
	if err := p.Host.Netlink.LinkAdd(veth); err != nil {
		return err
	}
	return p.configure()
}

func (p *Pair) configure() error {
	if err := errors.Join(p.Host.raise(), p.Client.raise()); err != nil {
		return err
	}
	if err := errors.Join(p.Host.awaitCarrier(), p.Client.awaitCarrier()); err != nil {
		return err
	}
	for _, addr := range []netip.Addr{p.Client.IPv4, p.Client.IPv6} {
		route := &netlink.Route{LinkIndex: p.Host.Index, Gw: addr.AsSlice(), Priority: 1 + p.number}
		if err := p.Host.Netlink.RouteAdd(route); err != nil {
			return fmt.Errorf("route via %s: %w", addr, err)
		}
	}
	if !p.options.DynamicNeighbours {
		if err := errors.Join(p.Host.introduce(&p.Client), p.Client.introduce(&p.Host)); err != nil {
			return err
		}
	}
	time.Sleep(5 * quietSpell) // the kernel announces its multicast groups a few ticks from now
	return p.Settle()
}

// raise gives the device its addresses and brings it up, with IPv6's own chatter cut short.
func (e *End) raise() error {
	link, err := e.Link()
	if err != nil {
		return err
	}
	e.Index = link.Attrs().Index
	v4, v6 := "ipv4/conf/"+e.Name, "ipv6/conf/"+e.Name
	return errors.Join(
		e.Sysctl("ipv4/conf/all/rp_filter", "0"),
		e.Sysctl(v4+"/rp_filter", "0"),
		e.Sysctl(v4+"/forwarding", "0"), // a new namespace inherits this from the machine
		e.Sysctl(v6+"/disable_ipv6", "0"),
		e.Sysctl(v6+"/addr_gen_mode", "1"),
		e.Sysctl(v6+"/accept_dad", "0"),
		e.Sysctl(v6+"/router_solicitations", "0"),
		e.Sysctl(v6+"/mldv2_unsolicited_report_interval", "1"),
		e.Netlink.LinkSetUp(link),
		e.AddAddress(netip.PrefixFrom(e.IPv4, 24)),
		e.AddAddress(netip.PrefixFrom(e.IPv6, 64)),
	)
}

func (e *End) awaitCarrier() error {
	for deadline := time.Now().Add(stallLimit); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		link, err := e.Link()
		if err != nil || link.Attrs().RawFlags&unix.IFF_RUNNING != 0 {
			return err
		}
	}
	return fmt.Errorf("%s has no carrier", e.Name)
}

func (e *End) introduce(peer *End) error {
	for _, addr := range []netip.Addr{peer.IPv4, peer.IPv6} {
		entry := &netlink.Neigh{
			LinkIndex: e.Index, State: netlink.NUD_PERMANENT, IP: addr.AsSlice(), HardwareAddr: peer.MAC,
		}
		if err := e.Netlink.NeighSet(entry); err != nil {
			return fmt.Errorf("neighbour %s: %w", addr, err)
		}
	}
	return nil
}

// Link returns the device as it is now.
func (e *End) Link() (netlink.Link, error) { return e.Netlink.LinkByName(e.Name) }

// AddAddress gives the device another address, so that real sockets can use it.
func (e *End) AddAddress(addr netip.Prefix) error {
	link, err := e.Link()
	if err != nil {
		return err
	}
	network := &net.IPNet{IP: addr.Addr().AsSlice(), Mask: net.CIDRMask(addr.Bits(), addr.Addr().BitLen())}
	if err := e.Netlink.AddrAdd(link, &netlink.Addr{IPNet: network, Flags: unix.IFA_F_NODAD}); err != nil {
		return fmt.Errorf("address %s: %w", addr, err)
	}
	return nil
}

// Address returns the end's address in the family of like.
func (e *End) Address(like netip.Addr) netip.Addr {
	if like.Is4() {
		return e.IPv4
	}
	return e.IPv6
}

// ToHost addresses a frame to the host, keeping a destination that is already set.
func (p *Pair) ToHost(spec frame.Spec) frame.Spec {
	spec.SrcMAC = p.Client.MAC
	if spec.DstMAC == nil {
		spec.DstMAC = p.Host.MAC
	}
	spec.Src = cmp.Or(spec.Src, p.Client.IPv4)
	spec.Dst = cmp.Or(spec.Dst, p.Host.Address(spec.Src))
	return spec
}

// Arrived returns how many packets the host's device has taken in, those that XDP dropped included.
func (p *Pair) Arrived() (uint64, error) {
	link, err := p.Host.Link()
	if err != nil {
		return 0, err
	}
	return link.Attrs().Statistics.RxPackets, nil
}

const quietSpell = 10 * time.Millisecond

// Settle waits until the host has taken in everything that was sent. It fails if packets keep coming.
func (p *Pair) Settle() error {
	last, err := p.Arrived()
	for deadline := time.Now().Add(stallLimit); err == nil; {
		if time.Now().After(deadline) {
			return fmt.Errorf("%s is still receiving after %v", p.Host.Name, stallLimit)
		}
		time.Sleep(quietSpell)
		before := last
		if last, err = p.Arrived(); last == before {
			break
		}
	}
	return err
}
