package wire_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/test/rig"
)

// acquaintance is long enough for clients to be seen in two separate seconds.
const acquaintance = 2 * time.Second

var twentyThousand = bucket{rate: 20_000, burst: 20_000}

func withTotal(total bucket, more string) string {
	return rig.OneRule(fmt.Sprintf("per_source: {rate: 1000/s}, total: {rate: %.0f/s}%s", total.rate, more))
}

// service is a host with a total limit and 500 regulars, who send four packets a second each.
type service struct {
	family
	t        *testing.T
	pair     *testbed.Pair
	limiter  *rig.Limiter
	received func(netip.Prefix) uint64
}

func newService(t *testing.T, f family, text string) *service {
	pair := kerneltest.Pair(t)
	s := &service{family: f, t: t, pair: pair}
	s.received = kerneltest.Sink(t, pair.Host.Namespace, f.regulars, f.newcomers, f.neighbours, testbed.Only(f.flooder))
	s.limiter = rig.Protect(t, pair, loader.Native, text)
	s.carry("before the flood", acquaintance, 1)
	return s
}

// carry sends streams beside the regulars, and checks that these get their share through.
// It returns the results of the streams and then that of the regulars.
func (s *service) carry(what string, duration time.Duration, share float64, streams ...testbed.Stream) []testbed.Result {
	s.t.Helper()
	before := s.received(s.regulars)
	results := kerneltest.Run(s.t, s.pair, append(streams, testbed.Clients(s.regulars, 500, 4, duration))...)
	wantShare(s.t, what+", regulars", s.received(s.regulars)-before, results[len(streams)].Sent, share)
	return results
}

// withstand checks that regulars outlive a flood, and that the total holds.
func (s *service) withstand(what string, sources testbed.Sources, total bucket) {
	s.t.Helper()
	const duration = 3 * time.Second
	before := s.received(s.regulars) + s.received(testbed.Others)
	floods := []testbed.Stream{s.flood(sources, duration)}
	if total.rate > twentyThousand.rate {
		// One slow core cannot outrun such a total, since it also delivers all that passes.
		floods = onTwoCPUs(floods[0])
	}
	all := testbed.Merge(s.carry(what, duration, 0.999, floods...)...)
	wantHeld(s.t, what+", everything", s.received(s.regulars)+s.received(testbed.Others)-before, total, all)
}

func TestRegularsOutliveAForgedFloodAndNewcomersGetIn(t *testing.T) {
	bothFamilies(t, func(t *testing.T, f family) {
		s := newService(t, f, withTotal(twentyThousand, ""))
		s.withstand("a new address on every packet", testbed.Scatter(f.forged), twentyThousand)

		stop := start(t, s.pair, f.flood(testbed.Scatter(f.forged).Skip(1<<27), 0))
		first := s.carry("the newcomers' first five seconds", 5*time.Second, 0.999, testbed.Clients(f.newcomers, 200, 4, 5*time.Second))
		before := s.received(f.newcomers)
		t.Logf("newcomers in their first five seconds: %d of %d", before, first[0].Sent)
		then := s.carry("the next second", time.Second, 0.999, testbed.Clients(f.newcomers, 200, 4, time.Second))
		stop()
		wantShare(t, "newcomers after five seconds", s.received(f.newcomers)-before, then[0].Sent, 0.9)
	})
}

func TestRegularsOutliveAPoolOfReflectors(t *testing.T) {
	larger := bucket{rate: 200_000, burst: 200_000}
	t.Run("that pauses", func(t *testing.T) {
		eachFamily(t, func(t *testing.T, f family) {
			s, pool := newService(t, f, withTotal(twentyThousand, "")), testbed.Pool(f.forged, 7000)
			s.withstand("at first", pool, twentyThousand)
			s.carry("in the pause", 2*time.Second, 0.999)
			s.withstand("after the pause", pool, twentyThousand)
			s.limiter.Apply(withTotal(larger, ""))
			s.withstand("with a total of 200k/s", pool, larger)
		})
	})
	// Here the pool has been seen many times before the first refusal.
	t.Run("that is slow to drain the total", func(t *testing.T) {
		eachFamily(t, func(t *testing.T, f family) {
			newService(t, f, withTotal(larger, "")).withstand("with a total of 200k/s", testbed.Pool(f.forged, 7000), larger)
		})
	})
}

func TestOneSubnetIsHeldToItsRate(t *testing.T) {
	bothFamilies(t, func(t *testing.T, f family) {
		s := newService(t, f, withTotal(twentyThousand, ", per_subnet: {rate: 5000/s}"))
		t.Run("one address", func(t *testing.T) {
			s.t = t
			const duration = 2 * time.Second
			results := s.carry("beside one address", duration, 1,
				f.flood(testbed.One(f.flooder), duration), testbed.Clients(f.neighbours, 100, 4, duration))
			wantHeld(t, "the address", s.received(testbed.Only(f.flooder)), thousand, results[0])
			wantShare(t, "its neighbours", s.received(f.neighbours), results[1].Sent, 1)
		})
		t.Run("random addresses", func(t *testing.T) {
			s.t = t
			fromSubnet := func() uint64 {
				return s.received(testbed.Others) + s.received(f.neighbours) + s.received(testbed.Only(f.flooder))
			}
			stop := start(t, s.pair, f.flood(testbed.Scatter(f.subnet), 0))
			s.carry("in the first second", time.Second, 1)
			began, before := time.Now(), fromSubnet()
			results := s.carry("after it", 2*time.Second, 1, testbed.Clients(f.newcomers, 200, 4, 2*time.Second))
			flood := stop()[0]
			wantNear(t, "the subnet", float64(fromSubnet()-before), 5000*flood.End.Sub(began).Seconds(), 0.02)
			wantShare(t, "newcomers from other subnets", s.received(f.newcomers), results[0].Sent, 1)
		})
	})
}

const echoPort = 7

// serveEcho runs a TCP server on the host, and lets the client's sockets use the newcomers' addresses.
func serveEcho(t *testing.T, pair *testbed.Pair, f family) (dial func(client uint64) (net.Conn, error)) {
	kerneltest.Must(t, pair.Client.Sysctl("ipv6/ip_nonlocal_bind", "1"))
	rig.Run(t, pair.Client.Namespace, "ip", "route", "add", "local", f.newcomers.String(), "dev", "lo")
	listener, err := rig.Listen(pair.Host.Namespace, echoPort)
	kerneltest.Must(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, struct{ io.Reader }{conn}) // without splice, which takes a pipe for each
			}()
		}
	}()
	server := netip.AddrPortFrom(pair.Host.Address(f.flooder), echoPort)
	return func(client uint64) (net.Conn, error) {
		conn, err := rig.Dial(pair.Client.Namespace, testbed.Scatter(f.newcomers)(client), server)
		if err == nil {
			t.Cleanup(func() { conn.Close() })
		}
		return conn, err
	}
}

func echo(conn net.Conn, deadline time.Time) error {
	_, writeErr := conn.Write([]byte{1})
	deadlineErr := conn.SetReadDeadline(deadline)
	_, readErr := conn.Read(make([]byte, 1))
	return errors.Join(writeErr, deadlineErr, readErr)
}

// wantUninterrupted talks over open connections, and fails if any has had to send a packet again.
func wantUninterrupted(t *testing.T, conns []net.Conn, duration time.Duration) {
	t.Helper()
	var echoes, resent uint64
	for end := time.Now().Add(duration); time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
		for _, conn := range conns {
			kerneltest.Must(t, echo(conn, time.Now().Add(rig.Patience)))
			echoes++
		}
	}
	for _, conn := range conns {
		info, err := rig.TCPInfo(conn)
		kerneltest.Must(t, err)
		resent += uint64(info.Total_retrans - min(info.Total_retrans, info.Dsack_dups)) // less those that were only late
	}
	wantShare(t, "open connections' messages through at once", echoes-min(echoes, resent), echoes, 0.99)
}

func openConnections(t *testing.T, dial func(uint64) (net.Conn, error)) (conns []net.Conn) {
	for client := range uint64(20) {
		conn, err := dial(client)
		kerneltest.Must(t, err)
		kerneltest.Must(t, echo(conn, time.Now().Add(rig.Patience)))
		conns = append(conns, conn)
	}
	return conns
}

func (f family) synFlood() testbed.Stream {
	flood := f.flood(testbed.Scatter(f.forged), 0)
	flood.Frame = frame.Spec{Protocol: frame.TCP, TCPFlags: frame.SYN, DstPort: echoPort}
	return flood
}

func TestATCPServerOutlivesASYNFlood(t *testing.T) {
	bothFamilies(t, func(t *testing.T, f family) {
		s := newService(t, f, withTotal(twentyThousand, ""))
		dial, floodPassed := serveEcho(t, s.pair, f), netfilterCount(t, s.pair.Host.Namespace, f.forged)
		open := openConnections(t, dial)
		stop := start(t, s.pair, f.synFlood())
		s.carry("as the flood begins", time.Second, 0.999)

		const clients = 200
		var served atomic.Uint64
		var running sync.WaitGroup
		before, stopRegulars := s.received(f.regulars), start(t, s.pair, testbed.Clients(f.regulars, 500, 4, 0))
		began := time.Now()
		for client := range uint64(clients) {
			running.Go(func() {
				time.Sleep(time.Duration(client) * 2 * time.Millisecond)
				deadline := time.Now().Add(5 * time.Second)
				if conn, err := dial(1000 + client); err == nil && echo(conn, deadline) == nil {
					served.Add(1)
				}
			})
		}
		wantUninterrupted(t, open, 2*time.Second)
		running.Wait()
		wantShare(t, fmt.Sprintf("new connections served within five seconds (all done in %.1f s)", time.Since(began).Seconds()),
			served.Load(), clients, 0.9)
		regulars, flood := stopRegulars()[0], stop()[0]
		wantShare(t, "regulars", s.received(f.regulars)-before, regulars.Sent, 0.999)
		wantHeld(t, "the flood", floodPassed(), twentyThousand, flood)
	})
}

func TestAttachingInMidFloodKeepsOpenConnections(t *testing.T) {
	bothFamilies(t, func(t *testing.T, f family) {
		pair := kerneltest.Pair(t)
		open := openConnections(t, serveEcho(t, pair, f))
		start(t, pair, f.synFlood())
		time.Sleep(100 * time.Millisecond)
		limiter := rig.Protect(t, pair, loader.Native, withTotal(twentyThousand, ""))
		time.Sleep(300 * time.Millisecond) // they first speak once the total has run out
		wantUninterrupted(t, open, 1500*time.Millisecond)
		if rule := limiter.Rule("all"); rule.Flood == nil || rule.Dropped.Packets < rule.Passed.Packets {
			t.Errorf("the flood was not held: %+v", rule)
		}
	})
}
