package hook

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// ErrBusy means that another writer held the lock for the whole wait.
var ErrBusy = errors.New("another weir command is still changing this network namespace")

// Lock makes the caller the only writer in this network namespace. Only root
// can hold the lock, and the kernel frees it if the holder dies.
func Lock() (unlock func(), err error) {
	return lock("/run/weir", time.Minute)
}

func lock(dir string, wait time.Duration) (func(), error) {
	var namespace unix.Stat_t
	if err := unix.Stat("/proc/thread-self/ns/net", &namespace); err != nil {
		return nil, fmt.Errorf("identify the network namespace (is /proc mounted?): %w", err)
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, fmt.Errorf("take the writer's lock: %w", err)
	}
	path := filepath.Join(dir, fmt.Sprintf("netns-%d.lock", namespace.Ino))
	for deadline := time.Now().Add(wait); ; time.Sleep(5 * time.Millisecond) {
		unlock, err := tryLock(path)
		switch {
		case err == nil:
			sweep(dir)
			return unlock, nil
		case !errors.Is(err, unix.EWOULDBLOCK):
			return nil, fmt.Errorf("take the writer's lock: %w", err)
		case time.Now().After(deadline):
			return nil, fmt.Errorf("%w after %v; it holds %s, and lslocks names it", ErrBusy, wait, path)
		}
	}
}

// tryLock locks a file that its holder removes, so the lock counts only if
// the path still leads to the file that was locked.
func tryLock(path string) (unlock func(), err error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	if err = unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); err == nil {
		held, _ := file.Stat()
		if current, _ := os.Stat(path); os.SameFile(held, current) {
			return sync.OnceFunc(func() {
				_ = os.Remove(path)
				_ = file.Close()
			}), nil
		}
		err = unix.EWOULDBLOCK
	}
	_ = file.Close()
	return nil, err
}

// sweep removes the files of writers that were killed.
func sweep(dir string) {
	paths, _ := filepath.Glob(filepath.Join(dir, "netns-*.lock"))
	for _, path := range paths {
		if unlock, err := tryLock(path); err == nil {
			unlock()
		}
	}
}
