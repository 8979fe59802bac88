package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/capture"
	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/internal/replay"
	"github.com/weir-xdp/weir/pkg/policy"
)

func addDestinationFlag(cmd *cobra.Command, to *[]string) {
	cmd.Flags().StringSliceVar(to, "to", nil, "keep only packets to these `ADDRESSES` or prefixes: the protected host's")
}

func parseDestinations(texts []string) (policy.Set, error) {
	var set policy.SetBuilder
	for _, text := range texts {
		entry, err := policy.ParseEntry(text)
		if err != nil {
			return policy.Set{}, usagef("--to: %w", err)
		}
		set.Add(entry)
	}
	return set.Set(), nil
}

// captureInput is a capture named on the command line. Until it is closed, it shows how far it has been read.
type captureInput struct {
	*capture.Reader
	name  string
	close func()
}

func openCapture(cmd *cobra.Command, path string) (_ *captureInput, err error) {
	input, counted := &captureInput{name: "standard input"}, &countingReader{Reader: cmd.InOrStdin(), ctx: cmd.Context()}
	closeFile := func() {}
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		input.name, counted.Reader, closeFile = policy.Printable(path), file, func() { _ = file.Close() }
	}
	var size int64
	if file, ok := counted.Reader.(*os.File); ok {
		if render.IsTerminal(file) {
			closeFile()
			return nil, usagef("%s is a terminal; pipe a capture in, or name its file", input.name)
		}
		if info, err := file.Stat(); err == nil {
			size = info.Size()
		}
	}
	if size == 0 {
		counted.Reader = interruptible(cmd.Context(), counted.Reader)
	}
	if input.Reader, err = capture.NewReader(counted); err != nil {
		closeFile()
		_, err = input.explain(cmd, err)
		return nil, err
	}
	stop := showProgress(cmd.ErrOrStderr(), func() string {
		read := counted.bytes.Load()
		if size <= 0 {
			return "read " + render.Bytes(read)
		}
		return fmt.Sprintf("read %s of %s (%s)", render.Bytes(read), render.Bytes(uint64(size)), render.Percent(float64(read), float64(size)))
	})
	input.close = func() {
		stop()
		closeFile()
	}
	return input, nil
}

func (in *captureInput) warnOfSkipped(cmd *cobra.Command, reading *replay.Reading) {
	if in.Unsupported > 0 {
		warnf(cmd, "skipped %s of a link type that weir cannot read", render.Counted(in.Unsupported, "packet", "packets"))
	}
	if reading.Packets > 0 && reading.Skipped == reading.Packets {
		warnf(cmd, "no packet in %s goes to an address of --to", in.name)
	}
}

// explain words what ended the reading, and says whether the packets before that are good.
func (in *captureInput) explain(cmd *cobra.Command, ended error) (partial bool, _ error) {
	switch {
	case ended == nil:
		return false, nil
	case cmd.Context().Err() != nil:
		return true, errInterrupted
	default:
		return errors.Is(ended, capture.ErrCutOff) || errors.Is(ended, capture.ErrDamaged), fmt.Errorf("%s: %w", in.name, ended)
	}
}

var errInterrupted = errors.New("interrupted")

// interruptible lets the end of ctx cut short a read that is waiting, as on a pipe from tcpdump.
func interruptible(ctx context.Context, source io.Reader) io.Reader {
	reader, writer := io.Pipe()
	context.AfterFunc(ctx, func() { writer.CloseWithError(errInterrupted) })
	go func() {
		_, err := io.Copy(writer, source)
		writer.CloseWithError(err)
	}()
	return reader
}

// countingReader counts bytes, and fails once ctx has ended.
type countingReader struct {
	io.Reader
	ctx   context.Context
	bytes atomic.Uint64
}

func (r *countingReader) Read(to []byte) (int, error) {
	if r.ctx.Err() != nil {
		return 0, errInterrupted
	}
	n, err := r.Reader.Read(to)
	r.bytes.Add(uint64(n))
	return n, err
}

// showProgress keeps one line up to date on a terminal, and adds one now and then elsewhere.
func showProgress(w io.Writer, line func() string) (stop func()) {
	every, format, erase := 5*time.Second, "%s\n", ""
	if render.IsTerminal(w) {
		every, format, erase = 500*time.Millisecond, "\r%s\x1b[K", "\r\x1b[K"
	}
	ctx, cancel := context.WithCancel(context.Background())
	var showing sync.WaitGroup
	showing.Go(func() {
		for {
			select {
			case <-ctx.Done():
				fmt.Fprint(w, erase)
				return
			case <-time.After(every):
				fmt.Fprintf(w, format, line())
			}
		}
	})
	return func() {
		cancel()
		showing.Wait()
	}
}
