// Package fleettest runs a real redis-server for a test.
package fleettest

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gomodule/redigo/redis"

	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
)

// Redis is a server that keeps nothing on disk. It listens on port 6379 in a namespace of its own,
// and on a Unix socket that only root can open.
type Redis struct {
	*testbed.Namespace

	Socket string

	tb   testing.TB
	args []string
	cmd  *testbed.Cmd
}

// StartRedis starts a server, with more arguments for redis-server, and stops it when the test ends.
func StartRedis(tb testing.TB, args ...string) *Redis {
	tb.Helper()
	namespace := kerneltest.Namespace(tb)
	dir, err := os.MkdirTemp("", "redis") //nolint:usetesting // a test's own directory may be too long for a socket
	if err != nil {
		tb.Fatal(err)
	}
	r := &Redis{Namespace: namespace, Socket: filepath.Join(dir, "socket"), tb: tb}
	r.args = append([]string{"--unixsocket", r.Socket, "--dir", dir, "--save", "", "--protected-mode", "no"}, args...)
	tb.Cleanup(func() {
		r.Kill()
		_ = os.RemoveAll(dir)
	})
	r.Start()
	return r
}

// Start starts the server again, empty.
func (r *Redis) Start() {
	r.tb.Helper()
	r.cmd = r.Command(r.tb.Context(), kerneltest.Program(r.tb, "redis-server"), r.args...)
	if err := r.cmd.Start(); err != nil {
		r.tb.Fatal(err)
	}
	for deadline := time.Now().Add(20 * time.Second); ; time.Sleep(5 * time.Millisecond) {
		conn, err := redis.Dial("unix", r.Socket)
		if err == nil {
			_ = conn.Close()
			return
		}
		if time.Now().After(deadline) {
			r.tb.Fatalf("redis-server did not start: %v", err)
		}
	}
}

// Kill ends the server at once.
func (r *Redis) Kill() {
	if r.cmd != nil && r.cmd.Process != nil {
		_ = r.cmd.Process.Kill()
		_ = r.cmd.Wait()
	}
}

// Signal sends the server a signal, such as SIGSTOP.
func (r *Redis) Signal(signal syscall.Signal) {
	r.tb.Helper()
	if err := r.cmd.Process.Signal(signal); err != nil {
		r.tb.Fatal(err)
	}
}

// Do runs one command.
func (r *Redis) Do(command string, args ...any) any {
	r.tb.Helper()
	conn, err := redis.Dial("unix", r.Socket)
	if err != nil {
		r.tb.Fatal(err)
	}
	defer conn.Close()
	reply, err := conn.Do(command, args...)
	if err != nil {
		r.tb.Fatalf("%s: %v", command, err)
	}
	return reply
}

// Keys returns the keys that match a pattern.
func (r *Redis) Keys(pattern string) []string {
	r.tb.Helper()
	keys, _ := redis.Strings(r.Do("KEYS", pattern), nil)
	return keys
}

// Meter returns a function that gives the server's CPU time and network bytes since this call.
func (r *Redis) Meter() func() (cpu time.Duration, bytes float64) {
	read := func() (seconds, bytes float64) {
		info, _ := redis.String(r.Do("INFO", "cpu", "stats"), nil)
		for line := range strings.Lines(info) {
			name, text, _ := strings.Cut(strings.TrimSpace(line), ":")
			switch value, _ := strconv.ParseFloat(text, 64); name {
			case "used_cpu_sys", "used_cpu_user":
				seconds += value
			case "total_net_input_bytes", "total_net_output_bytes":
				bytes += value
			}
		}
		return seconds, bytes
	}
	secondsBefore, bytesBefore := read()
	return func() (time.Duration, float64) {
		seconds, bytes := read()
		return time.Duration((seconds - secondsBefore) * float64(time.Second)), bytes - bytesBefore
	}
}
