package testbed

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/frame"
)

// MaxDuration bounds every stream.
const MaxDuration = 2 * time.Minute

// Stream is a bounded run of frames that differ only in their source. It needs a Duration or a
// Count, and ends at whichever comes first.
type Stream struct {
	Frame    frame.Spec // 64 bytes of UDP to [frame.DefaultPort] by default
	Sources  Sources    // Frame.Src by default
	Rate     float64    // packets a second, evenly paced; 0 is as fast as one core can send
	Count    uint64
	Duration time.Duration
	Delay    time.Duration  // before the first packet
	CPU      CPU            // any by default
	Progress *atomic.Uint64 // if set, grows with each packet sent
}

// Clients is a stream from n sources of a prefix, each sending rate packets a second.
func Clients(prefix netip.Prefix, n int, rate float64, duration time.Duration) Stream {
	return Stream{Sources: Pool(prefix, n), Rate: float64(n) * rate, Duration: duration}
}

// Result is what a stream sent. Every packet counted reached the far device between Start and End,
// or within a ring's length of End.
type Result struct {
	Sent       uint64
	Start, End time.Time
}

// Span returns the time from just before the first packet to just after the last.
func (r Result) Span() time.Duration { return r.End.Sub(r.Start) }

// Merge adds up streams that ran together.
func Merge(results ...Result) Result {
	var all Result
	for _, r := range results {
		all.Sent += r.Sent
		if all.Start.IsZero() || !r.Start.IsZero() && r.Start.Before(all.Start) {
			all.Start = r.Start
		}
		if r.End.After(all.End) {
			all.End = r.End
		}
	}
	return all
}

// Run sends the streams from the client to the host, all at once, and waits for them to end.
// Cancelling ctx ends them early, with their results so far and the context's error.
func (p *Pair) Run(ctx context.Context, streams ...Stream) ([]Result, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	results := make([]Result, len(streams))
	var running sync.WaitGroup
	for i, stream := range streams {
		if stream.Sources != nil {
			stream.Frame.Src = stream.Sources(0)
		}
		stream.Frame = p.ToHost(stream.Frame)
		running.Go(func() {
			var err error
			if results[i], err = p.Client.Stream(ctx, p.Client.Name, stream); err != nil {
				cancel(err)
			}
		})
	}
	running.Wait()
	time.Sleep(quietSpell) // lets the rings drain; Settle would fail beside other traffic
	return results, context.Cause(ctx)
}

// Stream sends one stream on any device of the namespace. Its frame must be fully addressed.
func (n *Namespace) Stream(ctx context.Context, device string, stream Stream) (Result, error) {
	if stream.Count == 0 && stream.Duration <= 0 || stream.Duration > MaxDuration {
		return Result{}, fmt.Errorf("a stream needs a count, or a duration of at most %v", MaxDuration)
	}
	if stream.Sources == nil {
		stream.Sources = One(stream.Frame.Src)
	}
	stream.Frame.Src = stream.Sources(0)
	sender, err := n.NewSender(device)
	if err != nil {
		return Result{}, err
	}
	defer sender.Close()
	select {
	case <-time.After(stream.Delay):
	case <-ctx.Done():
	}
	var result Result
	err = stream.CPU.Do(func() error { return stream.send(ctx, sender, &result) })
	return result, err
}

func (s *Stream) send(ctx context.Context, sender *Sender, result *Result) error {
	var frames [batchSize]frame.Frame
	var batch [batchSize][]byte
	for i := range frames {
		frames[i] = s.Frame.Build()
		batch[i] = frames[i].Bytes
	}
	result.Start = time.Now()
	result.End = result.Start
	for ctx.Err() == nil && (s.Count == 0 || result.Sent < s.Count) {
		elapsed := time.Since(result.Start)
		if s.Duration > 0 && elapsed >= s.Duration {
			return nil
		}
		if elapsed > MaxDuration {
			return fmt.Errorf("sent only %d of %d packets in %v", result.Sent, s.Count, MaxDuration)
		}
		due := s.due(elapsed, result.Sent)
		if due == 0 {
			time.Sleep(500 * time.Microsecond)
			continue
		}
		for i := range due {
			frames[i].SetSource(s.Sources(result.Sent + i))
		}
		sent, err := sender.Send(batch[:due]...)
		result.Sent += uint64(sent)
		result.End = time.Now()
		if s.Progress != nil {
			s.Progress.Add(uint64(sent))
		}
		if err != nil {
			return err
		}
	}
	return ctx.Err()
}

// due returns how many packets to send next.
func (s *Stream) due(elapsed time.Duration, sent uint64) uint64 {
	due := uint64(batchSize)
	if s.Count > 0 {
		due = min(due, s.Count-sent)
	}
	if s.Rate > 0 {
		due = min(due, 1+uint64(s.Rate*elapsed.Seconds())-sent)
	}
	return due
}

// CPU is a place to run. The zero value is any CPU.
type CPU struct {
	pinned bool
	nth    int
}

// OnCPU is the n-th CPU that this process may use, counting from 0 and wrapping round.
func OnCPU(n int) CPU { return CPU{pinned: true, nth: n} }

// Do runs f on the CPU.
func (c CPU) Do(f func() error) error {
	if !c.pinned {
		return f()
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var allowed, one unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return fmt.Errorf("read the CPU affinity: %w", err)
	}
	for cpu, skip := 0, c.nth%allowed.Count(); skip >= 0; cpu++ {
		if allowed.IsSet(cpu) {
			one.Zero()
			one.Set(cpu)
			skip--
		}
	}
	if err := unix.SchedSetaffinity(0, &one); err != nil {
		return fmt.Errorf("pin to a CPU: %w", err)
	}
	return errors.Join(f(), unix.SchedSetaffinity(0, &allowed))
}
