package cli_test

import (
	"bufio"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/test/weirtest"
)

const denyVisitor = "deny: [" + visitor + "]\n" + passAll

// watchers returns the processes that apply --confirm has started in the host's namespace.
func watchers(h *host) []int {
	var namespace unix.Stat_t
	kerneltest.Must(h.t, unix.Fstat(h.pair.Host.FD(), &namespace))
	all, err := procfs.AllProcs()
	kerneltest.Must(h.t, err)
	var pids []int
	for _, process := range all {
		var theirs unix.Stat_t
		if unix.Stat(fmt.Sprintf("/proc/%d/ns/net", process.PID), &theirs) != nil || theirs.Ino != namespace.Ino {
			continue
		}
		if line, _ := process.CmdLine(); slices.Contains(line, "watch-trial") {
			pids = append(pids, process.PID)
		}
	}
	return pids
}

func signalWatcher(h *host, signal syscall.Signal) {
	h.t.Helper()
	pids := watchers(h)
	if len(pids) != 1 {
		h.t.Fatalf("the watchers are %v, want one", pids)
	}
	kerneltest.Must(h.t, syscall.Kill(pids[0], signal))
}

func awaitEndOfTrial(h *host) {
	h.t.Helper()
	kerneltest.Eventually(h.t, "the trial and its watcher have ended", func() bool { return h.Status().ConfirmBy.IsZero() && len(watchers(h)) == 0 })
}

func TestConfirmKeepsThePolicy(t *testing.T) {
	h := attachedHost(t, passAll)
	expect(t, h.Run("confirm"), 1, "no policy is waiting")
	expect(t, h.Run("apply", "-f", h.file(denyVisitor), "--confirm", "2m"), 0, "rolls back in 2m", "weir confirm")
	holds(t, h.Must("status").Stdout, "on trial")
	expect(t, h.Run("attach", "host0", "--state-dir", t.TempDir()), 1, "weir confirm first")
	expect(t, h.Run("attach", "host0"), 0, "still on trial")
	expect(t, h.Run("confirm"), 0, "confirmed")
	awaitEndOfTrial(h)
	h.expectThrough(visitor, 0)
}

// openTerminal returns the two ends of a pseudo-terminal.
func openTerminal(t *testing.T) (outer, inner *os.File) {
	t.Helper()
	outer, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	kerneltest.Must(t, err)
	t.Cleanup(func() { outer.Close() })
	kerneltest.Must(t, unix.IoctlSetPointerInt(int(outer.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(outer.Fd()), unix.TIOCGPTN)
	kerneltest.Must(t, err)
	inner, err = os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	kerneltest.Must(t, err)
	t.Cleanup(func() { inner.Close() })
	return outer, inner
}

func TestRollBackAfterTheTerminalHasGone(t *testing.T) {
	path := weirtest.File(t, "old.txt", "45.1.2.3\n")
	h := attachedHost(t, "deny: [{file: "+path+"}]\n"+passAll)
	kerneltest.Must(t, os.Remove(path)) // the way back needs no file

	outer, inner := openTerminal(t)
	login := h.Program("sh", "-c", `"$0" apply -f "$1" --confirm 2s; echo finished; sleep 60`, weirtest.Binary(t), h.file(denyVisitor))
	login.Stdin, login.Stdout, login.Stderr = inner, inner, inner
	login.SysProcAttr.Setsid, login.SysProcAttr.Setctty = true, true
	kerneltest.Must(t, login.Start())
	var screen string
	for lines := bufio.NewScanner(outer); !strings.Contains(screen, "finished") && lines.Scan(); {
		screen += lines.Text() + "\n"
	}
	holds(t, screen, "rolls back in 2s")
	kerneltest.Must(t, outer.Close())
	_ = syscall.Kill(-login.Process.Pid, syscall.SIGKILL) // the hangup may have ended them all
	_ = login.Wait()                                      // it was killed

	awaitEndOfTrial(h)
	h.expectThrough(visitor, 10)
	h.expectThrough("45.1.2.3", 0)
	expect(t, h.Run("confirm"), 1, "rolled back")
}

func TestWatcherIgnoresHangupAndRollsBackWhenStopped(t *testing.T) {
	h := attachedHost(t, passAll)
	h.Must("apply", "-f", h.file(denyVisitor), "--confirm", "1h")
	signalWatcher(h, syscall.SIGHUP)
	h.expectThrough(visitor, 0)
	signalWatcher(h, syscall.SIGTERM)
	awaitEndOfTrial(h)
	h.expectThrough(visitor, 10)
}

func TestAttachDuringATrialStartsItsOwnWatcher(t *testing.T) {
	h := attachedHost(t, passAll)
	h.Must("apply", "-f", h.file(denyVisitor), "--confirm", "1h")
	signalWatcher(h, syscall.SIGKILL)
	kerneltest.Eventually(t, "the watcher has gone", func() bool { return len(watchers(h)) == 0 })
	h.Must("attach", "host0")
	signalWatcher(h, syscall.SIGTERM)
	awaitEndOfTrial(h)
	h.expectThrough(visitor, 10)
}

func TestNextChangeRollsBackWhenTheWatcherWasKilled(t *testing.T) {
	h := attachedHost(t, passAll)
	h.Must("apply", "-f", h.file(denyVisitor), "--confirm", "2s")
	signalWatcher(h, syscall.SIGKILL)
	time.Sleep(time.Until(h.Status().ConfirmBy))
	holds(t, h.Must("status").Stdout, "was due to roll back")
	h.expectThrough(visitor, 0)
	expect(t, h.Run("ban", attacker), 0, "rolled back")
	h.expectThrough(visitor, 10)
}
