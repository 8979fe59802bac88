package testbed

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// Sink is a UDP socket that counts what reaches it, past XDP, tc and netfilter, by class of sender.
// A socket filter counts each datagram and discards it, so no queue can overflow.
type Sink struct {
	conn   *net.UDPConn
	counts *ebpf.Map
}

// classKey is a key of the trie of classes. IPv4 addresses are in their IPv6-mapped form.
type classKey struct {
	Bits uint32
	Addr [16]byte
}

func keyOf(class netip.Prefix) classKey {
	return classKey{Bits: uint32(class.Bits() + 128 - class.Addr().BitLen()), Addr: class.Addr().As16()}
}

// Others is the class of the senders that are in no other class of a sink.
var Others = netip.MustParsePrefix("::/0")

// NewSink listens on a UDP port in both families. A packet counts toward the longest of the
// classes that holds its source, or else toward [Others].
func (n *Namespace) NewSink(port uint16, classes ...netip.Prefix) (*Sink, error) {
	s := &Sink{}
	if err := s.open(n, port, append([]netip.Prefix{Others}, classes...)); err != nil {
		s.Close()
		return nil, fmt.Errorf("open a sink on port %d: %w", port, err)
	}
	return s, nil
}

func (s *Sink) open(n *Namespace, port uint16, classes []netip.Prefix) (err error) {
	s.counts, err = ebpf.NewMap(&ebpf.MapSpec{
		Name: "testbed_sink", Type: ebpf.LPMTrie, Flags: unix.BPF_F_NO_PREALLOC,
		KeySize: uint32(binary.Size(classKey{})), ValueSize: 8, MaxEntries: uint32(len(classes)),
	})
	if err != nil {
		return err
	}
	for _, class := range classes {
		if err := s.counts.Put(keyOf(class), uint64(0)); err != nil {
			return err
		}
	}
	filter, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Name: "testbed_sink", Type: ebpf.SocketFilter, License: "MIT", Instructions: countBySource(s.counts),
	})
	if err != nil {
		return err
	}
	defer filter.Close()
	return n.Do(func() error {
		if s.conn, err = net.ListenUDP("udp", &net.UDPAddr{Port: int(port)}); err != nil {
			return err
		}
		return link.AttachSocketFilter(s.conn, filter)
	})
}

// countBySource builds a classKey on the stack, adds one to its entry and discards the packet.
func countBySource(counts *ebpf.Map) asm.Instructions {
	const (
		key, addr       = -20, -16 // on the stack
		skbProtocol     = 16       // in struct __sk_buff
		fromNetworkHead = 1        // BPF_HDR_START_NET
	)
	ipv6 := binary.NativeEndian.Uint16([]byte{0x86, 0xdd})
	return asm.Instructions{
		asm.StoreImm(asm.RFP, key, 128, asm.Word),
		asm.StoreImm(asm.RFP, addr, 0, asm.Word),
		asm.StoreImm(asm.RFP, addr+4, 0, asm.Word),
		asm.StoreImm(asm.RFP, addr+8, 0, asm.Half),
		asm.StoreImm(asm.RFP, addr+10, 0xffff, asm.Half),
		asm.Mov.Imm(asm.R2, 8), // where the source is in the header
		asm.Mov.Reg(asm.R3, asm.RFP),
		asm.Add.Imm(asm.R3, addr),
		asm.Mov.Imm(asm.R4, 16), // and its length
		asm.LoadMem(asm.R0, asm.R1, skbProtocol, asm.Word),
		asm.JEq.Imm(asm.R0, int32(ipv6), "load"),
		asm.Mov.Imm(asm.R2, 12),
		asm.Add.Imm(asm.R3, 12),
		asm.Mov.Imm(asm.R4, 4),
		asm.Mov.Imm(asm.R5, fromNetworkHead).WithSymbol("load"),
		asm.FnSkbLoadBytesRelative.Call(),
		asm.LoadMapPtr(asm.R1, counts.FD()),
		asm.Mov.Reg(asm.R2, asm.RFP),
		asm.Add.Imm(asm.R2, key),
		asm.FnMapLookupElem.Call(),
		asm.JEq.Imm(asm.R0, 0, "discard"),
		asm.Mov.Imm(asm.R1, 1),
		asm.StoreXAdd(asm.R0, asm.R1, asm.DWord),
		asm.Mov.Imm(asm.R0, 0).WithSymbol("discard"),
		asm.Return(),
	}
}

// Counts returns the packets received so far from each class, [Others] included.
func (s *Sink) Counts() (map[netip.Prefix]uint64, error) {
	var key classKey
	var count uint64
	counts := map[netip.Prefix]uint64{}
	entries := s.counts.Iterate()
	for entries.Next(&key, &count) {
		addr := netip.AddrFrom16(key.Addr).Unmap()
		counts[netip.PrefixFrom(addr, int(key.Bits)-128+addr.BitLen())] = count
	}
	return counts, entries.Err()
}

// Close closes the socket.
func (s *Sink) Close() {
	if s.conn != nil {
		_ = s.conn.Close() // nothing is buffered
	}
	_ = s.counts.Close()
}

// Only is the class that holds one address.
func Only(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }
