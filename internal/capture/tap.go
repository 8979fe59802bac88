package capture

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	tapBytes     = 128 // of each packet, from its network header
	blockSize    = 256 << 10
	blocks       = 128
	blockTimeout = 20 * time.Millisecond // the kernel hands over a block that is not full after this
	// headroom is where an Ethernet header is written in front of a packet.
	headroom = ethernetHeader
)

// tap is a packet socket on some interfaces. It sees what they send, and what XDP lets in.
type tap struct {
	socket int
	ring   []byte
	block  int // the one being read, or the next to be filled
	left   int // packets in it
	offset int // of the next one in the ring
	held   bool
}

func openTap(indexes []int) (_ *tap, err error) {
	// With no protocol, nothing arrives before the filter is in place.
	socket, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if errors.Is(err, os.ErrPermission) {
		return nil, errors.New("watching live traffic needs root; run this with sudo, or give a capture file")
	} else if err != nil {
		return nil, fmt.Errorf("open a packet socket: %w", err)
	}
	t := &tap{socket: socket}
	filter := filterFor(indexes)
	const frameSize = 2048
	err = cmp.Or(
		unix.SetsockoptSockFprog(socket, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}),
		unix.SetsockoptInt(socket, unix.SOL_PACKET, unix.PACKET_VERSION, unix.TPACKET_V3),
		unix.SetsockoptInt(socket, unix.SOL_PACKET, unix.PACKET_RESERVE, headroom),
		unix.SetsockoptTpacketReq3(socket, unix.SOL_PACKET, unix.PACKET_RX_RING, &unix.TpacketReq3{
			Block_size: blockSize, Block_nr: blocks, Frame_size: frameSize, Frame_nr: blockSize / frameSize * blocks,
			Retire_blk_tov: uint32(blockTimeout.Milliseconds()),
		}),
	)
	if err == nil {
		t.ring, err = unix.Mmap(socket, 0, blockSize*blocks, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err == nil {
		everything := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
		err = unix.Bind(socket, &unix.SockaddrLinklayer{Protocol: everything})
	}
	if err != nil {
		t.close()
		return nil, fmt.Errorf("set up a packet socket: %w", err)
	}
	return t, nil
}

// filterFor keeps the start of each packet on the given interfaces.
func filterFor(indexes []int) []unix.SockFilter {
	const interfaceIndex = 0xfffff000 + 8 // SKF_AD_OFF + SKF_AD_IFINDEX
	filter := []unix.SockFilter{{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: interfaceIndex}}
	for _, index := range indexes {
		filter = append(filter,
			unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: uint32(index), Jf: 1},
			unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: tapBytes})
	}
	return append(filter, unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K})
}

func (t *tap) blockHeader() *unix.TpacketHdrV1 {
	return (*unix.TpacketHdrV1)(unsafe.Pointer(&t.ring[t.block*blockSize+int(unsafe.Offsetof(unix.TpacketBlockDesc{}.Hdr))]))
}

// ready reports whether a packet is waiting.
func (t *tap) ready() bool {
	for t.left == 0 {
		if t.held {
			atomic.StoreUint32(&t.blockHeader().Block_status, unix.TP_STATUS_KERNEL)
			t.block, t.held = (t.block+1)%blocks, false
		}
		header := t.blockHeader()
		if atomic.LoadUint32(&header.Block_status)&unix.TP_STATUS_USER == 0 {
			return false
		}
		t.held, t.left, t.offset = true, int(header.Num_pkts), t.block*blockSize+int(header.Offset_to_first_pkt)
	}
	return true
}

// take returns the packet that ready found.
func (t *tap) take(packet *Packet) {
	const addressAt = (unix.SizeofTpacket3Hdr + unix.TPACKET_ALIGNMENT - 1) &^ (unix.TPACKET_ALIGNMENT - 1)
	entry := t.ring[t.offset:]
	header := (*unix.Tpacket3Hdr)(unsafe.Pointer(&entry[0]))
	from := (*unix.RawSockaddrLinklayer)(unsafe.Pointer(&entry[addressAt]))
	data := entry[int(header.Net)-headroom : int(header.Net)+int(header.Snaplen)]
	clear(data[:6])
	copy(data[6:12], from.Addr[:])
	binary.NativeEndian.PutUint16(data[12:], from.Protocol)
	length := int(header.Len) + headroom
	*packet = Packet{
		Time: time.Unix(int64(header.Sec), int64(header.Nsec)), Data: data, Length: length, Recorded: length,
		Outgoing: from.Pkttype == unix.PACKET_OUTGOING,
	}
	t.left, t.offset = t.left-1, t.offset+int(header.Next_offset)
}

// wait returns when a packet may be waiting, or after a short time.
func (t *tap) wait() {
	_, _ = unix.Poll([]unix.PollFd{{Fd: int32(t.socket), Events: unix.POLLIN}}, int(blockTimeout.Milliseconds())) // the caller looks again
}

// lost returns how many packets found the ring full since the last call.
func (t *tap) lost() (uint64, error) {
	counts, err := unix.GetsockoptTpacketStatsV3(t.socket, unix.SOL_PACKET, unix.PACKET_STATISTICS)
	if err != nil {
		return 0, fmt.Errorf("count the packets missed: %w", err)
	}
	return uint64(counts.Drops), nil
}

func (t *tap) close() {
	if t.ring != nil {
		_ = unix.Munmap(t.ring)
	}
	_ = unix.Close(t.socket)
}
