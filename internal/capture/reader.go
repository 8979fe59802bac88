package capture

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"
	"golang.org/x/sys/unix"
)

// Errors that end a file early. The packets before them were good.
var (
	ErrCutOff  = errors.New("the capture is cut off")
	ErrDamaged = errors.New("the capture is damaged")
)

var (
	gzipMagic   = []byte{0x1f, 0x8b}
	pcapngMagic = []byte{0x0a, 0x0d, 0x0d, 0x0a}
)

const readBuffer = 256 << 10

// Reader reads pcap or pcapng, gzipped or not.
type Reader struct {
	// Unsupported counts the packets skipped because weir cannot read their interface's link type.
	Unsupported uint64

	pcap     *pcapgo.Reader
	pcapng   *pcapgo.NgReader
	unzipped failsAgain
	read     uint64
	skipped  layers.LinkType
}

// NewReader reads the head of a capture.
func NewReader(source io.Reader) (_ *Reader, err error) {
	r := &Reader{}
	buffered := bufio.NewReaderSize(source, readBuffer)
	magic, err := buffered.Peek(len(pcapngMagic))
	if len(magic) == 0 && errors.Is(err, io.EOF) {
		return nil, errors.New("it is empty; give a pcap or pcapng capture")
	}
	if bytes.HasPrefix(magic, gzipMagic) {
		if r.unzipped.Reader, err = gzip.NewReader(buffered); err == nil {
			buffered = bufio.NewReaderSize(&r.unzipped, readBuffer)
			magic, err = buffered.Peek(len(pcapngMagic))
		}
	}
	if err == nil && bytes.Equal(magic, pcapngMagic) {
		r.pcapng, err = pcapgo.NewNgReader(buffered, pcapgo.NgReaderOptions{WantMixedLinkType: true, SkipUnknownVersion: true})
	} else if err == nil {
		r.pcap, err = pcapgo.NewReader(buffered)
	}
	switch {
	case errors.As(err, new(*fs.PathError)):
		return nil, err
	case errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
		return nil, errors.New("it ends before a capture's header would; give a whole pcap or pcapng file")
	case err != nil:
		return nil, fmt.Errorf("it is not pcap or pcapng, plain or gzipped (%w); editcap converts other formats", err)
	}
	return r, nil
}

// failsAgain repeats a reader's error, which bufio reports only once.
type failsAgain struct {
	io.Reader
	err error
}

func (r *failsAgain) Read(to []byte) (n int, err error) {
	if r.err == nil {
		n, r.err = r.Reader.Read(to)
	}
	return n, r.err
}

// Next reads one packet.
func (r *Reader) Next(packet *Packet) error {
	for {
		link, err := r.next(packet)
		if err != nil {
			// pcapgo takes a gzip stream that breaks off between two blocks for a whole one.
			if errors.Is(err, io.EOF) && r.unzipped.err != nil {
				err = r.unzipped.err
			}
			return r.explain(err)
		}
		r.read++
		if convert(link, packet) {
			return nil
		}
		r.Unsupported, r.skipped = r.Unsupported+1, link
		if r.pcap != nil {
			return r.explain(io.EOF)
		}
	}
}

func (r *Reader) next(packet *Packet) (link layers.LinkType, err error) {
	var info gopacket.CaptureInfo
	var data []byte
	outgoing := false
	if r.pcap != nil {
		link = r.pcap.LinkType()
		if data, info, err = r.pcap.ZeroCopyReadPacketData(); errors.Is(err, io.EOF) && info.CaptureLength > 0 {
			err = io.ErrUnexpectedEOF // between a packet's header and its data
		}
	} else {
		var options pcapgo.NgPacketOptions
		if data, info, options, err = r.pcapng.ZeroCopyReadPacketDataWithOptions(); err == nil {
			link, _ = info.AncillaryData[0].(layers.LinkType)
			outgoing = options.Flags != nil && options.Flags.Direction == pcapgo.NgEpbFlagDirectionOutbound
		}
	}
	length := max(info.Length, len(data))
	*packet = Packet{Time: info.Timestamp, Data: data, Length: length, Recorded: length, Outgoing: outgoing}
	return link, err
}

func (r *Reader) explain(err error) error {
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF):
		return fmt.Errorf("%w at packet %d", ErrCutOff, r.read+1)
	case !errors.Is(err, io.EOF):
		return fmt.Errorf("%w at packet %d (%w)", ErrDamaged, r.read+1, err)
	case r.read > 0 && r.read == r.Unsupported:
		return fmt.Errorf("weir cannot read link type %d; capture on an Ethernet or IP interface, or on \"any\"", uint16(r.skipped))
	default:
		return io.EOF
	}
}

// Numbers for raw IP that some systems write in place of LinkTypeRaw.
const (
	linkTypeRawBSD     = 12
	linkTypeRawOpenBSD = 14
)

// convert rewrites a packet in place as Ethernet or raw IP, and reports whether it knows how.
func convert(link layers.LinkType, packet *Packet) bool {
	const loopbackHeader = 4
	switch link {
	case layers.LinkTypeEthernet:
	case layers.LinkTypeRaw, layers.LinkTypeIPv4, layers.LinkTypeIPv6, linkTypeRawBSD, linkTypeRawOpenBSD:
		packet.RawIP = true
	case layers.LinkTypeNull, layers.LinkTypeLoop:
		packet.RawIP = true
		packet.skip(loopbackHeader)
	case layers.LinkTypeLinuxSLL:
		uncook(packet, cookedLayout{size: 16, direction: 1, address: 6, protocol: 14})
	case layers.LinkTypeLinuxSLL2:
		uncook(packet, cookedLayout{size: 20, direction: 10, address: 12, protocol: 0})
	default:
		return false
	}
	return true
}

func (p *Packet) skip(n int) {
	p.Data, p.Length = p.Data[min(n, len(p.Data)):], max(0, p.Length-n)
}

// cookedLayout gives the offsets in the header that Linux puts on a capture of several interfaces.
type cookedLayout struct{ size, direction, address, protocol int }

func uncook(packet *Packet, layout cookedLayout) {
	if len(packet.Data) < layout.size {
		packet.Data = nil
		return
	}
	var ethernet [ethernetHeader]byte
	copy(ethernet[6:12], packet.Data[layout.address:])
	copy(ethernet[12:], packet.Data[layout.protocol:])
	packet.Outgoing = packet.Data[layout.direction] == unix.PACKET_OUTGOING
	packet.skip(layout.size - ethernetHeader)
	copy(packet.Data, ethernet[:])
}
