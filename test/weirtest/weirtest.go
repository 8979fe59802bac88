// Package weirtest runs the real weir binary in a test's network namespace.
//
// A package that uses it needs:
//
//	func TestMain(m *testing.M) { weirtest.Main(m) }
package weirtest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/pkg/stats"
)

var buildDir string

// Main runs a package's tests and then removes the binary.
func Main(m *testing.M) {
	m.Run()
	_ = os.RemoveAll(buildDir) // empty if nothing was built
}

var build = sync.OnceValues(func() (_ string, err error) {
	if path := os.Getenv("WEIR_BINARY"); path != "" {
		return path, nil
	}
	if buildDir, err = os.MkdirTemp("", "weirtest"); err != nil {
		return "", err
	}
	path := filepath.Join(buildDir, "weir")
	cmd := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s", "-o", path, "github.com/weir-xdp/weir/cmd/weir")
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build weir: %w\n%s", err, out)
	}
	return path, os.Chmod(buildDir, 0o755) // some tests run it as another user
})

// Binary returns the path of weir, which is built once, unless WEIR_BINARY names one.
func Binary(tb testing.TB) string {
	tb.Helper()
	path, err := build()
	if err != nil {
		tb.Fatal(err)
	}
	return path
}

// Weir runs commands in one namespace. Its methods are for the test's own goroutine, apart from Command.
type Weir struct {
	// ConfigDir stands for /etc/weir. It starts empty.
	ConfigDir string
	// Env is added to the environment, from which the test's own SSH login is removed.
	Env []string

	tb        testing.TB
	binary    string
	namespace *testbed.Namespace
}

// In returns a runner for a namespace, such as pair.Host.Namespace.
func In(tb testing.TB, namespace *testbed.Namespace) *Weir {
	tb.Helper()
	return &Weir{ConfigDir: tb.TempDir(), tb: tb, binary: Binary(tb), namespace: namespace}
}

// Command returns a weir command that has not started. It is killed when the test ends.
func (w *Weir) Command(args ...string) *testbed.Cmd { return w.Program(w.binary, args...) }

// Program is Command for another program, such as one that starts weir in its turn.
func (w *Weir) Program(name string, args ...string) *testbed.Cmd {
	cmd := w.namespace.Command(w.tb.Context(), name, args...)
	inherited := slices.DeleteFunc(os.Environ(), func(variable string) bool { return strings.HasPrefix(variable, "SSH_") })
	cmd.Env = slices.Concat(inherited, []string{"WEIR_CONFIG_DIR=" + w.ConfigDir}, w.Env)
	return cmd
}

// Result is how a command ended.
type Result struct {
	Stdout, Stderr string
	Status         int // -1 after a signal
}

func (r Result) String() string {
	return fmt.Sprintf("exit status %d\nstdout:\n%s\nstderr:\n%s", r.Status, r.Stdout, r.Stderr)
}

// Finish runs a command to its end, whatever its exit status.
func (w *Weir) Finish(cmd *testbed.Cmd) Result {
	w.tb.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil && !errors.As(err, new(*exec.ExitError)) {
		w.tb.Fatalf("%s: %v", cmd, err)
	}
	return Result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// Run runs weir, whatever its exit status.
func (w *Weir) Run(args ...string) Result {
	w.tb.Helper()
	return w.Feed("", args...)
}

// Feed is Run with text on standard input.
func (w *Weir) Feed(stdin string, args ...string) Result {
	w.tb.Helper()
	cmd := w.Command(args...)
	cmd.Stdin = strings.NewReader(stdin)
	return w.Finish(cmd)
}

// Must runs weir, and ends the test unless it succeeds.
func (w *Weir) Must(args ...string) Result {
	w.tb.Helper()
	result := w.Run(args...)
	if result.Status != 0 {
		w.tb.Fatalf("weir %q: %s", args, result)
	}
	return result
}

// JSON is Must, and decodes standard output into value.
func (w *Weir) JSON(value any, args ...string) {
	w.tb.Helper()
	result := w.Must(args...)
	if err := json.Unmarshal([]byte(result.Stdout), value); err != nil {
		w.tb.Fatalf("weir %q: %v\n%s", args, err, result)
	}
}

// Status returns what weir status reads, without waiting to measure rates.
func (w *Weir) Status() stats.Snapshot {
	w.tb.Helper()
	var snapshot stats.Snapshot
	w.JSON(&snapshot, "status", "--json", "--sample", "0")
	return snapshot
}

// File writes text to a new temporary file, and returns its path.
func File(tb testing.TB, name, text string) string {
	tb.Helper()
	path := filepath.Join(tb.TempDir(), name)
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		tb.Fatal(err)
	}
	return path
}
