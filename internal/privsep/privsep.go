// Package privsep runs the parts of weir that face the network in child processes that have no
// privileges, no environment and no way to gain any, and that end when their parent does.
package privsep

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// Command is the hidden weir command that a child runs. Its first argument is the child's role.
const Command = "serve-child"

const (
	nobody   = 65534
	parentFD = 3
)

// Child is a running child.
type Child struct {
	// Conn leads to the connection that [Enter] returns in the child.
	net.Conn

	process *os.Process
	ended   chan struct{}
	err     error
}

// Start runs this program again as [Command], and hands it the files.
func Start(args []string, stderr io.Writer, files ...*os.File) (*Child, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	ours, theirs := os.NewFile(uintptr(fds[0]), "child"), os.NewFile(uintptr(fds[1]), "parent")
	defer ours.Close()
	defer theirs.Close()
	conn, err := net.FileConn(ours)
	if err != nil {
		return nil, err
	}

	cmd := &exec.Cmd{
		Path:        "/proc/self/exe", // the same program even after an upgrade has replaced its file
		Args:        append([]string{"weir", Command}, args...),
		Env:         []string{},
		Dir:         "/",
		Stderr:      struct{ io.Writer }{stderr}, // a pipe, never the operator's terminal
		ExtraFiles:  append([]*os.File{theirs}, files...),
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	if _, err = cmd.StdinPipe(); err == nil {
		err = startConfined(cmd)
	}
	if err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("start the unprivileged process: %w", err)
	}
	child := &Child{Conn: conn, process: cmd.Process, ended: make(chan struct{})}
	go func() {
		child.err = cmd.Wait()
		close(child.ended)
	}()
	return child, nil
}

// startConfined starts cmd from a thread of its own, whose restrictions every thread of the child
// inherits. The thread stays locked, so it ends with its goroutine.
func startConfined(cmd *exec.Cmd) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
		if err == nil && os.Geteuid() != 0 { // root's child needs its capabilities to leave root
			err = unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &new([2]unix.CapUserData)[0])
		}
		if err == nil {
			err = cmd.Start()
		}
		result <- err
	}()
	return <-result
}

// Ended is closed once the child has ended.
func (c *Child) Ended() <-chan struct{} { return c.ended }

// Stop ends the child, waits for it, and returns how it ended.
func (c *Child) Stop() error {
	_ = c.Close()
	_ = c.process.Kill() // it may have ended already
	<-c.ended
	return c.err
}

// Enter is the first thing that a child does. It takes a name for ps, gives up every privilege, and
// returns its connection to the parent.
//
// The child leaves root itself, after it has been loaded, so that the program's file may be root's
// alone and other processes of the same user never get to trace it.
func Enter(name string) (net.Conn, error) {
	_ = os.WriteFile("/proc/self/comm", []byte(name), 0) // a convenience only
	if os.Geteuid() == 0 {
		if err := errors.Join(syscall.Setgroups(nil), syscall.Setgid(nobody), syscall.Setuid(nobody)); err != nil {
			return nil, fmt.Errorf("become user %d, which takes CAP_SETUID and CAP_SETGID: %w", nobody, err)
		}
	}
	var held [2]unix.CapUserData
	err := errors.Join(
		unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0),
		unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &held[0]))
	if err != nil {
		return nil, err
	}
	if held[0].Permitted|held[1].Permitted != 0 {
		return nil, errors.New("capabilities outlasted the change of user; remove the service's SecureBits")
	}

	// The kernel's parent-death signal would follow a thread, and not survive the change of user.
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(0)
	}()
	parent := os.NewFile(parentFD, "parent")
	defer parent.Close()
	return net.FileConn(parent)
}

// File returns, in a child, the n-th file that [Start] was given.
func File(n int) *os.File {
	return os.NewFile(uintptr(parentFD+1+n), fmt.Sprint("/proc/self/fd/", parentFD+1+n))
}
