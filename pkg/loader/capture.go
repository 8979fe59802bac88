package loader

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/ringbuf"

	"github.com/weir-xdp/weir/internal/xdp"
	"github.com/weir-xdp/weir/pkg/policy"
)

// MaxCapturedBytes is the most of one packet that a capture keeps.
const MaxCapturedBytes = int(xdp.WeirConstantsCAPTURE_BYTES)

// Errors of a capture.
var (
	ErrCaptureBusy = errors.New("another weir capture is running in this network namespace, and only one can; stop it first")
	ErrNoRule      = errors.New("the running policy has no such rule")
	ErrDetached    = errors.New("weir was detached")
)

// CaptureOptions chooses among the packets that are dropped or would be.
type CaptureOptions struct {
	Rule  string       // any if empty
	From  netip.Prefix // any if zero
	Bytes int          // kept of each packet, up to MaxCapturedBytes
	Rate  policy.Rate  // the most packets, from all CPUs together
}

// Device is a protected interface.
type Device struct {
	Index int
	Name  string
	Mode  Mode
	RawIP bool // its packets have no Ethernet header
}

// Captured is one refused packet.
type Captured struct {
	Judgement
	Time   time.Time // taken in the kernel
	Device Device
	Data   []byte // valid until the next packet is read
	Length int    // on the wire
}

// Capture copies refused packets out of the data path, and follows changes of policy. The copying
// stops within two seconds of its process's end. It is for one goroutine at a time.
type Capture struct {
	options CaptureOptions
	limiter *Limiter
	rules   map[uint32]*policy.Rule
	checked time.Time
	began   instant

	control      *xdp.WeirControl
	unmap        func()
	lease        uint64 // as this capture last wrote it
	stopRenewing func()
	displaced    atomic.Bool

	ring   *ringbuf.Reader
	record ringbuf.Record
	sample xdp.WeirCaptured
	due    time.Duration // when the packets so far would have ended, at the most allowed rate
	paced  uint64        // packets left out here, not in the kernel
}

// StartCapture starts the only capture of the calling thread's network namespace.
func StartCapture(options CaptureOptions) (_ *Capture, err error) {
	limiter, err := Open()
	if err != nil {
		return nil, err
	}
	c := &Capture{options: options, limiter: limiter, rules: limiter.rulesBySlot(), checked: time.Now()}
	defer func() {
		if err != nil {
			c.Close()
		}
	}()
	slot, err := c.slot()
	if err != nil {
		return nil, err
	}
	control, unmap, err := mapArray[xdp.WeirControl](limiter.maps[mapControl])
	if err != nil {
		return nil, err
	}
	c.control, c.unmap = &control[0], unmap
	if err := c.claim(); err != nil {
		return nil, err
	}
	return c, c.configure(slot)
}

func (c *Capture) slot() (uint32, error) {
	if c.options.Rule == "" {
		return uint32(xdp.RuleSlots), nil
	}
	if layout := c.limiter.manifest.Layout.Rule(c.options.Rule); layout != nil {
		return uint32(layout.Slot), nil
	}
	return 0, fmt.Errorf("%w: %q; weir status lists the rules", ErrNoRule, c.options.Rule)
}

// claim takes the lease, which is also the lock on the ring. One that is being renewed has a living
// holder; one that is not will lapse.
func (c *Capture) claim() error {
	lease := &c.control.CaptureUntil
	seen := atomic.LoadUint64(lease)
	for !hasLapsed(seen) {
		time.Sleep(leaseRenewal / 10)
		now := atomic.LoadUint64(lease)
		if now > seen {
			return ErrCaptureBusy
		}
		seen = now
	}
	if c.lease = leaseEnd(); !atomic.CompareAndSwapUint64(lease, seen, c.lease) {
		return ErrCaptureBusy
	}
	c.stopRenewing = keepRenewing(func(until uint64) {
		if !atomic.CompareAndSwapUint64(lease, c.lease, until) {
			c.displaced.Store(true)
			return
		}
		c.lease = until
		extendLease(&c.control.ListenUntil, until)
	})
	return nil
}

func (c *Capture) configure(slot uint32) error {
	control := c.control
	atomic.StoreUint32(&control.CaptureFamilies, 0) // nothing matches until all is set

	families := uint32(1)<<xdp.WeirFamilyFAMILIES - 1
	var address, mask xdp.WeirAddress
	if from := c.options.From.Masked(); from.IsValid() {
		address, _ = xdp.AddressOf(from.Addr())
		mask, families = xdp.Mask(from.Bits()), 1<<xdp.WeirFamilyFAMILY_IPV6|1<<xdp.WeirFamilyFAMILY_LINK_LOCAL
		if from.Addr().Is4() {
			families = 1 << xdp.WeirFamilyFAMILY_IPV4
		}
	}
	control.CaptureAddress.Word, control.CaptureMask.Word = address.Word, mask.Word
	control.CaptureSlot, control.CapturePassed = slot, 0
	control.CaptureBytes = uint32(min(c.options.Bytes, MaxCapturedBytes))
	control.CaptureCost = xdp.Word(c.interval())

	cpus, err := ebpf.PossibleCPU()
	if err == nil {
		err = c.limiter.maps[xdp.WeirMapCaptureCpus].Put(uint32(0), make([]xdp.WeirCaptureCpu, cpus))
	}
	if err == nil {
		c.ring, err = ringbuf.NewReader(c.limiter.maps[xdp.WeirMapCaptures])
	}
	if err != nil {
		return fmt.Errorf("start the capture: %w", err)
	}
	// A capture that was killed may have left the ring full.
	c.ring.SetDeadline(time.Now())
	for c.ring.ReadInto(&c.record) == nil {
		continue
	}
	c.began = thisInstant()
	atomic.StoreUint32(&control.CaptureFamilies, families)
	extendLease(&control.ListenUntil, leaseEnd())
	return nil
}

func (c *Capture) interval() time.Duration {
	return c.options.Rate.Per / time.Duration(c.options.Rate.Tokens)
}

// Devices returns the protected interfaces that judge packets.
func (l *Limiter) Devices() []Device {
	var devices []Device
	for _, h := range l.hooks {
		if !h.Variant.Standby {
			devices = append(devices, Device{h.Index, h.Name, h.Mode, h.Variant.RawIP})
		}
	}
	return devices
}

// Devices is [Limiter.Devices].
func (c *Capture) Devices() []Device { return c.limiter.Devices() }

// Next returns the next packet. ok is false if none came within wait.
func (c *Capture) Next(wait time.Duration) (packet Captured, ok bool, err error) {
	now := time.Now()
	if now.Sub(c.checked) > leaseRenewal {
		if err := c.follow(); err != nil {
			return packet, false, err
		}
	}
	if c.displaced.Load() {
		return packet, false, errors.New("another weir capture took over while this one was suspended")
	}
	c.ring.SetDeadline(now.Add(wait))
	for {
		if err := c.ring.ReadInto(&c.record); errors.Is(err, os.ErrDeadlineExceeded) {
			return packet, false, nil
		} else if err != nil {
			return packet, false, fmt.Errorf("read the captured packets: %w", err)
		}
		copy(reinterpret[byte](unsafe.Slice(&c.sample, 1)), c.record.RawSample)
		if c.withinRate(time.Duration(c.sample.Time)) {
			return c.describe(&c.sample), true, nil
		}
		c.paced++
		if time.Since(now) > wait+leaseRenewal {
			return packet, false, nil
		}
	}
}

// withinRate holds all CPUs together to the rate. The kernel holds each one to it alone, because
// most floods land on one.
func (c *Capture) withinRate(at time.Duration) bool {
	const burst, slack = 64, 100 * time.Millisecond
	if c.due > at+slack+burst*c.interval() {
		return false
	}
	c.due = max(c.due, at) + c.interval()
	return true
}

func (c *Capture) describe(sample *xdp.WeirCaptured) Captured {
	if c.rules[uint32(sample.Slot)] == nil && c.follow() != nil {
		c.checked = time.Time{} // the next call reports it
	}
	packet := Captured{
		Time:   c.began.wallTime(time.Duration(sample.Time)),
		Device: Device{Index: int(sample.Ifindex), RawIP: sample.RawIp != 0},
		Data:   sample.Data[:sample.Kept],
		Length: int(sample.Length),
	}
	packet.Verdict, packet.Reason = decode(xdp.WeirReason(sample.Outcome))
	if rule := c.rules[uint32(sample.Slot)]; rule != nil {
		packet.Rule = rule.Name
	}
	for i := range c.limiter.hooks {
		if h := &c.limiter.hooks[i]; h.Index == packet.Device.Index {
			packet.Device.Name, packet.Device.Mode = h.Name, h.Mode
		}
	}
	return packet
}

// follow moves to the running revision, which shares its ring with this one.
func (c *Capture) follow() error {
	c.checked = time.Now()
	if current, err := c.limiter.Current(); current || err != nil {
		return err
	}
	next, err := Open()
	if errors.Is(err, ErrNotAttached) {
		return ErrDetached
	} else if err != nil {
		return err
	}
	if ringID(next) != ringID(c.limiter) {
		next.Close()
		return ErrDetached
	}
	// The ring's reader polls the first revision's descriptor, so that one stays open.
	const ring = xdp.WeirMapCaptures
	next.maps[ring], c.limiter.maps[ring] = c.limiter.maps[ring], next.maps[ring]
	c.limiter.Close()
	c.limiter = next
	maps.Copy(c.rules, next.rulesBySlot()) // packets of a removed rule may still be in the ring
	slot, err := c.slot()
	if err == nil {
		atomic.StoreUint32(&c.control.CaptureSlot, slot)
	}
	return err
}

func ringID(l *Limiter) ebpf.MapID {
	info, err := l.maps[xdp.WeirMapCaptures].Info()
	if err != nil {
		return 0
	}
	id, _ := info.ID()
	return id
}

// Stop ends the copying. Next still returns the packets that were copied before.
func (c *Capture) Stop() {
	if c.stopRenewing != nil {
		c.stopRenewing()
		c.stopRenewing = nil
		// The lease stays, so that no other capture takes the ring before Close.
		if atomic.LoadUint64(&c.control.CaptureUntil) == c.lease {
			atomic.StoreUint32(&c.control.CaptureFamilies, 0)
		}
	}
}

// Lost returns how many wanted packets were left out, to keep to the rate or for want of room.
func (c *Capture) Lost() (uint64, error) {
	var cpus []xdp.WeirCaptureCpu
	if err := c.limiter.maps[xdp.WeirMapCaptureCpus].Lookup(uint32(0), &cpus); err != nil {
		return 0, fmt.Errorf("count the lost packets: %w", err)
	}
	lost := c.paced
	for _, cpu := range cpus {
		lost += cpu.Lost
	}
	return lost, nil
}

// Close ends the capture, and lets another begin.
func (c *Capture) Close() {
	c.Stop()
	if c.ring != nil {
		_ = c.ring.Close()
	}
	if c.control != nil {
		atomic.CompareAndSwapUint64(&c.control.CaptureUntil, c.lease, 0)
		c.unmap()
	}
	c.limiter.Close()
}
