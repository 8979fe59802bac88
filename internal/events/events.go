// Package events logs what happens to a running limiter: bans, floods, reloads, attach and detach.
package events

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/stats"
)

const (
	pollInterval = 500 * time.Millisecond
	restShare    = 10 // after a long look, such as at a million bans, rest this many times as long
)

// Limiter is the part of [loader.Limiter] that a Watcher reads.
type Limiter interface {
	Interfaces() []string
	Revision() uint64
	Outline() loader.Config
	Counters() (stats.Counters, error)
	BanRevision() (uint64, error)
	Bans() ([]loader.Ban, error)
	AutoBans() ([]loader.Ban, error)
}

// Watcher logs the differences between one look at a limiter and the next. It lists bans only after
// a counter has shown that they changed.
type Watcher struct {
	log *slog.Logger

	started     bool
	complaint   string
	interfaces  []string
	appliedAs   uint64
	floods      map[string]stats.Flood
	banRevision uint64
	bans        []term // in order of address
	autoBegun   map[string]uint64
	autoBans    map[autoBan]time.Time
}

// term is what tells one ban from another, kept small because there may be a million.
type term struct {
	prefix       netip.Prefix
	since, until int64 // Unix nanoseconds; until is 0 for a permanent ban
}

type autoBan struct {
	rule   string
	prefix netip.Prefix
}

// NewWatcher takes the first look. Bans that are already in force are not events; floods are.
func NewWatcher(log *slog.Logger) *Watcher {
	w := &Watcher{log: log, floods: map[string]stats.Flood{}}
	w.poll()
	return w
}

// Run watches the limiter of this network namespace until ctx ends.
func (w *Watcher) Run(ctx context.Context) {
	for rest := pollInterval; ; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(rest):
		}
		began := time.Now()
		w.poll()
		rest = max(pollInterval, restShare*time.Since(began))
	}
}

func (w *Watcher) poll() {
	limiter, err := loader.Open()
	switch {
	case err == nil:
		err = w.look(limiter)
		limiter.Close()
	case errors.Is(err, loader.ErrNotAttached):
		err = nil
		w.noteFloods(nil)
		w.noteInterfaces(nil)
		*w = Watcher{log: w.log, floods: w.floods, started: true}
	}
	if err == nil {
		w.complaint = ""
	} else if err.Error() != w.complaint {
		w.complaint = err.Error()
		w.log.Error("cannot read the limiter", "error", w.complaint)
	}
}

func (w *Watcher) look(limiter Limiter) error {
	counters, err := limiter.Counters()
	if err != nil {
		return err
	}
	w.noteInterfaces(limiter.Interfaces())
	if revision := limiter.Revision(); revision != w.appliedAs {
		config := limiter.Outline()
		w.appliedAs = revision
		w.log.Info("policy", "revision", revision, "origin", config.Origin, "observe", config.Observe)
	}
	w.noteFloods(counters.Rules)
	err = errors.Join(w.noteBans(limiter), w.noteAutoBans(limiter, counters.Rules))
	w.started = true
	return err
}

func (w *Watcher) noteInterfaces(interfaces []string) {
	if slices.Equal(interfaces, w.interfaces) {
		return
	}
	if w.interfaces = interfaces; len(interfaces) == 0 {
		w.log.Warn("detached")
	} else {
		w.log.Info("attached", "interfaces", strings.Join(interfaces, ","))
	}
}

func (w *Watcher) noteFloods(rules []stats.Rule) {
	now := map[string]stats.Flood{}
	for _, rule := range rules {
		if rule.Flood == nil {
			continue
		}
		flood := *rule.Flood
		if before, known := w.floods[rule.Name]; known {
			flood.Since = before.Since // it is one flood, whichever level refuses now
		} else {
			w.log.Warn("flood_start", "rule", rule.Name, "limit", flood.Level, "since", flood.Since, "observe", rule.Observe)
		}
		now[rule.Name] = flood
	}
	for name, flood := range w.floods {
		if _, goesOn := now[name]; !goesOn {
			w.log.Info("flood_end", "rule", name, "limit", flood.Level, "since", flood.Since, "last_refusal", flood.LastRefusal)
		}
	}
	w.floods = now
}

func (w *Watcher) noteBans(limiter Limiter) error {
	revision, err := limiter.BanRevision()
	if err != nil || revision == w.banRevision {
		return err
	}
	bans, err := limiter.Bans()
	if err != nil {
		return err
	}
	before, after := w.bans, make([]term, len(bans))
	lift := func() {
		if before[0].until == 0 || before[0].until > time.Now().UnixNano() { // otherwise it ran out
			w.log.Info("unban", "prefix", before[0].prefix.String())
		}
		before = before[1:]
	}
	for i, ban := range bans {
		after[i] = term{prefix: ban.Prefix, since: ban.Since.UnixNano()}
		if !ban.Until.IsZero() {
			after[i].until = ban.Until.UnixNano()
		}
		for len(before) > 0 && loader.ComparePrefixes(before[0].prefix, ban.Prefix) < 0 {
			lift()
		}
		known := len(before) > 0 && before[0] == after[i]
		if len(before) > 0 && before[0].prefix == ban.Prefix {
			before = before[1:]
		}
		if !known && w.started {
			w.logBan("ban", ban)
		}
	}
	for len(before) > 0 {
		lift()
	}
	w.banRevision, w.bans = revision, after
	return nil
}

func (w *Watcher) noteAutoBans(limiter Limiter, rules []stats.Rule) error {
	begun, more := map[string]uint64{}, false
	for _, rule := range rules {
		begun[rule.Name] = rule.AutoBans
		more = more || rule.AutoBans > w.autoBegun[rule.Name]
	}
	if !more {
		w.autoBegun = begun
		return nil
	}
	bans, err := limiter.AutoBans()
	if err != nil {
		return err
	}
	// The kernel's times are turned into wall time at each reading, so they are compared as distances
	// from that reading on the monotonic clock.
	const jitter = 50 * time.Millisecond
	now, ends := time.Now(), map[autoBan]time.Time{}
	for _, ban := range bans {
		key := autoBan{ban.Rule, ban.Prefix}
		if end, known := w.autoBans[key]; known && end.Add(jitter).After(now.Add(ban.Until.Sub(now))) {
			ends[key] = end
			continue
		}
		ends[key] = now.Add(ban.Until.Sub(now))
		if w.started {
			w.logBan("auto_ban", ban)
		}
	}
	w.autoBegun, w.autoBans = begun, ends
	return nil
}

func (w *Watcher) logBan(event string, ban loader.Ban) {
	attrs := []any{"prefix", ban.Prefix.String()}
	if ban.Rule != "" {
		attrs = append(attrs, "rule", ban.Rule)
	}
	if !ban.Until.IsZero() {
		attrs = append(attrs, "until", ban.Until.Round(time.Millisecond))
	}
	if ban.Reason != "" {
		attrs = append(attrs, "reason", ban.Reason)
	}
	w.log.Info(event, attrs...)
}
