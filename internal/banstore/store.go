// Package banstore keeps an operator's bans on disk, in a journal that takes
// each change whole or not at all.
package banstore

import (
	"errors"
	"fmt"
	"hash/fnv"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// MaxReason is the longest reason, in bytes.
const MaxReason = 255

// Ban is one banned prefix.
type Ban struct {
	Prefix netip.Prefix
	Since  time.Time
	Until  time.Time // zero: permanent
	Reason string
}

// Why a store cannot be read. Neither changes the file.
var (
	ErrCorrupt = errors.New("the ban file is damaged")
	ErrNewer   = errors.New("the ban file was written by a newer weir")
)

// Store is the bans in a state directory, which the first change creates.
// Any number of processes may use one at once. With no Dir it keeps nothing.
type Store struct{ Dir string }

// DefaultDir is the state directory: /var/lib/weir in the network namespace of
// process 1, and none elsewhere, so that a test never leaks into the host.
func DefaultDir() string {
	// Each namespace has its own files under net. Unlike ns/net, they can be
	// compared without the right to trace process 1, which a service may lack.
	host, _ := os.Stat("/proc/1/net/dev")
	if own, _ := os.Stat("/proc/thread-self/net/dev"); os.SameFile(host, own) {
		return "/var/lib/weir"
	}
	return ""
}

func (s Store) path() string { return filepath.Join(s.Dir, "bans") }

// Version returns a number that changes with the file, whoever writes it. It is 0 if there is none.
func (s Store) Version() uint64 {
	var stat unix.Stat_t
	if s.Dir == "" || unix.Stat(s.path(), &stat) != nil {
		return 0
	}
	hash := fnv.New64a()
	fmt.Fprint(hash, stat.Dev, stat.Ino, stat.Size, stat.Ctim)
	return hash.Sum64()
}

// Add records bans. Each replaces any earlier ban of the same prefix.
func (s Store) Add(bans []Ban) error {
	b := newBatch()
	for _, ban := range bans {
		if !ban.Prefix.IsValid() {
			return errInvalidPrefix
		}
		if len(ban.Reason) > MaxReason {
			return fmt.Errorf("the reason for banning %s has %d bytes; shorten it to %d", ban.Prefix, len(ban.Reason), MaxReason)
		}
		b.add(ban)
	}
	return s.commit(b)
}

// Remove lifts the bans of exactly these prefixes, where there are any.
func (s Store) Remove(prefixes []netip.Prefix) error {
	b := newBatch()
	for _, prefix := range prefixes {
		if !prefix.IsValid() {
			return errInvalidPrefix
		}
		b.remove(prefix)
	}
	return s.commit(b)
}

var errInvalidPrefix = errors.New("a ban needs a valid prefix")

// Load returns the bans that have not expired, in the order of their making.
func (s Store) Load() ([]Ban, error) {
	if s.Dir == "" {
		return nil, nil
	}
	// A file restored from a backup has no lock beside it, and so no writer.
	if lock, err := s.lock(os.O_RDONLY, unix.LOCK_SH); err == nil {
		defer lock.Close()
	} else if !errors.Is(err, os.ErrNotExist) {
		return nil, fmt.Errorf("read bans: %w", err)
	}
	bans, err := readJournal(s.path())
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, fmt.Errorf("read bans: %w", err)
	}
	return bans, nil
}

func (s Store) commit(b *batch) error {
	if s.Dir == "" || b.records == 0 {
		return nil
	}
	if err := s.appendLocked(b); err != nil {
		return fmt.Errorf("save bans: %w", err)
	}
	return nil
}

func (s Store) appendLocked(b *batch) error {
	if err := os.MkdirAll(s.Dir, 0o700); err != nil {
		return err
	}
	lock, err := s.lock(os.O_RDWR|os.O_CREATE, unix.LOCK_EX)
	if err != nil {
		return err
	}
	defer lock.Close()
	return appendJournal(s.path(), b)
}

// lock uses a file of its own, because compaction replaces the journal.
func (s Store) lock(flags, how int) (*os.File, error) {
	file, err := os.OpenFile(s.path()+".lock", flags|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(file.Fd()), how); err != nil {
		return nil, errors.Join(fmt.Errorf("lock %s: %w", file.Name(), err), file.Close())
	}
	return file, nil
}
