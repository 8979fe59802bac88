package fleet

import (
	"errors"
	"net/netip"
	"strconv"
	"time"

	"github.com/weir-xdp/weir/pkg/loader"
)

// follower keeps a copy of the fleet's bans.
type follower struct {
	banStore

	connection func() uint64 // numbers the present connection
	readOver   uint64        // the one over which all bans were last read

	bans    map[netip.Prefix]sharedBan // nil until the first whole reading
	changed map[netip.Prefix]bool      // since the kernel was last brought into line
	at      position
	bad     int
}

// catchUp reads the changes since the last call. It reads every ban if the log no longer reaches
// back that far, and on a new connection, behind which the store may have another history.
func (f *follower) catchUp() error {
	for {
		reply, err := f.call("follow", f.at.epoch, strconv.FormatUint(f.at.number, 10))
		if err != nil {
			return err
		}
		f.bad += reply.bad
		reached, err := strconv.ParseUint(reply.result, 10, 64)
		if connection := f.connection(); err != nil || connection != f.readOver {
			if err = f.readAll(reply.head); err == nil {
				f.readOver = connection
			}
			return err
		}
		for _, change := range reply.changes {
			f.changed[change.prefix] = true
			record(f.bans, change)
		}
		more := reached > f.at.number && reached < reply.head.number && len(f.changed) < loader.MaxBans
		if f.at.number = reached; !more {
			return nil
		}
	}
}

func record(bans map[netip.Prefix]sharedBan, change banChange) {
	if change.Reason == nil {
		delete(bans, change.prefix)
	} else if _, known := bans[change.prefix]; known || len(bans) < loader.MaxBans {
		bans[change.prefix] = change.sharedBan
	}
}

// readAll replaces the copy. If the store has lost its data, it first gets back the bans that this
// host knows, apart from those that have been lifted since.
func (f *follower) readAll(head position) error {
	if head.epoch != f.at.epoch || head.number < f.at.number {
		var known []banChange
		for prefix, ban := range f.bans {
			if ban.inForce(time.Now()) {
				known = append(known, banChange{prefix, ban})
			}
		}
		if _, err := f.write("restore", known); err != nil {
			return err
		}
	}

	bans := map[netip.Prefix]sharedBan{}
	for cursor, first := "0", true; first || cursor != "0"; first = false {
		reply, err := f.call("list", cursor)
		if err != nil {
			return err
		}
		if reply.head.epoch != head.epoch {
			return errors.New("the store was emptied while its bans were being read")
		}
		f.bad, cursor = f.bad+reply.bad, reply.result
		for _, change := range reply.changes {
			record(bans, change)
		}
	}
	for _, version := range []map[netip.Prefix]sharedBan{f.bans, bans} {
		for prefix := range version {
			f.changed[prefix] = true
		}
	}
	f.bans, f.at = bans, head
	return nil
}
