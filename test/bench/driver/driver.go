// Package driver times XDP programs on generated traffic.
//
// A test run with a repeat count replays one cache-hot packet, which hides every real cost. So a
// small program rewrites the packet each time, and tail-calls the one under test.
package driver

//go:generate go tool bpf2go -cc clang-19 -strip llvm-strip-19 -target bpfel -type constants -output-stem driver driver bpf/driver.c -- -O2 -mcpu=v3 -Wall -Werror -I/usr/include/x86_64-linux-gnu -I/usr/include/aarch64-linux-gnu

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/testbed"
)

// MixedFrameSize is the size of every frame in a mix.
const MixedFrameSize = 80

// Traffic describes the packets of a workload.
type Traffic struct {
	Sources int      // drawn from at random; 0 for a new source on every packet
	Frames  [][]byte // one, or a power of two of them, among which the sources are divided
	CPUs    int
}

// Source returns the address that the driver gives the i-th source, in a frame that was from like.
func Source(like netip.Addr, i int) netip.Addr {
	address := like.AsSlice()
	binary.BigEndian.PutUint32(address[len(address)/16*4:], uint32(i+1)*uint32(driverConstantsSPREAD))
	source, _ := netip.AddrFromSlice(address)
	return source
}

// Driver sends one kind of traffic.
type Driver struct {
	traffic Traffic
	objects driverObjects
	device  int
}

// New loads a driver, with a baseline limiter whose rate and burst are both rate. Packets seem to
// arrive on the given device of the namespace that Time is called with.
func New(traffic Traffic, rate uint64, device int) (*Driver, error) {
	spec, err := loadDriver()
	if err != nil {
		return nil, err
	}
	workload := driverTraffic{Sources: uint32(traffic.Sources), Rate: rate}
	if len(traffic.Frames) > 1 {
		workload.Templates = uint32(len(traffic.Frames))
		for i, frame := range traffic.Frames {
			if _, err := binary.Decode(frame, binary.NativeEndian, &workload.Template[i].Word); err != nil {
				return nil, fmt.Errorf("frame %d of the mix: %w", i, err)
			}
		}
	}
	d := &Driver{traffic: traffic, device: device}
	if err := spec.Variables[driverVarWorkload].Set(&workload); err != nil {
		return nil, err
	}
	return d, spec.LoadAndAssign(&d.objects, nil)
}

// Close frees the driver and its baseline.
func (d *Driver) Close() { _ = d.objects.Close() }

// Empty returns a program that does nothing, whose time is the driver's own.
func (d *Driver) Empty() *ebpf.Program { return d.objects.Empty }

// Baseline returns the textbook limiter.
func (d *Driver) Baseline() *ebpf.Program { return d.objects.Baseline }

// Time runs packets through a program on each CPU at once, and returns the nanoseconds of CPU time
// that one took.
func (d *Driver) Time(namespace *testbed.Namespace, program *ebpf.Program, packets int) (float64, error) {
	if err := d.objects.Target.Put(uint32(0), program); err != nil {
		return 0, err
	}
	cpus := max(d.traffic.CPUs, 1)
	spent, errs := make([]time.Duration, cpus), make([]error, cpus)
	var running sync.WaitGroup
	for cpu := range cpus {
		running.Go(func() {
			errs[cpu] = namespace.Do(func() error {
				return testbed.OnCPU(cpu).Do(func() (err error) {
					spent[cpu], err = d.run(packets)
					return err
				})
			})
		})
	}
	running.Wait()
	var total time.Duration
	for _, part := range spent {
		total += part
	}
	return float64(total) / float64(cpus*packets), errors.Join(errs...)
}

// run blocks signals, because one would restart the kernel's loop.
func (d *Driver) run(packets int) (time.Duration, error) {
	var all, old unix.Sigset_t
	for i := range all.Val {
		all.Val[i] = ^all.Val[i]
	}
	if err := unix.PthreadSigmask(unix.SIG_SETMASK, &all, &old); err != nil {
		return 0, err
	}
	defer func() { _ = unix.PthreadSigmask(unix.SIG_SETMASK, &old, nil) }()

	frame := d.traffic.Frames[0]
	context := struct{ Data, DataEnd, DataMeta, Ingress, Queue, Egress uint32 }{
		DataEnd: uint32(len(frame)), Ingress: uint32(d.device),
	}
	start := threadTime()
	verdict, err := d.objects.Drive.Run(&ebpf.RunOptions{Data: frame, Context: context, Repeat: uint32(packets)})
	if err == nil && verdict == 0 {
		err = errors.New("the driver did not reach the program under test")
	}
	return threadTime() - start, err
}

func threadTime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &now) // cannot fail for this clock
	return time.Duration(now.Nano())
}
