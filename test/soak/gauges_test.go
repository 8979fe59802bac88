package soak_test

import (
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/prometheus/procfs"

	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
)

// gauge is a quantity that must not grow, read once a round.
type gauge struct {
	readings []float64
	slack    float64
}

type gauges map[string]gauge

func (g gauges) add(name string, reading, slack float64) {
	g[name] = gauge{append(g[name].readings, reading), slack}
}

func (g gauges) addProcess(t *testing.T, name string, pid int) {
	process, err := procfs.NewProc(pid)
	kerneltest.Must(t, err)
	status, err := process.NewStatus()
	kerneltest.Must(t, err)
	descriptors, err := process.FileDescriptorsLen()
	kerneltest.Must(t, err)
	g.add("MB in "+name, float64(status.RssAnon)/1e6, 8)
	g.add("descriptors of "+name, float64(descriptors), 0)
}

// wantFlat compares the lowest reading of the last third with the highest of the first half. A leak
// raises the floor, while garbage and requests in flight raise only the peaks.
func (g gauges) wantFlat(t *testing.T) {
	for _, name := range slices.Sorted(maps.Keys(g)) {
		readings := g[name].readings
		t.Logf("%s: %.0f", name, readings)
		if early, late := slices.Max(readings[:rounds/2]), slices.Min(readings[rounds*2/3:]); late > early+g[name].slack {
			t.Errorf("%s grew from %.1f to %.1f", name, early, late)
		}
	}
}

// objects counts the BPF maps and programs that were made after it.
type objects struct {
	lastMap     ebpf.MapID
	lastProgram ebpf.ProgramID
}

func watchObjects() objects {
	_, lastMap := after(0, ebpf.MapGetNextID)
	_, lastProgram := after(0, ebpf.ProgramGetNextID)
	return objects{lastMap, lastProgram}
}

func after[ID ~uint32](id ID, next func(ID) (ID, error)) (count int, last ID) {
	for following, err := next(id); err == nil; following, err = next(id) {
		count, id = count+1, following
	}
	return count, id
}

func (o objects) count() int {
	tables, _ := after(o.lastMap, ebpf.MapGetNextID)
	programs, _ := after(o.lastProgram, ebpf.ProgramGetNextID)
	return tables + programs
}

// settled waits until the kernel and the watchers have let go of what the last change replaced.
func (o objects) settled() float64 {
	before, now := -1, o.count()
	for now != before {
		time.Sleep(300 * time.Millisecond)
		before, now = now, o.count()
	}
	return float64(now)
}
