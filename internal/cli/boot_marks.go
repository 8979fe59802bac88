package cli

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/config"
	"github.com/weir-xdp/weir/pkg/loader"
)

// marks is a directory with a file for each interface, which holds a mode. udev can test for a file
// without starting a process, which matters on a host that makes an interface for every container.
type marks string

const (
	listedMarks  marks = "/run/weir/listed"  // the list as of the last start; the udev rule names this path
	waitingMarks marks = "/run/weir/waiting" // in tc mode until the network is configured
)

// isInterfaceName is the kernel's rule, which also makes a name safe as a file's. It also leaves out
// * and the comma, because a pattern or a list would match nothing and go unnoticed.
func isInterfaceName(name string) bool {
	return len(name) < unix.IFNAMSIZ && name != "." && name != ".." && !strings.ContainsAny(name, "/:*,")
}

func (m marks) add(name string, mode loader.Mode) error {
	if err := os.MkdirAll(string(m), 0o755); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(string(m), name), []byte(mode), 0o644)
}

func (m marks) read() (map[string]loader.Mode, error) {
	files, err := os.ReadDir(string(m))
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	modes := map[string]loader.Mode{}
	for _, file := range files {
		mode, err := os.ReadFile(filepath.Join(string(m), file.Name()))
		if err != nil {
			return nil, err
		}
		modes[file.Name()] = loader.Mode(mode)
	}
	return modes, nil
}

// mark adds the interfaces, and returns the other names that have a mark.
func (m marks) mark(interfaces []config.Interface) (others []string, err error) {
	before, err := m.read()
	if err != nil {
		return nil, err
	}
	for _, entry := range interfaces {
		if before[entry.Name] != entry.Mode {
			if err := m.add(entry.Name, entry.Mode); err != nil {
				return nil, err
			}
		}
		delete(before, entry.Name)
	}
	return slices.Collect(maps.Keys(before)), nil
}

func (m marks) remove(names ...string) error {
	for _, name := range names {
		if err := os.RemoveAll(filepath.Join(string(m), name)); err != nil {
			return err
		}
	}
	return nil
}

func (m marks) clear() error { return os.RemoveAll(string(m)) }
