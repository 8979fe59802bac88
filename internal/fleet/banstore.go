package fleet

import (
	"crypto/rand"
	_ "embed"
	"encoding/json"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weir-xdp/weir/pkg/loader"
)

//go:embed bans.lua
var bansScript string

// reasonMark starts the reason of a fleet's ban in a host's kernel, and tells it from an operator's.
const reasonMark = "[fleet]"

// MaxReason is the longest reason of a fleet's ban, in bytes.
const MaxReason = loader.MaxBanReason - len(reasonMark+" ")

// Owns reports whether a ban with this reason came from a fleet.
func Owns(reason string) bool {
	return reason == reasonMark || strings.HasPrefix(reason, reasonMark+" ")
}

// sharedBan is a ban as the store has it. Only lengths of time cross the network, so the hosts' wall
// clocks do not matter.
type sharedBan struct {
	Reason *string   `json:"reason"` // nil if there is no ban
	end    time.Time // on the monotonic clock; zero if permanent
}

type banChange struct {
	prefix netip.Prefix
	sharedBan
}

func (b sharedBan) inForce(now time.Time) bool {
	return b.Reason != nil && (b.end.IsZero() || b.end.After(now))
}

func (b sharedBan) marked() string { return strings.TrimSuffix(reasonMark+" "+*b.Reason, " ") }

// banStore is the bans of one fleet.
type banStore struct {
	store conn
	stem  []byte
}

// position is a place in the store's log of changes.
type position struct {
	epoch  string
	number uint64
}

type banReply struct {
	head    position
	bad     int
	result  string
	changes []banChange
}

func (s banStore) call(operation string, arguments ...string) (r banReply, err error) {
	args := [][]byte{s.stem, []byte(rand.Text()), []byte(operation)}
	for _, argument := range arguments {
		args = append(args, []byte(argument))
	}
	reply, err := s.store.eval(bansScript, args...)
	if err != nil {
		return r, err
	}
	if len(reply) < 4 || (len(reply)-4)%3 != 0 {
		return r, errNonsense
	}
	bad, _ := strconv.ParseUint(string(reply[2]), 10, 16)
	r = banReply{head: position{epoch: string(reply[0])}, bad: int(bad), result: string(reply[3])}
	if r.head.number, err = strconv.ParseUint(string(reply[1]), 10, 64); err != nil {
		return r, errNonsense
	}
	for entry := range slices.Chunk(reply[4:], 3) {
		if change, ok := decodeBan(string(entry[0]), string(entry[1]), entry[2], time.Now()); ok {
			r.changes = append(r.changes, change)
		} else {
			r.bad++
		}
	}
	return r, nil
}

func decodeBan(name, pttl string, value []byte, now time.Time) (change banChange, ok bool) {
	const permanent, absent = -1, -2
	prefix, err := netip.ParsePrefix(name)
	if err != nil || prefix.Masked().String() != name || prefix.Addr().Is4In6() {
		return change, false
	}
	left, err := strconv.ParseInt(pttl, 10, 64)
	if change.prefix = prefix; err != nil || left <= absent {
		return change, left == absent
	}
	if left != permanent {
		change.end = now.Add(time.Duration(min(left, math.MaxInt64/2/int64(time.Millisecond))) * time.Millisecond)
	}
	err = json.Unmarshal(value, &change.sharedBan)
	return change, err == nil && change.Reason != nil && len(*change.Reason) <= MaxReason
}

// write makes the changes by "ban", "restore" or "unban", and returns which of them changed anything.
// Each batch is atomic.
func (s banStore) write(operation string, changes []banChange) (changed []bool, err error) {
	const batchSize = 1000
	for batch := range slices.Chunk(changes, batchSize) {
		var arguments []string
		for _, change := range batch {
			var left int64
			if !change.end.IsZero() {
				left = max(1, time.Until(change.end).Milliseconds())
			}
			value, err := json.Marshal(change.sharedBan)
			if err != nil {
				return changed, err
			}
			arguments = append(arguments, change.prefix.Masked().String(), strconv.FormatInt(left, 10), string(value))
		}
		reply, err := s.call(operation, arguments...)
		if err != nil {
			return changed, err
		}
		if len(reply.result) != len(batch) {
			return changed, errNonsense
		}
		for _, digit := range []byte(reply.result) {
			changed = append(changed, digit == '1')
		}
	}
	return changed, nil
}
