// Package rig runs the limiter in a testbed namespace through pkg/loader, for tests on real devices.
package rig

import (
	"slices"
	"strings"
	"testing"

	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

// Modes lists every place where the limiter can run.
var Modes = []loader.Mode{loader.Native, loader.Generic, loader.TC}

// Config parses a policy file.
func Config(tb testing.TB, text string) loader.Config {
	tb.Helper()
	parsed, _, err := policy.Parse("policy", []byte(text), policy.Options{})
	kerneltest.Must(tb, err)
	return loader.Config{Policy: parsed, Origin: tb.Name()}
}

// OneRule is a policy whose only rule is named "all" and has the given keys.
func OneRule(keys string) string { return "rules: [{name: all, " + keys + "}]\n" }

// Limiter is the limiter of one namespace. Between calls it holds nothing open.
type Limiter struct {
	// Notes are what attaching had to say.
	Notes []string

	tb        testing.TB
	namespace *testbed.Namespace
}

// Attach protects interfaces with a policy file. The limiter goes with the namespace.
func Attach(tb testing.TB, namespace *testbed.Namespace, mode loader.Mode, text string, interfaces ...string) *Limiter {
	tb.Helper()
	l := &Limiter{tb: tb, namespace: namespace}
	l.Edit(func(e *loader.Editor) (err error) {
		l.Notes, err = e.Attach(interfaces, mode, Config(tb, text))
		return err
	})
	return l
}

// Protect attaches to the host end of a pair.
func Protect(tb testing.TB, pair *testbed.Pair, mode loader.Mode, text string) *Limiter {
	tb.Helper()
	return Attach(tb, pair.Host.Namespace, mode, text, pair.Host.Name)
}

// Edit calls change with an editor of a namespace's limiter.
func Edit(namespace *testbed.Namespace, change func(*loader.Editor) error) error {
	return namespace.Do(func() error {
		editor, err := loader.Edit()
		if err != nil {
			return err
		}
		defer editor.Close()
		return change(editor)
	})
}

// Edit calls change with an editor of its own.
func (l *Limiter) Edit(change func(*loader.Editor) error) {
	l.tb.Helper()
	kerneltest.Must(l.tb, Edit(l.namespace, change))
}

// Apply replaces the policy.
func (l *Limiter) Apply(text string) {
	l.tb.Helper()
	l.Edit(func(e *loader.Editor) error { return e.Apply(Config(l.tb, text)) })
}

// Detach removes the limiter from the interfaces, or from all.
func (l *Limiter) Detach(interfaces ...string) {
	l.tb.Helper()
	l.Edit(func(e *loader.Editor) error {
		_, err := e.Detach(interfaces...)
		return err
	})
}

// Snapshot reads a namespace's limiter.
func Snapshot(namespace *testbed.Namespace) (snapshot *stats.Snapshot, err error) {
	err = namespace.Do(func() error {
		running, err := loader.Open()
		if err != nil {
			return err
		}
		defer running.Close()
		snapshot, err = running.Snapshot()
		return err
	})
	return snapshot, err
}

// Snapshot reads the limiter.
func (l *Limiter) Snapshot() *stats.Snapshot {
	l.tb.Helper()
	snapshot, err := Snapshot(l.namespace)
	kerneltest.Must(l.tb, err)
	return snapshot
}

// Rule reads the counters of one rule.
func (l *Limiter) Rule(name string) stats.Rule {
	l.tb.Helper()
	rules := l.Snapshot().Rules
	i := slices.IndexFunc(rules, func(r stats.Rule) bool { return r.Name == name })
	if i < 0 {
		l.tb.Fatalf("no rule is named %q", name)
	}
	return rules[i]
}

// Packets returns how many packets all rules together have counted for a reason.
func (l *Limiter) Packets(reason stats.Reason) (packets uint64) {
	l.tb.Helper()
	for _, rule := range l.Snapshot().Rules {
		for _, outcome := range rule.Outcomes {
			if outcome.Reason == reason {
				packets += outcome.Packets
			}
		}
	}
	return packets
}

// Run runs a program in a namespace and returns its output.
func Run(tb testing.TB, namespace *testbed.Namespace, program string, args ...string) string {
	tb.Helper()
	out, err := namespace.Command(tb.Context(), kerneltest.Program(tb, program), args...).CombinedOutput()
	if err != nil {
		tb.Fatalf("%s %s: %v\n%s", program, strings.Join(args, " "), err, out)
	}
	return string(out)
}
