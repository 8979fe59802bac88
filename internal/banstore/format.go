package banstore

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"net/netip"
	"slices"
	"time"
)

// The file, with little-endian integers and CRC-32C checksums:
//
//	header   "weirbans", version u32, end u64, base u64, checksum u32
//	batch    checksum u32 of the rest, size u64 and count u64 of the records, records
//	record   flags u8, prefix length u8, address of 4 or 16 bytes, details if flagged
//	details  since and until (each seconds i64, nanoseconds u32), size u16, reason
//
// Bytes past end were never committed. So any fault before it is real damage,
// and is never taken for an interrupted write.
const (
	magic           = "weirbans"
	version         = 1
	headerSize      = 32
	batchHeaderSize = 20
	timeSize        = 12
	detailsSize     = 2*timeSize + 2
	smallestRecord  = 6
)

const (
	flagIPv6    = 1 << iota
	flagRemove  // lifts a ban
	flagDetails // without it a ban shares those of the batch's previous one
	knownFlags  = flagIPv6 | flagRemove | flagDetails
)

var (
	order      = binary.LittleEndian
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

func checksum(data []byte) uint32 { return crc32.Checksum(data, castagnoli) }

type header struct {
	end  int64 // of the committed batches
	base int64 // the end at the last compaction
}

func (h header) encode() []byte {
	data := order.AppendUint32([]byte(magic), version)
	data = order.AppendUint64(data, uint64(h.end))
	data = order.AppendUint64(data, uint64(h.base))
	return order.AppendUint32(data, checksum(data))
}

func wholeFile(batches []byte) []byte {
	end := int64(headerSize + len(batches))
	return append(header{end: end, base: end}.encode(), batches...)
}

// decodeHeader relies on every version keeping the magic, the version and the
// checksum where they are, which tells a newer file from a damaged one.
func decodeHeader(data []byte, fileSize int64) (header, error) {
	if len(data) < headerSize || !bytes.HasPrefix(data, []byte(magic)) || checksum(data[:28]) != order.Uint32(data[28:]) {
		return header{}, fmt.Errorf("%w in its header", ErrCorrupt)
	}
	if v := order.Uint32(data[8:]); v > version {
		return header{}, fmt.Errorf("%w (format %d; this one reads %d)", ErrNewer, v, version)
	}
	h := header{end: int64(order.Uint64(data[12:])), base: int64(order.Uint64(data[20:]))}
	if h.end < headerSize || h.end > fileSize {
		return header{}, fmt.Errorf("%w: it has %d of its %d bytes", ErrCorrupt, fileSize, h.end)
	}
	return h, nil
}

// batch builds the records of one change.
type batch struct {
	data     []byte
	records  uint64
	previous Ban
}

func newBatch() *batch { return &batch{data: make([]byte, batchHeaderSize)} }

func (b *batch) remove(prefix netip.Prefix) { b.record(flagRemove, prefix) }

func (b *batch) add(ban Ban) {
	if ban.Since.Equal(b.previous.Since) && ban.Until.Equal(b.previous.Until) && ban.Reason == b.previous.Reason {
		b.record(0, ban.Prefix)
		return
	}
	b.previous = ban
	b.record(flagDetails, ban.Prefix)
	for _, t := range [...]time.Time{ban.Since, ban.Until} {
		b.data = order.AppendUint32(order.AppendUint64(b.data, uint64(t.Unix())), uint32(t.Nanosecond()))
	}
	b.data = append(order.AppendUint16(b.data, uint16(len(ban.Reason))), ban.Reason...)
}

func (b *batch) record(flags byte, prefix netip.Prefix) {
	if prefix.Addr().Is6() {
		flags |= flagIPv6
	}
	b.data, _ = prefix.Masked().Addr().AppendBinary(append(b.data, flags, byte(prefix.Bits()))) // never fails
	b.records++
}

func (b *batch) seal() []byte {
	order.PutUint64(b.data[4:], uint64(len(b.data)-batchHeaderSize))
	order.PutUint64(b.data[12:], b.records)
	order.PutUint32(b.data, checksum(b.data[4:]))
	return b.data
}

// decode replays a whole file and returns the bans in force at now.
func decode(data []byte, now time.Time) ([]Ban, error) {
	h, err := decodeHeader(data, int64(len(data)))
	if err != nil {
		return nil, err
	}
	batches, count, err := split(data[:h.end])
	if err != nil {
		return nil, err
	}
	r := replay{now: now, bans: make([]Ban, 0, count), latest: make(map[key]int, count)}
	for i, records := range batches {
		if !r.apply(records) {
			return nil, fmt.Errorf("%w in batch %d", ErrCorrupt, i+1)
		}
	}
	return slices.DeleteFunc(r.bans, func(b Ban) bool { return !b.Prefix.IsValid() }), nil
}

// split checks each batch, and returns their records and how many there are.
func split(data []byte) (batches [][]byte, count uint64, err error) {
	for offset := headerSize; offset < len(data); {
		rest := data[offset:]
		if len(rest) < batchHeaderSize {
			return nil, 0, damagedAt(offset)
		}
		size, records := order.Uint64(rest[4:]), order.Uint64(rest[12:])
		if size > uint64(len(rest)-batchHeaderSize) || records > size/smallestRecord ||
			checksum(rest[4:batchHeaderSize+size]) != order.Uint32(rest) {
			return nil, 0, damagedAt(offset)
		}
		batches = append(batches, rest[batchHeaderSize:][:size])
		count += records
		offset += batchHeaderSize + int(size)
	}
	return batches, count, nil
}

func damagedAt(offset int) error { return fmt.Errorf("%w after byte %d", ErrCorrupt, offset) }

// key is a record's family, prefix length and address. Having no pointer, a
// million of them cost the garbage collector nothing.
type key [18]byte

type replay struct {
	now    time.Time
	bans   []Ban // zeroed where replaced or lifted
	latest map[key]int
}

func (r *replay) apply(records []byte) (ok bool) {
	var ban Ban
	for len(records) > 0 {
		flags, size := records[0], smallestRecord
		if flags&flagIPv6 != 0 {
			size = len(key{})
		}
		if flags&^knownFlags != 0 || len(records) < size {
			return false
		}
		k := key{flags & flagIPv6}
		copy(k[1:], records[1:size])
		addr, _ := netip.AddrFromSlice(records[2:size])
		ban.Prefix = netip.PrefixFrom(addr, int(records[1]))
		if !ban.Prefix.IsValid() || ban.Prefix != ban.Prefix.Masked() {
			return false
		}
		records = records[size:]
		if flags&flagDetails != 0 {
			if records, ok = decodeDetails(records, &ban); !ok {
				return false
			}
		}
		if i, known := r.latest[k]; known {
			r.bans[i] = Ban{}
		}
		if flags&flagRemove == 0 && (ban.Until.IsZero() || ban.Until.After(r.now)) {
			r.latest[k] = len(r.bans)
			r.bans = append(r.bans, ban)
		}
	}
	return true
}

func decodeDetails(data []byte, ban *Ban) (rest []byte, ok bool) {
	if len(data) < detailsSize {
		return nil, false
	}
	size, rest := int(order.Uint16(data[2*timeSize:])), data[detailsSize:]
	if size > len(rest) {
		return nil, false
	}
	ban.Since, ban.Until = decodeTime(data), decodeTime(data[timeSize:])
	if reason := rest[:size]; string(reason) != ban.Reason { // equal reasons share memory
		ban.Reason = string(reason)
	}
	return rest[size:], true
}

func decodeTime(data []byte) time.Time {
	return time.Unix(int64(order.Uint64(data)), int64(order.Uint32(data[8:]))).UTC()
}
