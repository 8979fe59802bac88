package events

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/weir-xdp/weir/pkg/policy"
)

// Each kind of record, which is its message, has a budget of its own.
const (
	recordBurst    = 100
	recordInterval = 100 * time.Millisecond
	summaryDelay   = time.Second
	maxKinds       = 64 // libraries put addresses in their messages; past this many, all share a budget
)

// NewLogger returns a logger that writes "text" or "json", one record a line, at a bounded rate.
// What it leaves out it counts in a record named "suppressed".
func NewLogger(w io.Writer, format string, level slog.Level) (*slog.Logger, error) {
	var handler slog.Handler
	switch format {
	case "text":
		handler = slog.NewTextHandler(w, &slog.HandlerOptions{Level: level})
	case "json":
		handler = slog.NewJSONHandler(w, &slog.HandlerOptions{Level: level, ReplaceAttr: escapeWhatJSONKeeps})
	default:
		return nil, fmt.Errorf("there is no log format %q; use text or json", format)
	}
	return slog.New(bounded{handler, &budgets{out: slog.New(handler), kinds: map[string]*budget{}}}), nil
}

// escapeWhatJSONKeeps quotes text with a character that JSON passes and a terminal acts on or hides.
func escapeWhatJSONKeeps(_ []string, attr slog.Attr) slog.Attr {
	if attr.Value.Kind() == slog.KindString {
		for _, r := range attr.Value.String() {
			if r > '~' && policy.Printable(string(r)) != string(r) {
				return slog.String(attr.Key, policy.Printable(attr.Value.String()))
			}
		}
	}
	return attr
}

type bounded struct {
	slog.Handler
	budgets *budgets
}

func (b bounded) Handle(ctx context.Context, record slog.Record) error {
	if !b.budgets.allow(record.Message) {
		return nil
	}
	return b.Handler.Handle(ctx, record)
}

func (b bounded) WithAttrs(attrs []slog.Attr) slog.Handler {
	return bounded{b.Handler.WithAttrs(attrs), b.budgets}
}

func (b bounded) WithGroup(name string) slog.Handler {
	return bounded{b.Handler.WithGroup(name), b.budgets}
}

type budgets struct {
	out   *slog.Logger
	mutex sync.Mutex
	kinds map[string]*budget
}

type budget struct {
	*rate.Limiter
	suppressed int
}

func (b *budgets) allow(kind string) bool {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if b.kinds[kind] == nil && len(b.kinds) >= maxKinds {
		kind = "other"
	}
	own := b.kinds[kind]
	if own == nil {
		own = &budget{Limiter: rate.NewLimiter(rate.Every(recordInterval), recordBurst)}
		b.kinds[kind] = own
	}
	if own.Allow() {
		return true
	}
	if own.suppressed++; own.suppressed == 1 {
		time.AfterFunc(summaryDelay, func() {
			b.mutex.Lock()
			defer b.mutex.Unlock()
			b.out.Warn("suppressed", "event", kind, "count", own.suppressed)
			own.suppressed = 0
		})
	}
	return false
}
