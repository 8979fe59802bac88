// Package testbed makes throwaway networks and sends real traffic through them.
//
// Namespaces are anonymous, so they and their devices vanish with the process, however it ends.
// Nothing here touches the caller's own namespace or runs another program. It needs root.
package testbed

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// Namespace is an anonymous network namespace with its loopback up.
type Namespace struct {
	// Netlink manages the namespace's links, addresses and routes, from any goroutine.
	Netlink *netlink.Handle

	handle netns.NsHandle
}

// NewNamespace makes a namespace, which lasts until Close.
func NewNamespace() (*Namespace, error) {
	n := &Namespace{handle: netns.None()}
	err := visit(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() (err error) {
		if n.handle, err = netns.Get(); err != nil {
			return err
		}
		if n.Netlink, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
			return err
		}
		return n.Netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}})
	})
	if err != nil {
		n.Close()
		return nil, fmt.Errorf("make a network namespace: %w", err)
	}
	return n, nil
}

// Close lets the kernel remove the namespace once no socket or process is left in it.
func (n *Namespace) Close() {
	if n.Netlink != nil {
		n.Netlink.Close()
	}
	if n.handle.IsOpen() {
		_ = n.handle.Close() // closing a namespace file cannot fail
	}
}

// FD returns the namespace's file descriptor, as [netlink.NsFd] takes it.
func (n *Namespace) FD() int { return int(n.handle) }

// Do runs f inside the namespace, on the calling goroutine. Sockets that f opens and processes that
// it starts stay there. Goroutines that it starts are outside, and so are /proc/self and /sys.
func (n *Namespace) Do(f func() error) error {
	return visit(func() error { return netns.Set(n.handle) }, f)
}

// visit locks the thread, moves it with enter, runs f and moves it back.
func visit(enter, f func() error) (err error) {
	runtime.LockOSThread()
	home, err := netns.Get()
	if err != nil {
		runtime.UnlockOSThread()
		return err
	}
	defer home.Close()
	if err := enter(); err != nil {
		runtime.UnlockOSThread()
		return err
	}
	defer func() {
		// A thread that cannot return stays locked, so no other goroutine ever runs on it.
		if stuck := netns.Set(home); stuck != nil {
			err = errors.Join(err, fmt.Errorf("leave the namespace: %w", stuck))
			return
		}
		runtime.UnlockOSThread()
	}()
	return f()
}

// Sysctl sets a key below /proc/sys/net, such as "ipv4/ip_forward".
func (n *Namespace) Sysctl(key, value string) error {
	return n.Do(func() error {
		return os.WriteFile(filepath.Join("/proc/sys/net", key), []byte(value), 0o600)
	})
}

// Cmd is an [exec.Cmd] that starts inside a namespace.
type Cmd struct {
	*exec.Cmd

	namespace *Namespace
}

// Command is [exec.CommandContext] inside the namespace. The program is killed if this process dies.
func (n *Namespace) Command(ctx context.Context, name string, args ...string) *Cmd {
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return &Cmd{Cmd: cmd, namespace: n}
}

// Start starts the program.
func (c *Cmd) Start() error { return c.namespace.Do(c.Cmd.Start) }

// Run starts the program and waits for it.
func (c *Cmd) Run() error { return c.namespace.Do(c.Cmd.Run) }

// Output runs the program and returns its standard output.
func (c *Cmd) Output() (out []byte, err error) {
	err = c.namespace.Do(func() error {
		out, err = c.Cmd.Output()
		return err
	})
	return out, err
}

// CombinedOutput runs the program and returns its standard output and error together.
func (c *Cmd) CombinedOutput() ([]byte, error) {
	var out bytes.Buffer
	c.Stdout, c.Stderr = &out, &out
	err := c.Run()
	return out.Bytes(), err
}
