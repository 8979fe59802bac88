package loader

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/xdp"
)

// Maps that the C program does not declare, or that bpf2go has no name for.
const (
	mapControl  = ".data.control"
	mapSettings = ".rodata"
	mapRules    = ".rodata.rules"
	mapHook     = ".rodata.hook"
	mapBatch    = ".data.batch"
	mapManifest = "weir_manifest"
	mapLists    = "weir_lists"
)

// mapSet is open maps by their names in the kernel.
type mapSet map[string]*ebpf.Map

func (s mapSet) close() {
	for _, m := range s {
		_ = m.Close()
	}
}

// create makes one of the program's maps. With entries at 0 it has the size that the C gives it.
func (s mapSet) create(spec *ebpf.MapSpec, entries int) error {
	spec = spec.Copy()
	spec.Key, spec.Value = nil, nil // loading their BTF would take longer than the map
	if entries > 0 {
		spec.MaxEntries = uint32(entries)
	}
	if spec.Name == mapControl {
		spec.Flags |= unix.BPF_F_MMAPABLE
	}
	m, err := ebpf.NewMap(spec)
	if errors.Is(err, unix.ENOMEM) {
		return fmt.Errorf("no memory for the %s table of %d entries; free some, or lower tables in the policy", spec.Name, spec.MaxEntries)
	}
	if err != nil {
		return fmt.Errorf("create the %s table: %w", spec.Name, err)
	}
	s[spec.Name] = m
	return nil
}

// createFrom makes an array that holds the given values.
func createFrom[T any](s mapSet, spec *ebpf.MapSpec, values []T) error {
	if err := s.create(spec, max(len(values), 1)); err != nil {
		return err
	}
	return withArray(s[spec.Name], func(array []T) error {
		copy(array, values)
		return nil
	})
}

// createConstant makes a frozen map of one value, which the verifier reads as constants.
func (s mapSet) createConstant(name string, value any) error {
	return s.create(&ebpf.MapSpec{
		Name: name, Type: ebpf.Array, KeySize: 4, ValueSize: uint32(binary.Size(value)),
		Flags: unix.BPF_F_RDONLY_PROG, Contents: []ebpf.MapKV{{Key: uint32(0), Value: value}},
	}, 1)
}

// mapArray maps an array's memory. Its values are shared with the running program.
func mapArray[T any](m *ebpf.Map) (values []T, unmap func(), err error) {
	size := int(m.ValueSize()) * int(m.MaxEntries())
	page := os.Getpagesize()
	memory, err := unix.Mmap(m.FD(), 0, (size+page-1)/page*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, nil, fmt.Errorf("map %v into memory: %w", m, err)
	}
	return reinterpret[T](memory[:size]), func() { _ = unix.Munmap(memory) }, nil
}

// withArray calls use with an array's memory, which it must not keep.
func withArray[T any](m *ebpf.Map, use func([]T) error) error {
	values, unmap, err := mapArray[T](m)
	if err != nil {
		return err
	}
	defer unmap()
	return use(values)
}

func (s mapSet) withControl(use func(*xdp.WeirControl) error) error {
	return withArray(s[mapControl], func(control []xdp.WeirControl) error { return use(&control[0]) })
}

// reinterpret views the memory of one slice as another. Neither type may hold a pointer.
func reinterpret[To, From any](from []From) []To {
	var to To
	if len(from) == 0 {
		return nil
	}
	size := len(from) * int(unsafe.Sizeof(from[0]))
	return unsafe.Slice((*To)(unsafe.Pointer(&from[0])), size/int(unsafe.Sizeof(to)))
}

// eachEntry visits the entries of a hash map, a batch at a time.
func eachEntry[K, V any](m *ebpf.Map, visit func(keys []K, values []V) error) error {
	const batch = 8192
	keys, values := make([]K, batch), make([]V, batch)
	var cursor ebpf.MapBatchCursor
	for {
		n, err := m.BatchLookup(&cursor, keys, values, nil)
		last := errors.Is(err, ebpf.ErrKeyNotExist)
		if err != nil && !last {
			return fmt.Errorf("read %v: %w", m, err)
		}
		if n > 0 {
			if err := visit(keys[:n], values[:n]); err != nil {
				return err
			}
		}
		if last {
			return nil
		}
	}
}

// memory returns what the kernel holds for the maps.
func (s mapSet) memory() (total uint64) {
	for _, m := range s {
		if info, err := m.Info(); err == nil {
			size, _ := info.Memlock()
			total += size
		}
	}
	return total
}

// words views a struct of 64-bit counters as a slice of them.
func words[T any](counters *T) []uint64 { return reinterpret[uint64](unsafe.Slice(counters, 1)) }
