package loader

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"net/netip"
	"slices"
	"time"

	"github.com/cilium/ebpf"

	"github.com/weir-xdp/weir/internal/xdp"
)

// Limits on an operator's bans.
const (
	MaxBans      = 1 << 20
	MaxBanReason = len(xdp.WeirBanReason{}.Text) // bytes
)

// Past this many bans at once, or held, a pass over the whole map is cheaper or too dear.
const fewBans = 1024

// ErrTooManyBans means that the bans would not fit, and none of them was added.
var ErrTooManyBans = fmt.Errorf("weir holds at most %d bans; put long-lived ones in a deny file", MaxBans)

// Ban drops every packet from a prefix, apart from the host essentials and allowed addresses.
type Ban struct {
	Prefix netip.Prefix `json:"prefix"`
	Since  time.Time    `json:"since"`
	Until  time.Time    `json:"until,omitzero"` // zero for a permanent ban
	Reason string       `json:"reason,omitempty"`
	// Rule is set on an automatic ban, which drops only what that rule matches.
	Rule string `json:"rule,omitempty"`
}

// Ban adds bans to the running limiter. One for a prefix that is already banned replaces it.
func (e *Editor) Ban(bans ...Ban) error {
	running, err := e.Running()
	if err != nil {
		return err
	}
	return addBans(running.maps, running.now(), bans)
}

// Unban lifts the bans of exactly these prefixes, and every automatic ban that overlaps one. It
// returns, for each prefix, whether it lifted anything.
func (e *Editor) Unban(prefixes ...netip.Prefix) (lifted []bool, err error) {
	running, err := e.Running()
	if err != nil {
		return nil, err
	}
	return running.unban(prefixes)
}

// MarkBans sets [Limiter.BanMark].
func (e *Editor) MarkBans(mark uint64) error {
	running, err := e.Running()
	if err != nil {
		return err
	}
	return running.maps.withControl(func(control *xdp.WeirControl) error {
		control.BanMark = mark
		return nil
	})
}

func keyOfBan(prefix netip.Prefix) xdp.WeirBanKey {
	address, _ := xdp.AddressOf(prefix.Masked().Addr())
	key := xdp.WeirBanKey{Address: address, Length: uint32(prefix.Bits())}
	if prefix.Addr().Is6() {
		key.Family = uint32(xdp.WeirFamilyFAMILY_IPV6)
	}
	return key
}

func addBans(maps mapSet, now instant, bans []Ban) error {
	keys, values := make([]xdp.WeirBanKey, 0, len(bans)), make([]xdp.WeirBan, 0, len(bans))
	reasonIDs := map[string]uint64{"": 0}
	for _, ban := range bans {
		if !ban.Prefix.IsValid() || len(ban.Reason) > MaxBanReason {
			return fmt.Errorf("a ban needs a prefix, and a reason of at most %d bytes", MaxBanReason)
		}
		value := xdp.WeirBan{Until: math.MaxUint64, SinceUnixNano: cmp.Or(ban.Since, now.wall).UnixNano()}
		if !ban.Until.IsZero() {
			left := ban.Until.Sub(now.wall)
			if left <= 0 {
				continue
			}
			value.UntilUnixNano = ban.Until.UnixNano()
			value.Until = xdp.Word(now.kernel + min(left, xdp.Duration(math.MaxUint64)-now.kernel))
		}
		id, known := reasonIDs[ban.Reason]
		if !known {
			sum := sha256.Sum256([]byte(ban.Reason))
			id = binary.LittleEndian.Uint64(sum[:])
			reasonIDs[ban.Reason] = id
		}
		value.Reason = id
		keys, values = append(keys, keyOfBan(ban.Prefix)), append(values, value)
	}
	if len(keys) == 0 {
		return nil
	}
	return withBanTable(maps, now, func(table *banTable) error { return table.add(keys, values, reasonIDs) })
}

// banTable is the hash map of bans with what the data path consults first: their count, their prefix
// lengths and a filter. Those three may claim too much and never too little, so each is raised before
// a ban is added and lowered after one has gone.
type banTable struct {
	maps    mapSet
	now     instant
	control *xdp.WeirControl
	filter  []uint64
}

func withBanTable(maps mapSet, now instant, use func(*banTable) error) error {
	return maps.withControl(func(control *xdp.WeirControl) error {
		return withArray(maps[xdp.WeirMapBanFilter], func(filter []uint64) error {
			defer func() { control.BanRevision++ }()
			return use(&banTable{maps, now, control, filter})
		})
	})
}

func (t *banTable) add(keys []xdp.WeirBanKey, values []xdp.WeirBan, reasonIDs map[string]uint64) error {
	bans, held := t.maps[xdp.WeirMapBans], int(t.control.Bans)
	// Expired bans are swept each time the count doubles, which keeps the cost of one ban constant.
	if held+len(keys) > MaxBans || held >= fewBans && bits.Len(uint(held+len(keys))) > bits.Len(uint(held)) {
		if err := t.sweep(); err != nil {
			return err
		}
		held = int(t.control.Bans)
	}
	added := len(keys)
	if added <= fewBans || held+added > MaxBans {
		absent := map[xdp.WeirBanKey]bool{}
		for i := 0; i < len(keys) && held+len(absent) <= MaxBans; i++ {
			if held == 0 || bans.Lookup(&keys[i], new(xdp.WeirBan)) != nil {
				absent[keys[i]] = true
			}
		}
		if added = len(absent); held+added > MaxBans {
			return ErrTooManyBans
		}
	}
	if err := t.addReasons(reasonIDs); err != nil {
		return err
	}

	for i := range keys {
		markBan(t.filter, t.control, &keys[i])
	}
	t.control.Bans = uint32(held + added)
	if _, err := bans.BatchUpdate(keys, values, nil); err != nil {
		return fmt.Errorf("add bans: %w", err)
	}
	if len(keys) > fewBans {
		return t.sweep() // for an exact count
	}
	return nil
}

func (t *banTable) addReasons(reasonIDs map[string]uint64) error {
	for text, id := range reasonIDs {
		if text == "" {
			continue
		}
		reason := xdp.WeirBanReason{Length: uint8(len(text))}
		copy(reason.Text[:], text)
		if err := t.maps[xdp.WeirMapBanReasons].Put(&id, &reason); err != nil {
			return errors.Join(fmt.Errorf("store a ban's reason: %w; use fewer different reasons", err), t.sweep())
		}
	}
	return nil
}

// markBan sets the bits that bans.h tests for an address of the ban, and lists its length.
func markBan(filter []uint64, control *xdp.WeirControl, key *xdp.WeirBanKey) {
	const filterBits = uint32(xdp.WeirConstantsBAN_FILTER_BITS)
	bytes := key.Address.Bytes()
	top, covered, multiplier := binary.BigEndian.Uint32(bytes[:]), filterBits, uint32(1)
	if key.Family != uint32(xdp.WeirFamilyFAMILY_IPV4) {
		covered, multiplier = 32, uint32(xdp.WeirConstantsBAN_FILTER_MULTIPLIER)
	}
	if free := covered - min(covered, key.Length); free >= filterBits {
		for i := range filter {
			filter[i] = math.MaxUint64
		}
	} else {
		for i := range uint32(1) << free {
			bit := (top + i<<(32-covered)) * multiplier >> (32 - filterBits)
			filter[bit/64] |= 1 << (bit % 64)
		}
	}

	lengths, count := &control.BanLength[key.Family], &control.BanLengthCount[key.Family]
	if listed := uint8(key.Length + 1); !slices.Contains(lengths[:*count], listed) {
		hole := slices.Index(lengths[:], 0)
		lengths[hole] = listed
		*count = max(*count, uint32(hole)+1)
	}
}

// sweep removes expired bans and unused reasons, and makes the count, lengths and filter exact.
func (t *banTable) sweep() error {
	var exact xdp.WeirControl
	var expired []xdp.WeirBanKey
	filter, reasons := make([]uint64, len(t.filter)), map[uint64]bool{}
	err := eachEntry(t.maps[xdp.WeirMapBans], func(keys []xdp.WeirBanKey, bans []xdp.WeirBan) error {
		for i := range keys {
			if bans[i].Until <= xdp.Word(t.now.kernel) {
				expired = append(expired, keys[i])
				continue
			}
			exact.Bans++
			reasons[bans[i].Reason] = true
			markBan(filter, &exact, &keys[i])
		}
		return nil
	})
	if err == nil && len(expired) > 0 {
		_, err = t.maps[xdp.WeirMapBans].BatchDelete(expired, nil)
	}
	if err != nil {
		return fmt.Errorf("sweep expired bans: %w", err)
	}

	copy(t.filter, filter)
	t.control.Bans = exact.Bans
	for family := range t.control.BanLength {
		for i, length := range t.control.BanLength[family] {
			if !slices.Contains(exact.BanLength[family][:], length) {
				t.control.BanLength[family][i] = 0
			}
		}
	}
	return eachEntry(t.maps[xdp.WeirMapBanReasons], func(ids []uint64, _ []xdp.WeirBanReason) (err error) {
		if unused := slices.DeleteFunc(ids, func(id uint64) bool { return reasons[id] }); len(unused) > 0 {
			_, err = t.maps[xdp.WeirMapBanReasons].BatchDelete(unused, nil)
		}
		return err
	})
}

func (l *Limiter) unban(prefixes []netip.Prefix) ([]bool, error) {
	lifted, now := make([]bool, len(prefixes)), l.now()
	err := withBanTable(l.maps, now, func(table *banTable) error {
		for i, prefix := range prefixes {
			var ban xdp.WeirBan
			key := keyOfBan(prefix)
			if err := l.maps[xdp.WeirMapBans].LookupAndDelete(&key, &ban); errors.Is(err, ebpf.ErrKeyNotExist) {
				continue
			} else if err != nil {
				return fmt.Errorf("unban %s: %w", prefix, err)
			}
			table.control.Bans--
			lifted[i] = ban.Until > xdp.Word(now.kernel)
		}
		if len(prefixes) > fewBans {
			return table.sweep()
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return lifted, l.pardon(prefixes, lifted)
}
