//go:build vm

package devices_test

import (
	"crypto/ecdh"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/test/rig"
)

func TestAVLANABondAndItsPortChargeOnce(t *testing.T) {
	pair := kerneltest.Pair(t)
	enslave(t, pair, "bond0", "bond mode active-backup")
	ip(t, pair.Host.Namespace, "link add vlan7 link bond0 type vlan id 7")
	raise(t, pair.Host.Namespace, "vlan7")
	wantChargedOnceOnEveryLayer(t, pair, frame.Spec{VLANs: []uint16{7}}, "vlan7", "bond0", pair.Host.Name)
}

func TestVirtioNet(t *testing.T) {
	for name, size := range map[string]int{"standard": 1514, "jumbo": 9014} {
		t.Run(name, func(t *testing.T) {
			pair := kerneltest.VirtioPair(t)
			for _, end := range []testbed.End{pair.Host, pair.Client} {
				link, err := end.Link()
				kerneltest.Must(t, errors.Join(err, end.Netlink.LinkSetMTU(link, size-ethernetBytes)))
			}
			received, limiter := kerneltest.Sink(t, pair.Host.Namespace), rig.Protect(t, pair, loader.Auto, tenEach)
			t.Logf("%s mode %q", modeOf(limiter, pair.Host.Name), limiter.Notes)
			if name == "standard" {
				wantMode(t, limiter, pair.Host.Name, loader.Native)
			}
			send := frames(t, pair, frame.Spec{Size: size})
			paced := func(from netip.Addr) int {
				time.Sleep(2 * time.Millisecond)
				return send(from)
			}
			path{limiter, paced, received}.wantBursts(t, sources(0))
		})
	}
}

// wireGuard makes wg0, with one peer that is at an IPv4 address and may send from anywhere.
func wireGuard(t *testing.T, namespace *testbed.Namespace, own, peerKey *ecdh.PrivateKey, peerAddress netip.Addr) {
	const port = 51820
	ip(t, namespace, "link add wg0 type wireguard")
	peers := nl.NewRtAttr(unix.NLA_F_NESTED|unix.WGDEVICE_A_PEERS, nil)
	peer := peers.AddRtAttr(unix.NLA_F_NESTED, nil)
	peer.AddRtAttr(unix.WGPEER_A_PUBLIC_KEY, peerKey.PublicKey().Bytes())
	endpoint := append(binary.BigEndian.AppendUint16(nl.Uint16Attr(unix.AF_INET), port), peerAddress.AsSlice()...)
	peer.AddRtAttr(unix.WGPEER_A_ENDPOINT, append(endpoint, make([]byte, 8)...))
	allowed := peer.AddRtAttr(unix.NLA_F_NESTED|unix.WGPEER_A_ALLOWEDIPS, nil)
	for family, size := range map[uint16]int{unix.AF_INET: net.IPv4len, unix.AF_INET6: net.IPv6len} {
		everything := allowed.AddRtAttr(unix.NLA_F_NESTED, nil)
		everything.AddRtAttr(unix.WGALLOWEDIP_A_FAMILY, nl.Uint16Attr(family))
		everything.AddRtAttr(unix.WGALLOWEDIP_A_IPADDR, make([]byte, size))
		everything.AddRtAttr(unix.WGALLOWEDIP_A_CIDR_MASK, []byte{0})
	}
	kerneltest.Must(t, namespace.Do(func() error {
		family, err := netlink.GenlFamilyGet(unix.WG_GENL_NAME)
		if err != nil {
			return err
		}
		request := nl.NewNetlinkRequest(int(family.ID), unix.NLM_F_ACK)
		request.AddRawData([]byte{unix.WG_CMD_SET_DEVICE, unix.WG_GENL_VERSION, 0, 0})
		for _, attribute := range []*nl.RtAttr{
			nl.NewRtAttr(unix.WGDEVICE_A_IFNAME, nl.ZeroTerminated("wg0")),
			nl.NewRtAttr(unix.WGDEVICE_A_PRIVATE_KEY, own.Bytes()),
			nl.NewRtAttr(unix.WGDEVICE_A_LISTEN_PORT, nl.Uint16Attr(port)),
			peers,
		} {
			request.AddRawData(attribute.Serialize())
		}
		_, err = request.Execute(unix.NETLINK_GENERIC, 0)
		return err
	}))
}

func TestWireGuardIsChargedToInnerSources(t *testing.T) {
	inModes(t, []loader.Mode{loader.Generic, loader.TC}, func(t *testing.T, mode loader.Mode) {
		pair, from := kerneltest.Pair(t), sources(0)
		host, client := pair.Host.Namespace, pair.Client.Namespace
		hostKey, hostErr := ecdh.X25519().GenerateKey(rand.Reader)
		clientKey, clientErr := ecdh.X25519().GenerateKey(rand.Reader)
		kerneltest.Must(t, errors.Join(hostErr, clientErr))
		wireGuard(t, host, hostKey, clientKey, pair.Client.IPv4)
		wireGuard(t, client, clientKey, hostKey, pair.Host.IPv4)
		raise(t, host, "wg0", inner4, inner6)
		raise(t, client, "wg0", from...)
		ip(t, client, "route add "+inner4.String()+" dev wg0", "route add "+inner6.String()+" dev wg0")

		send := func(from netip.Addr) int {
			spec := frame.Spec{Src: from, Dst: innerAddress(from), Payload: make([]byte, 100)}
			kerneltest.Must(t, client.Do(func() error {
				conn, err := net.DialUDP("udp", &net.UDPAddr{IP: from.AsSlice()}, &net.UDPAddr{IP: spec.Dst.AsSlice(), Port: frame.DefaultPort})
				if err != nil {
					return err
				}
				defer conn.Close()
				_, err = conn.Write(spec.Payload)
				return err
			}))
			return len(spec.Bytes()) - ethernetBytes
		}
		path{rig.Attach(t, host, mode, tenEach, "wg0"), send, kerneltest.Sink(t, host)}.wantBursts(t, from)
	})
}
