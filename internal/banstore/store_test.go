package banstore

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
)

func load(tb testing.TB, s Store) []Ban {
	tb.Helper()
	bans, err := s.Load()
	kerneltest.Must(tb, err)
	return bans
}

func contents(tb testing.TB, s Store) []byte {
	tb.Helper()
	data, err := os.ReadFile(s.path())
	kerneltest.Must(tb, err)
	return data
}

// numbered returns n permanent bans of consecutive addresses.
func numbered(first, n int) []Ban {
	bans := make([]Ban, n)
	for i := range bans {
		a := first + i
		bans[i].Prefix = netip.PrefixFrom(netip.AddrFrom4([4]byte{byte(a >> 24), byte(a >> 16), byte(a >> 8), byte(a)}), 32)
	}
	return bans
}

func TestStoreAgreesWithAPlainList(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	s, now := Store{filepath.Join(t.TempDir(), "state")}, time.Now().UTC().Round(0)
	untils := []time.Time{{}, now.Add(-time.Second), now.Add(time.Hour), now.AddDate(290, 0, 0)}
	reasons := []string{"", "scan\n\x00é", strings.Repeat("x", MaxReason)}
	var want []Ban
	for range 150 {
		var bans []Ban
		var prefixes []netip.Prefix
		adding := random.IntN(3) > 0
		for range random.IntN(12) {
			family := []string{"0.0.0.%d/32", "10.0.%d.9/24", "::%d/128", "2001:db8:%d::/48"}[random.IntN(4)]
			prefix := netip.MustParsePrefix(fmt.Sprintf(family, random.IntN(10)))
			ban := Ban{prefix, now, untils[random.IntN(4)], reasons[random.IntN(3)]}
			bans, prefixes = append(bans, ban), append(prefixes, prefix)
			ban.Prefix = prefix.Masked()
			want = slices.DeleteFunc(want, func(b Ban) bool { return b.Prefix == ban.Prefix })
			if adding && !ban.Until.Equal(untils[1]) {
				want = append(want, ban)
			}
		}
		if adding {
			kerneltest.Must(t, s.Add(bans))
		} else {
			kerneltest.Must(t, s.Remove(prefixes))
		}
		if got := load(t, s); !slices.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	}
	files, _ := filepath.Glob(filepath.Join(s.Dir, "*"))
	for _, file := range files {
		if info, _ := os.Stat(file); info.Mode().Perm() != 0o600 {
			t.Errorf("%s has mode %v", file, info.Mode())
		}
	}
}

func TestCompactionDropsExpiredBans(t *testing.T) {
	s := Store{t.TempDir()}
	kerneltest.Must(t, s.Add(numbered(0, 1)))
	for round := range 20 {
		bans := numbered(1+round*5000, 5000)
		for i := range bans {
			bans[i].Until = time.Unix(1, 0)
		}
		kerneltest.Must(t, s.Add(bans))
	}
	if size, bans := len(contents(t, s)), load(t, s); size > 2*slack || len(bans) != 1 {
		t.Errorf("%d bytes hold %d bans", size, len(bans))
	}
}

func TestBadBansSaveNothing(t *testing.T) {
	s, wordy := Store{t.TempDir()}, numbered(0, 2)
	wordy[1].Reason = strings.Repeat("x", MaxReason+1)
	for _, err := range []error{s.Add(wordy), s.Add(append(numbered(0, 1), Ban{})), s.Remove([]netip.Prefix{{}})} {
		if err == nil {
			t.Error("no error")
		}
	}
	kerneltest.Must(t, Store{}.Add(numbered(0, 1)))
	if len(load(t, s))+len(load(t, Store{})) > 0 {
		t.Error("something was saved")
	}
}

func TestAWriteCutAnywhereLeavesNoneOfItsBatch(t *testing.T) {
	s := Store{t.TempDir()}
	kerneltest.Must(t, s.Add(numbered(0, 2)))
	before := contents(t, s)
	kerneltest.Must(t, s.Add(numbered(2, 5)))
	tail := contents(t, s)[len(before):]
	for cut := range len(tail) + 1 {
		kerneltest.Must(t, os.WriteFile(s.path(), slices.Concat(before, tail[:cut]), 0o600))
		kerneltest.Must(t, s.Add(numbered(2, 1)))
		if got := load(t, s); !slices.Equal(got, numbered(0, 3)) {
			t.Fatalf("cut at %d: got %v", cut, got)
		}
	}
}

func TestAnyDamageIsReportedAndLeftAlone(t *testing.T) {
	s := Store{t.TempDir()}
	kerneltest.Must(t, s.Add(numbered(0, 2)))
	kerneltest.Must(t, s.Add(numbered(2, 1)))
	good := contents(t, s)
	for i := range good {
		flipped := slices.Clone(good)
		flipped[i] ^= 0x10
		for _, damaged := range [][]byte{flipped, good[:i]} {
			kerneltest.Must(t, os.WriteFile(s.path(), damaged, 0o600))
			if _, err := s.Load(); !errors.Is(err, ErrCorrupt) || !strings.Contains(err.Error(), s.path()) {
				t.Fatalf("byte %d: got %v", i, err)
			}
			_ = s.Add(numbered(9, slack/smallestRecord+100)) // enough to compact
			if after := contents(t, s); !bytes.HasPrefix(after[min(headerSize, len(damaged)):], damaged[min(headerSize, len(damaged)):]) {
				t.Fatalf("byte %d: the damaged file was overwritten", i)
			}
		}
	}
}

func TestANewerFormatSaysSo(t *testing.T) {
	s, data := Store{t.TempDir()}, wholeFile(nil)
	order.PutUint32(data[8:], version+1)
	order.PutUint32(data[28:], checksum(data[:28]))
	kerneltest.Must(t, os.WriteFile(s.path(), data, 0o600))
	_, err := s.Load()
	if !errors.Is(err, ErrNewer) || !errors.Is(s.Add(numbered(0, 1)), ErrNewer) || !bytes.Equal(contents(t, s), data) {
		t.Errorf("got %v", err)
	}
}

func TestConcurrentWritersLoseNothing(t *testing.T) {
	s := Store{t.TempDir()}
	const writers, rounds, size = 4, 10, 1000
	var group sync.WaitGroup
	for writer := range writers {
		group.Go(func() {
			for round := range rounds {
				err := s.Add(numbered((writer*rounds+round)*size, size))
				if bans, loadErr := s.Load(); err != nil || loadErr != nil || len(bans)%size != 0 {
					t.Errorf("%d bans, %v, %v", len(bans), err, loadErr)
				}
			}
		})
	}
	group.Wait()
	if got := len(load(t, s)); got != writers*rounds*size {
		t.Errorf("got %d bans", got)
	}
}

func TestKilledWritersLeaveWholeBatches(t *testing.T) {
	const variable, size = "BANSTORE_TEST_DIR", 4000
	if dir := os.Getenv(variable); dir != "" {
		fmt.Println("writing")
		for round := range 1000 { // every batch rewrites all bans, so compactions are frequent
			bans := numbered(0, size)
			for i := range bans {
				bans[i].Reason = fmt.Sprint(os.Getpid(), round)
			}
			kerneltest.Must(t, Store{dir}.Add(bans))
		}
		return
	}
	s, random := Store{t.TempDir()}, rand.New(rand.NewPCG(5, 6))
	kerneltest.Must(t, s.Add(numbered(0, size)))
	kills := 60
	if testing.Short() {
		kills = 5
	}
	for range kills {
		writer := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		writer.Env = append(os.Environ(), variable+"="+s.Dir)
		output, err := writer.StdoutPipe()
		kerneltest.Must(t, err)
		kerneltest.Must(t, writer.Start())
		_, err = bufio.NewReader(output).ReadString('\n')
		kerneltest.Must(t, err)
		time.Sleep(time.Duration(random.IntN(15_000)) * time.Microsecond)
		kerneltest.Must(t, writer.Process.Kill())
		_ = writer.Wait()
		bans := load(t, s)
		if len(bans) != size || slices.ContainsFunc(bans, func(b Ban) bool { return b.Reason != bans[0].Reason }) {
			t.Fatalf("%d bans, or a mix of two batches", len(bans))
		}
	}
}

func TestAFullDiskLosesNothing(t *testing.T) {
	kerneltest.Require(t)
	s := Store{t.TempDir()}
	runtime.LockOSThread() // for good: the private mount ends with the thread
	kerneltest.Must(t, unix.Unshare(unix.CLONE_NEWNS))
	kerneltest.Must(t, unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
	kerneltest.Must(t, unix.Mount("tmpfs", s.Dir, "tmpfs", 0, "size=128k"))
	defer func() { kerneltest.Must(t, unix.Unmount(s.Dir, 0)) }()

	// The compaction that falls due at 64 KiB finds no room either.
	saved := 0
	for ; ; saved += 1000 {
		if err := s.Add(numbered(saved, 1000)); errors.Is(err, unix.ENOSPC) {
			break
		} else if err != nil || saved > 100_000 {
			t.Fatalf("after %d bans: %v", saved, err)
		}
	}
	if got := load(t, s); saved < 20_000 || !slices.Equal(got, numbered(0, saved)) {
		t.Errorf("%d bans were saved and %d loaded", saved, len(got))
	}
}

func TestDefaultDirIsOnlyTheHosts(t *testing.T) {
	kerneltest.Must(t, kerneltest.Namespace(t).Do(func() error {
		if dir := DefaultDir(); dir != "" {
			t.Errorf("in a namespace: %q", dir)
		}
		return nil
	}))
	host, _ := os.Readlink("/proc/1/ns/net")
	if own, _ := os.Readlink("/proc/thread-self/ns/net"); own == host && DefaultDir() != "/var/lib/weir" {
		t.Errorf("on the host: %q", DefaultDir())
	}
}

// The input is read as a file, and also as records under good checksums.
func FuzzDecode(f *testing.F) {
	seed := newBatch()
	seed.add(Ban{netip.MustParsePrefix("2001:db8::/32"), time.Unix(5, 6), time.Unix(7, 8), "scan"})
	seed.add(numbered(1, 1)[0])
	seed.remove(numbered(1, 1)[0].Prefix)
	f.Add(seed.data[batchHeaderSize:])
	f.Add(wholeFile(seed.seal()))
	f.Fuzz(func(t *testing.T, data []byte) {
		wrapped := &batch{data: append(newBatch().data, data...)}
		for _, file := range [][]byte{data, wholeFile(data), wholeFile(wrapped.seal())} {
			bans, err := decode(file, time.Unix(0, 0))
			if err != nil {
				if !errors.Is(err, ErrCorrupt) && !errors.Is(err, ErrNewer) {
					t.Fatal(err)
				}
				continue
			}
			b := newBatch()
			for _, ban := range bans {
				b.add(ban)
			}
			if again, err := decode(wholeFile(b.seal()), time.Unix(0, 0)); err != nil || !slices.Equal(again, bans) {
				t.Fatalf("%v came back as %v, %v", bans, again, err)
			}
		}
	})
}

func BenchmarkLoadAMillion(b *testing.B) {
	s := Store{b.TempDir()}
	kerneltest.Must(b, s.Add(numbered(0, 1_000_000)))
	for b.Loop() {
		load(b, s)
	}
}

func BenchmarkAddOne(b *testing.B) {
	for _, held := range []int{1, 1_000_000} {
		b.Run(fmt.Sprint("holding ", held), func(b *testing.B) {
			s := Store{b.TempDir()}
			kerneltest.Must(b, s.Add(numbered(0, held)))
			for i := 0; b.Loop(); i++ {
				kerneltest.Must(b, s.Add(numbered(held+i, 1)))
			}
		})
	}
}
