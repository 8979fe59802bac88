package loader_test

import (
	"encoding/binary"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/stats"
)

func ethernet(etherType uint16, payload ...byte) []byte {
	header := []byte{2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2}
	return append(binary.BigEndian.AppendUint16(header, etherType), payload...)
}

func ipOf(spec frame.Spec) []byte {
	built := to(spec).Build()
	return built.IP()
}

func inPPPoE(spec frame.Spec) []byte {
	protocol := byte(0x21)
	if spec.Src.Is6() {
		protocol = 0x57
	}
	return ethernet(0x8864, append([]byte{0x11, 0, 0, 1, 0, 100, 0, protocol}, ipOf(spec)...)...)
}

func inMPLS(spec frame.Spec, labels int) []byte {
	stack := make([]byte, 4*labels)
	stack[len(stack)-2] = 1
	return ethernet(0x8847, slices.Concat(stack, ipOf(spec))...)
}

func TestThereIsNoWayRoundASourcesBucket(t *testing.T) {
	s := simulate(t, perSource("1/min", 1))
	for _, source := range []netip.Addr{alice, alice6} {
		s.burst(from(source), 1)
		base := frame.Spec{Src: source, Size: 120}
		with := func(change func(*frame.Spec)) loader.Packet {
			spec := base
			change(&spec)
			return packetOf(spec)
		}
		chain := func(n int) []uint8 { return slices.Repeat([]uint8{frame.DestinationOptions}, n) }
		for name, packet := range map[string]loader.Packet{
			"one tag":    with(func(s *frame.Spec) { s.VLANs = []uint16{0} }),
			"eight tags": with(func(s *frame.Spec) { s.VLANs = make([]uint16, 8) }),
			"options": with(func(s *frame.Spec) {
				s.Options, s.Extensions = make([]byte, 40), []uint8{frame.HopByHop, frame.Routing}
			}),
			"too many headers": with(func(s *frame.Spec) { s.Extensions = chain(30) }),
			"a first fragment": with(func(s *frame.Spec) { s.Fragment = &frame.Fragment{More: true} }),
			"a later fragment": with(func(s *frame.Spec) { s.Fragment = &frame.Fragment{ID: 9, Offset: 8} }),
			"an odd protocol":  with(func(s *frame.Spec) { s.Protocol = 253 }),
			"a ping":           with(func(s *frame.Spec) { s.Protocol, s.ICMPType = frame.ICMP, 128 }),
			"no ports":         {Data: to(base).Bytes()[:14+source.BitLen()/32*20/3+14]},
			"PPPoE":            {Data: inPPPoE(base)},
			"MPLS":             {Data: inMPLS(base, 3)},
			"raw IP":           {Data: ipOf(base), RawIP: true},
			"routed VRRP":      with(func(s *frame.Spec) { s.Protocol = 112 }),
			"routed discovery": with(func(s *frame.Spec) { s.Protocol, s.ICMPType = frame.ICMP, 135 }),
		} {
			if got := s.judge(packet); got != (loader.Judgement{Rule: "all", Verdict: stats.Dropped, Reason: stats.SourceRate}) {
				t.Errorf("%s from %s: %+v", name, source, got)
			}
		}
	}
}

func TestUnreadablePacketsDrawOnABudgetUnderAnyPolicy(t *testing.T) {
	s := simulate(t, "rules: [{name: syn, match: {syn: true, port: 22}, per_source: {rate: 1M/s}}]")
	tiny := to(frame.Spec{Src: bob, Protocol: frame.TCP, TCPFlags: frame.ACK, Fragment: &frame.Fragment{More: true}}).Bytes()
	binary.BigEndian.PutUint16(tiny[16:], 28) // the flags now lie in the padding
	for name, data := range map[string][]byte{
		"a cut IP header":  from(alice).Data[:30],
		"a cut UDP header": from(alice).Data[:36],
		"nine tags":        to(frame.Spec{Src: alice, VLANs: make([]uint16, 9)}).Bytes(),
		"a tiny fragment":  tiny,
	} {
		s.now += 2 * time.Second
		s.expectBurst(name, loader.Packet{Data: data}, 500, 100)
	}
}

func essentials() map[string][]loader.Packet {
	neighbour, none := addr("fe80::1"), netip.IPv6Unspecified()
	icmp := func(source netip.Addr, kind, code, hops uint8, extensions ...uint8) loader.Packet {
		return packetOf(frame.Spec{Src: source, Protocol: frame.ICMP, ICMPType: kind, ICMPCode: code, HopLimit: hops, Extensions: extensions})
	}
	udp := func(source netip.Addr, from, to uint16) loader.Packet {
		return packetOf(frame.Spec{Src: source, SrcPort: from, DstPort: to, HopLimit: 255})
	}
	link := func(etherType uint16) loader.Packet {
		return loader.Packet{Data: ethernet(etherType, make([]byte, 46)...)}
	}
	spanningTree := link(38)
	copy(spanningTree.Data, net.HardwareAddr{1, 0x80, 0xc2, 0, 0, 0})
	return map[string][]loader.Packet{
		"weir:arp":                 {link(0x0806)},
		"weir:lacp":                {link(0x8809)},
		"weir:lldp":                {link(0x88cc)},
		"weir:link-control":        {spanningTree, link(0x888e), link(0x8863)},
		"weir:neighbour-discovery": {icmp(none, 135, 0, 255), icmp(neighbour, 134, 0, 255), icmp(alice6, 136, 0, 255)},
		"weir:multicast-groups": {
			icmp(neighbour, 130, 0, 1, frame.HopByHop),
			packetOf(frame.Spec{Src: alice, Protocol: 2, HopLimit: 1, Options: []byte{148, 4, 0, 0}}),
		},
		"weir:dhcp":    {udp(netip.IPv4Unspecified(), 68, 67), udp(alice, 67, 68), udp(neighbour, 547, 546)},
		"weir:vrrp":    {packetOf(frame.Spec{Src: alice, Protocol: 112, HopLimit: 255})},
		"weir:bfd":     {udp(alice, 49152, 3784), udp(alice6, 49152, 4784)},
		"weir:too-big": {icmp(alice, 3, 4, 50), icmp(alice6, 2, 0, 50)},
	}
}

func TestEssentialsSurviveAnyPolicyWithinTheirOwnBudgets(t *testing.T) {
	s := simulate(t, "deny: [0.0.0.0/0, \"::/0\"]\nallow: [198.51.100.1]\n"+perSource("1/hour", 1))
	for rule, packets := range essentials() {
		for i, packet := range packets {
			if got := s.judge(packet); got.Rule != rule || got.Verdict != stats.Passed {
				t.Errorf("%s %d: %+v", rule, i, got)
			}
		}
		// Each kind finds its budget whole, after floods of the kinds before it.
		within(t, rule, float64(s.burst(packets[0], 1500)), 990, 999)
	}
	s.expectBurst("allow beats the budget", packetOf(frame.Spec{Src: bob, SrcPort: 67, DstPort: 68}), 1500, 1500)

	s.now += time.Minute + time.Second
	server, flood := one(alice, 1), forged(20_000)
	server.spec.SrcPort, server.spec.DstPort = 67, 68
	flood.spec = server.spec
	s.play(3*time.Second, server)
	s.play(2*time.Second, server, flood)
	within(t, "forged DHCP packets", float64(flood.passed), 20_000, 30_000)
	within(t, "the real server's share", server.share(), 1, 1)
}

// referenceSource finds a frame's source address as the kernel's stack would.
func referenceSource(data []byte) (source netip.Addr, found bool) {
	etherType, rest := binary.BigEndian.Uint16(data[12:]), data[14:]
	for tags := 0; (etherType == 0x8100 || etherType == 0x88a8 || etherType == 0x9100) && tags < 8 && len(rest) >= 4; tags++ {
		etherType, rest = binary.BigEndian.Uint16(rest[2:]), rest[4:]
	}
	switch {
	case etherType == 0x0800 && len(rest) >= 20:
		return netip.AddrFromSlice(rest[12:16])
	case etherType == 0x86dd && len(rest) >= 40:
		return netip.AddrFromSlice(rest[8:24])
	}
	return source, false
}

func mangledFrame(random *rand.Rand) []byte {
	spec := frame.Spec{
		Src: []netip.Addr{alice, alice6, bob}[random.IntN(3)], Protocol: []uint8{frame.TCP, frame.UDP, frame.ICMP, 50}[random.IntN(4)],
		VLANs: make([]uint16, random.IntN(3)*random.IntN(6)), Options: make([]byte, random.IntN(3)*4*random.IntN(5)), Size: 64,
	}
	for range random.IntN(3) * random.IntN(10) {
		spec.Extensions = append(spec.Extensions, []uint8{frame.HopByHop, frame.Routing, frame.DestinationOptions}[random.IntN(3)])
	}
	if random.IntN(4) == 0 {
		spec.Fragment = &frame.Fragment{ID: uint16(random.IntN(9)), Offset: uint16(8 * random.IntN(2)), More: true}
	}
	data := to(spec).Bytes()
	for range random.IntN(4) {
		data[random.IntN(len(data))] = []byte{0, 1, 255, byte(random.Uint32())}[random.IntN(4)]
	}
	if random.IntN(3) == 0 {
		data = data[:14+random.IntN(len(data)-13)]
	}
	return data
}

// TestMangledFramesNeverEscape sends everything at one instant, so each budget pays one burst.
func TestMangledFramesNeverEscape(t *testing.T) {
	s := simulate(t, "deny: [198.51.100.1]\nrules: [{name: all, total: {rate: 1/min, burst: 1}}]")
	batches, random := 100, rand.New(rand.NewPCG(5, 6))
	if testing.Short() {
		batches = 2
	}
	rules, packets := map[string]int{}, make([]loader.Packet, 10_000)
	kinds := essentials()
	for range batches {
		for i := range packets {
			packets[i].Data = mangledFrame(random)
		}
		for i, judgement := range s.run(packets) {
			rules[judgement.Rule]++
			source, found := referenceSource(packets[i].Data)
			_, essential := kinds[judgement.Rule]
			if denied := judgement.Rule == "weir:deny"; found && !essential && denied != (source == bob) {
				t.Fatalf("%x from %s: %+v", packets[i].Data, source, judgement)
			}
		}
	}
	counters := s.counters()
	if got, want := counters.Passed.Packets+counters.Dropped.Packets, uint64(batches*len(packets)); got != want {
		t.Errorf("counted %d packets of %d", got, want)
	}
	for _, rule := range counters.Rules {
		if budget := len(rule.Limits); budget == 0 && rule.Passed.Packets > 0 || budget > 0 && rule.Passed.Packets > rule.Limits[budget-1].Burst {
			t.Errorf("%s passed %d packets", rule.Name, rule.Passed.Packets)
		}
	}
	if rules["all"] == 0 || rules["weir:deny"] == 0 || rules["weir:unreadable"] == 0 {
		t.Errorf("the frames went only to %v", rules)
	}
}
