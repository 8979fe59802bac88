package banstore

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// slack keeps a small journal from being compacted at every change.
const slack = 64 << 10

func readJournal(path string) ([]Ban, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	bans, err := decode(data, time.Now())
	return bans, advise(path, err)
}

func advise(path string, err error) error {
	switch {
	case errors.Is(err, ErrCorrupt):
		return fmt.Errorf("%s: %w; restore it from a backup, or move it aside to start with no saved bans", path, err)
	case errors.Is(err, ErrNewer):
		return fmt.Errorf("%s: %w; upgrade weir", path, err)
	}
	return err
}

// appendJournal writes a batch past the committed end, and commits it by moving
// that end in the header. It reads only the header, so its cost is constant,
// apart from a compaction each time that the file has doubled.
func appendJournal(path string, b *batch) error {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if errors.Is(err, os.ErrNotExist) {
		return replaceJournal(path, b)
	} else if err != nil {
		return err
	}
	defer file.Close()
	before, err := readHeader(file)
	if err != nil {
		return advise(path, err)
	}

	data := b.seal()
	after := header{end: before.end + int64(len(data)), base: before.base}
	// The base moves now, so that a compaction that fails is not tried every time.
	due := after.end > 2*after.base+slack
	if due {
		after.base = after.end
	}
	if err := file.Truncate(before.end); err != nil { // what a killed writer left
		return err
	}
	if err := writeDurably(file, data, before.end); err != nil {
		return errors.Join(err, file.Truncate(before.end))
	}
	if err := writeDurably(file, after.encode(), 0); err != nil {
		return errors.Join(err, writeDurably(file, before.encode(), 0))
	}
	if due {
		_ = compact(path) // the batch is safe, and Load reports any damage
	}
	return nil
}

func readHeader(file *os.File) (header, error) {
	info, err := file.Stat()
	if err != nil {
		return header{}, err
	}
	data := make([]byte, headerSize)
	n, err := file.ReadAt(data, 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return header{}, err
	}
	return decodeHeader(data[:n], info.Size())
}

func writeDurably(file *os.File, data []byte, offset int64) error {
	if _, err := file.WriteAt(data, offset); err != nil {
		return err
	}
	return file.Sync()
}

func compact(path string) error {
	bans, err := readJournal(path)
	if err != nil {
		return err
	}
	b := newBatch()
	for _, ban := range bans {
		b.add(ban)
	}
	return replaceJournal(path, b)
}

// replaceJournal makes b the whole journal, by a rename.
func replaceJournal(path string, b *batch) error {
	file, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return err
	}
	err = errors.Join(writeDurably(file, wholeFile(b.seal()), 0), file.Close())
	if err == nil {
		err = os.Rename(file.Name(), path)
	}
	if err != nil {
		return errors.Join(err, os.Remove(file.Name()))
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
