package wire_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/stats"
	"github.com/weir-xdp/weir/test/rig"
)

const (
	onePacket     = "per_source: {rate: 1/hour, burst: 1}"
	roomForOpen   = onePacket + ", established: {rate: 1000/s}"
	servicePort   = 80
	ephemeralPort = 50000
)

// exhaust uses up the client's bucket under onePacket, so that only a second chance passes it.
func exhaust(t *testing.T, pair *testbed.Pair) {
	send(t, pair, 2, frame.Spec{Src: pair.Client.IPv4})
	send(t, pair, 2, frame.Spec{Src: pair.Client.IPv6})
}

// inbound is the direction of a connection that leads through the limiter.
type inbound struct {
	far  io.Writer
	near net.Conn
}

// arrives reports whether a message gets through in time.
func (in inbound) arrives(t *testing.T, message []byte, within time.Duration) bool {
	_, err := in.far.Write(message)
	kerneltest.Must(t, errors.Join(err, in.near.SetReadDeadline(time.Now().Add(within))))
	got := make([]byte, len(message))
	_, err = io.ReadFull(in.near, got)
	return err == nil && bytes.Equal(got, message)
}

func (in inbound) passes(t *testing.T) bool { return in.arrives(t, []byte("pass"), time.Second) }

// answerer writes to one peer from a listening socket.
type answerer struct {
	server *net.UDPConn
	peer   netip.AddrPort
}

func (a answerer) Write(p []byte) (int, error) { return a.server.WriteToUDPAddrPort(p, a.peer) }

func listenUDP(t *testing.T, end testbed.End, f family, port uint16) (conn *net.UDPConn) {
	kerneltest.Must(t, end.Do(func() (err error) {
		conn, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(end.Address(f.flooder), port)))
		return err
	}))
	t.Cleanup(func() { conn.Close() })
	return conn
}

// query sends a datagram from a new connected socket, and returns the way back.
func query(t *testing.T, from *testbed.Namespace, server *net.UDPConn) inbound {
	var conn net.Conn
	kerneltest.Must(t, from.Do(func() (err error) {
		conn, err = net.Dial("udp", server.LocalAddr().String())
		return err
	}))
	t.Cleanup(func() { conn.Close() })
	_, err := conn.Write([]byte("?"))
	kerneltest.Must(t, errors.Join(err, server.SetReadDeadline(time.Now().Add(rig.Patience))))
	_, peer, err := server.ReadFromUDPAddrPort(make([]byte, 1))
	kerneltest.Must(t, err)
	return inbound{answerer{server, peer}, conn}
}

func download(t *testing.T, into *testbed.Namespace, pair *testbed.Pair, f family) inbound {
	near, far := connect(t, into, pair.Client, f)
	return inbound{far, near}
}

func upload(t *testing.T, pair *testbed.Pair, f family) inbound {
	far, near := connect(t, pair.Client.Namespace, pair.Host, f)
	return inbound{far, near}
}

// eachModeAndFamily gives every combination a pair of its own.
func eachModeAndFamily(t *testing.T, test func(*testing.T, *testbed.Pair, loader.Mode, family)) {
	for _, mode := range rig.Modes {
		t.Run(string(mode), func(t *testing.T) {
			bothFamilies(t, func(t *testing.T, f family) { test(t, kerneltest.Pair(t), mode, f) })
		})
	}
}

// wantRefused sends packets of a flow, and checks that none has a second chance.
func wantRefused(t *testing.T, pair *testbed.Pair, limiter *rig.Limiter, what string, spec frame.Spec) {
	t.Helper()
	const packets = 10
	before := limiter.Rule("all").Dropped.Packets
	send(t, pair, packets, spec)
	if dropped := limiter.Rule("all").Dropped.Packets - before; dropped < packets {
		t.Errorf("%s: only %d of %d packets were dropped", what, dropped, packets)
	}
}

func segment(from netip.Addr, sourcePort, port uint16, flags uint8) frame.Spec {
	return frame.Spec{Src: from, Protocol: frame.TCP, SrcPort: sourcePort, DstPort: port, TCPFlags: flags}
}

func TestOnlyRepliesPassAnEmptyBucket(t *testing.T) {
	eachModeAndFamily(t, func(t *testing.T, pair *testbed.Pair, mode loader.Mode, f family) {
		host, client := pair.Host.Namespace, pair.Client.Address(f.flooder)
		listener, err := rig.Listen(host, ephemeralPort)
		kerneltest.Must(t, err)
		defer listener.Close()
		served, err := rig.Dial(pair.Client.Namespace, client, netip.AddrPortFrom(pair.Host.Address(client), ephemeralPort))
		kerneltest.Must(t, err)
		defer served.Close()
		toService := upload(t, pair, f)
		listenUDP(t, pair.Host, f, ephemeralPort)

		limiter := rig.Protect(t, pair, mode, rig.OneRule(onePacket))
		exhaust(t, pair)
		answer, tcp := query(t, host, listenUDP(t, pair.Client, f, 53)), download(t, host, pair, f)
		if !answer.passes(t) || !tcp.passes(t) {
			t.Fatal("a reply was lost")
		}

		// The flooder's one packet leaves a half-open socket, since nobody answers for that address.
		send(t, pair, 1, segment(f.flooder, 1234, ephemeralPort, frame.SYN))
		closing := port(tcp.near.LocalAddr())
		kerneltest.Must(t, errors.Join(tcp.near.Close(), tcp.far.(net.Conn).Close()))
		kerneltest.Eventually(t, "the two states", func() bool {
			return rig.Run(t, host, "ss", "-Ht", "state", "time-wait") != "" && rig.Run(t, host, "ss", "-Ht", "state", "syn-recv") != ""
		})
		time.Sleep(twoTicks) // for which a lookup's answer is kept

		for what, spec := range map[string]frame.Spec{
			"a UDP listener on an ephemeral port":    {Src: client, DstPort: ephemeralPort},
			"a connected UDP socket, from elsewhere": {Src: client, SrcPort: 54, DstPort: port(answer.near.LocalAddr())},
			"a TCP listener on an ephemeral port":    segment(client, 1234, ephemeralPort, frame.SYN|frame.ACK),
			"a connection to that listener":          segment(client, port(served.LocalAddr()), ephemeralPort, frame.ACK),
			"a connection to a service":              segment(client, port(toService.near.RemoteAddr()), servicePort, frame.ACK),
			"a half-open socket":                     segment(f.flooder, 1234, ephemeralPort, frame.ACK),
			"a time-wait socket":                     segment(client, servicePort, closing, frame.ACK),
		} {
			wantRefused(t, pair, limiter, what, spec)
		}

		limiter.Apply(rig.OneRule(roomForOpen))
		if !toService.passes(t) {
			t.Error("an open connection was refused despite its budget")
		}
		wantRefused(t, pair, limiter, "half-open, with a budget", segment(f.flooder, 1234, ephemeralPort, frame.ACK))
		wantRefused(t, pair, limiter, "time-wait, with a budget", segment(client, servicePort, closing, frame.ACK))
	})
}

func TestAnOpenConnectionThatFloodsGetsItsBudget(t *testing.T) {
	bothFamilies(t, func(t *testing.T, f family) {
		pair := kerneltest.Pair(t)
		client, open := pair.Client.Address(f.flooder), upload(t, pair, f)
		limiter := rig.Protect(t, pair, loader.Native, rig.OneRule(roomForOpen))
		exhaust(t, pair)
		passed := netfilterCount(t, pair.Host.Namespace, testbed.Only(client))
		flood := kerneltest.Run(t, pair, testbed.Stream{
			Frame: segment(client, port(open.near.RemoteAddr()), servicePort, frame.ACK), Rate: 100_000, Duration: time.Second,
		})[0]
		wantHeld(t, "the connection", passed(), thousand, flood)
		wantNear(t, "counted as established", float64(limiter.Packets(stats.Established)), thousand.allowance(flood.Span()), 0.02)
	})
}

const publishedPort = 8080

// container makes a namespace behind the host's NAT, with its servicePort published.
func container(t *testing.T, pair *testbed.Pair, masquerade string) *testbed.Namespace {
	inside, err := testbed.Connect(kerneltest.Namespace(t), pair.Host.Namespace, 1, testbed.PairOptions{})
	kerneltest.Must(t, err)
	for _, key := range []string{"ipv4/conf/host0", "ipv4/conf/client1", "ipv6/conf/all"} {
		kerneltest.Must(t, pair.Host.Sysctl(key+"/forwarding", "1"))
	}
	rig.Run(t, pair.Host.Namespace, "nft", fmt.Sprintf(`table inet nat {
		chain in {
			type nat hook prerouting priority dstnat
			iifname host0 meta l4proto { tcp, udp } th dport %d dnat ip to %s
			iifname host0 meta l4proto { tcp, udp } th dport %[1]d dnat ip6 to %[3]s
		}
		chain out { type nat hook postrouting priority srcnat; oifname host0 %s; }
	}`, publishedPort, netip.AddrPortFrom(inside.Host.IPv4, servicePort), netip.AddrPortFrom(inside.Host.IPv6, servicePort), masquerade))
	return inside.Host.Namespace
}

// publishedUpload connects from the client to the container's published port.
func publishedUpload(t *testing.T, pair *testbed.Pair, inside *testbed.Namespace, f family) inbound {
	listener, err := rig.Listen(inside, servicePort)
	kerneltest.Must(t, err)
	defer listener.Close()
	far, err := rig.Dial(pair.Client.Namespace, netip.Addr{}, netip.AddrPortFrom(pair.Host.Address(f.flooder), publishedPort))
	kerneltest.Must(t, err)
	near, err := listener.Accept()
	kerneltest.Must(t, err)
	t.Cleanup(func() { _, _ = far.Close(), near.Close() })
	return inbound{far, near}
}

func TestRepliesReachAContainerBehindNAT(t *testing.T) {
	for _, masquerade := range []string{"masquerade", "masquerade fully-random"} {
		t.Run(masquerade, func(t *testing.T) {
			eachModeAndFamily(t, func(t *testing.T, pair *testbed.Pair, mode loader.Mode, f family) {
				inside, resolver := container(t, pair, masquerade), listenUDP(t, pair.Client, f, 53)
				limiter := rig.Protect(t, pair, mode, rig.OneRule(onePacket))
				if !limiter.Snapshot().Conntrack {
					t.Fatal("the limiter found no conntrack lookups")
				}
				exhaust(t, pair)
				const tries = 20 // each from another port
				var answers, downloads uint64
				for range tries {
					if query(t, inside, resolver).arrives(t, []byte("answer"), 200*time.Millisecond) {
						answers++
					}
					if download(t, inside, pair, f).passes(t) {
						downloads++
					}
				}
				wantShare(t, "UDP answers", answers, tries, 1)
				wantShare(t, "TCP downloads", downloads, tries, 1)
			})
		})
	}
}

func TestAPublishedPortNeedsAnEstablishedBudget(t *testing.T) {
	eachModeAndFamily(t, func(t *testing.T, pair *testbed.Pair, mode loader.Mode, f family) {
		client := pair.Client.Address(f.flooder)
		open := publishedUpload(t, pair, container(t, pair, "masquerade"), f)
		limiter := rig.Protect(t, pair, mode, rig.OneRule(roomForOpen))
		exhaust(t, pair)
		if !open.passes(t) || limiter.Packets(stats.Established) == 0 {
			t.Error("the open connection did not pass as established")
		}
		for what, first := range map[string]frame.Spec{
			"half-open":       segment(f.flooder, 1234, publishedPort, frame.SYN),
			"begun by an ACK": segment(f.neighbours.Addr(), 1234, publishedPort, frame.ACK),
			"UDP":             {Src: f.regulars.Addr(), DstPort: publishedPort},
		} {
			send(t, pair, 1, first)
			first.TCPFlags = frame.ACK
			wantRefused(t, pair, limiter, what, first)
		}
		limiter.Apply(rig.OneRule(onePacket))
		wantRefused(t, pair, limiter, "without a budget", segment(client, port(open.near.RemoteAddr()), publishedPort, frame.ACK))
	})
}

func TestDenyAndBansBeatSecondChances(t *testing.T) {
	blocks := map[stats.Reason]func(*rig.Limiter, netip.Addr){
		stats.Denied: func(l *rig.Limiter, client netip.Addr) {
			l.Apply(fmt.Sprintf("deny: [%q]\n", client) + rig.OneRule(roomForOpen))
		},
		stats.Banned: func(l *rig.Limiter, client netip.Addr) {
			l.Edit(func(e *loader.Editor) error { return e.Ban(loader.Ban{Prefix: testbed.Only(client)}) })
		},
	}
	for reason, block := range blocks {
		t.Run(string(reason), func(t *testing.T) {
			bothFamilies(t, func(t *testing.T, f family) {
				pair := kerneltest.Pair(t)
				inside, resolver := container(t, pair, "masquerade"), listenUDP(t, pair.Client, f, 53)
				flows := map[string]inbound{
					"the host's query": query(t, pair.Host.Namespace, resolver), "the container's query": query(t, inside, resolver),
					"the host's download": download(t, pair.Host.Namespace, pair, f), "the container's download": download(t, inside, pair, f),
					"an open connection": upload(t, pair, f), "a published port": publishedUpload(t, pair, inside, f),
				}
				limiter := rig.Protect(t, pair, loader.Native, rig.OneRule(roomForOpen))
				exhaust(t, pair)
				for what, flow := range flows {
					if !flow.passes(t) {
						t.Errorf("%s had no second chance", what)
					}
				}
				block(limiter, pair.Client.Address(f.flooder))
				for what, flow := range flows {
					if flow.arrives(t, []byte("stop"), 50*time.Millisecond) {
						t.Errorf("%s got through", what)
					}
				}
				if got := limiter.Packets(reason); got < uint64(len(flows)) {
					t.Errorf("only %d packets were %s", got, reason)
				}
			})
		})
	}
}
