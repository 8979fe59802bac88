package exporter

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"time"

	"github.com/weir-xdp/weir/internal/privsep"
)

const (
	// However fast scrapes come, the kernel is read no more often than this, and for no more than
	// one part in restShare of the time.
	minReadInterval = 100 * time.Millisecond
	restShare       = 10
	startTimeout    = 30 * time.Second
)

// Supervisor is the privileged side. It holds the listening socket, so that no connection is refused
// while the child is being replaced.
type Supervisor struct {
	Listener  *net.TCPListener
	WebConfig string         // the path of an exporter-toolkit file, or empty
	Read      func() *Report // reads the kernel
	ChildArgs []string       // follow the role on the child's command line
	ChildLog  io.Writer
	Logger    *slog.Logger
}

// Run serves until ctx ends, and calls ready once scrapes are answered. It replaces the child when
// that dies, or when the web configuration or a file that it names has changed.
func (s *Supervisor) Run(ctx context.Context, ready func()) error {
	config, err := readWebConfig(s.WebConfig)
	if err != nil {
		return err
	}
	child, err := s.start(config)
	if err != nil {
		return err
	}
	defer func() { _ = child.Stop() }()
	ready()

	watcher := configWatcher{path: s.WebConfig, logger: s.Logger, settled: config}
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
		}
		select {
		case <-child.Ended():
			s.Logger.Error("the metrics process ended; starting another", "error", child.Stop())
		default:
			if !watcher.poll() {
				continue
			}
			_ = child.Stop()
			s.Logger.Info("web configuration reloaded", "file", s.WebConfig)
		}
		next, err := s.start(watcher.settled)
		if err != nil {
			s.Logger.Error("cannot serve metrics", "error", err)
			continue
		}
		child = next
	}
}

func (s *Supervisor) start(config []byte) (*privsep.Child, error) {
	socket, err := s.Listener.File()
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	memory, err := memoryFile(config)
	if err != nil {
		return nil, err
	}
	defer memory.Close()
	files := []*os.File{listenerFile: socket, webConfigFile: memory}
	child, err := privsep.Start(append([]string{Role}, s.ChildArgs...), s.ChildLog, files...)
	if err != nil {
		return nil, err
	}
	_ = child.SetReadDeadline(time.Now().Add(startTimeout))
	if _, err := child.Read(make([]byte, 1)); err != nil {
		return nil, fmt.Errorf("the metrics process did not start: %w", child.Stop())
	}
	_ = child.SetReadDeadline(time.Time{})
	go s.feed(child)
	return child, nil
}

// feed answers each byte with a report. It waits before it reads, so no report is stale.
func (s *Supervisor) feed(child net.Conn) {
	reports := json.NewEncoder(child)
	for next := time.Now(); ; {
		if _, err := child.Read(make([]byte, 1)); err != nil {
			return
		}
		time.Sleep(time.Until(next))
		began := time.Now()
		report := s.Read()
		next = began.Add(min(max(minReadInterval, restShare*time.Since(began)), writeTimeout/4))
		if reports.Encode(report) != nil {
			return
		}
	}
}

// configWatcher takes a change once it has read the same twice running, so that a file caught
// half-written never turns authentication off.
type configWatcher struct {
	path          string
	logger        *slog.Logger
	settled, last []byte
	complaint     string
}

func (w *configWatcher) poll() (changed bool) {
	config, err := readWebConfig(w.path)
	if err != nil {
		if err.Error() != w.complaint {
			w.logger.Error("keeping the last good web configuration", "error", err)
		}
		w.last, w.complaint = nil, err.Error()
		return false
	}
	changed = w.last != nil && bytes.Equal(config, w.last) && !bytes.Equal(config, w.settled)
	if w.last, w.complaint = config, ""; changed {
		w.settled = config
	}
	return changed
}
