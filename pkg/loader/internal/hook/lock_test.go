package hook

import (
	"errors"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
)

func TestLockAdmitsOneWriterAndLeavesNoFiles(t *testing.T) {
	dir := t.TempDir()
	kerneltest.Must(t, os.WriteFile(filepath.Join(dir, "netns-1.lock"), nil, 0o600)) // a killed writer's
	var holders atomic.Int32
	var writers sync.WaitGroup
	for range 8 {
		writers.Go(func() {
			for range 20 {
				unlock, err := lock(dir, time.Minute)
				if err != nil {
					t.Error(err)
					return
				}
				if holders.Add(1) != 1 {
					t.Error("two writers hold the lock")
				}
				time.Sleep(100 * time.Microsecond)
				holders.Add(-1)
				unlock()
			}
		})
	}
	writers.Wait()
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestLockIsPrivateBoundedAndPerNamespace(t *testing.T) {
	dir := t.TempDir()
	unlock, err := lock(dir, 0)
	kerneltest.Must(t, err)
	defer unlock()
	files, _ := os.ReadDir(dir)
	if info, _ := files[0].Info(); info.Mode().Perm() != 0o600 {
		t.Errorf("the lock file has mode %v", info.Mode())
	}
	inNamespace(t, func(r *rig) {
		unlock, err := lock(dir, 0)
		kerneltest.Must(r, err)
		unlock()
	})
	if _, err := lock(dir, 20*time.Millisecond); !errors.Is(err, ErrBusy) {
		t.Errorf("got %v", err)
	}
}
