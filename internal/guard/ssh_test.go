package guard

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
)

// start runs a command until the test ends, and returns the first number that it prints.
func start(t *testing.T, cmd *exec.Cmd) (number int) {
	t.Helper()
	input, err := cmd.StdinPipe()
	must(t, err)
	output, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	t.Cleanup(func() {
		_ = input.Close()
		_ = cmd.Wait()
	})
	_, err = fmt.Fscan(output, &number)
	must(t, err)
	return number
}

// As under sudo, the inner shell has an empty environment.
const clearedShell = `env -i /bin/sh -c 'echo $$; read line'; true`

func wantClient(t *testing.T, pid int, want netip.Addr) {
	t.Helper()
	var got []Peer
	for range 200 {
		if got = inRole(SSH, sshClients(nil, pid)); slices.Contains(got, Peer{want, SSH}) {
			return
		}
		time.Sleep(10 * time.Millisecond)
	}
	t.Errorf("got %v, want %s", got, want)
}

func TestClientInAnAncestorsEnvironment(t *testing.T) {
	for _, variable := range []string{"SSH_CONNECTION=192.0.2.7 50000 192.0.2.1 22", "SSH_CLIENT=::ffff:192.0.2.7 50000 22"} {
		cmd := exec.CommandContext(t.Context(), "sh", "-c", clearedShell)
		cmd.Env = append(os.Environ(), variable)
		wantClient(t, start(t, cmd), netip.MustParseAddr("192.0.2.7"))
	}
}

func TestClientOnTheServersSocket(t *testing.T) {
	pair := kerneltest.Pair(t)
	shell := kerneltest.Program(t, "bash")
	var listener net.Listener
	must(t, pair.Host.Do(func() (err error) {
		listener, err = new(net.ListenConfig).Listen(t.Context(), "tcp", ":22")
		return err
	}))
	defer listener.Close()
	var client net.Conn
	must(t, pair.Client.Do(func() (err error) {
		client, err = new(net.Dialer).DialContext(t.Context(), "tcp", pair.Host.IPv4.String()+":22")
		return err
	}))
	defer client.Close()
	accepted, err := listener.Accept()
	must(t, err)
	defer accepted.Close()
	socket, err := accepted.(*net.TCPConn).File()
	must(t, err)
	defer socket.Close()

	server := filepath.Join(t.TempDir(), "sshd")
	must(t, os.Symlink(shell, server))
	cmd := exec.CommandContext(t.Context(), server, "--norc", "-c", clearedShell)
	cmd.ExtraFiles = []*os.File{socket}
	must(t, pair.Host.Do(func() error {
		wantClient(t, start(t, cmd), pair.Client.IPv4)
		return nil
	}))
}

func TestClientThatReattachedToTmux(t *testing.T) {
	program, socket := kerneltest.Program(t, "tmux"), filepath.Join(t.TempDir(), "s")
	tmux := func(client string, args ...string) *exec.Cmd {
		cmd := exec.CommandContext(t.Context(), program, append([]string{"-S", socket, "-f", os.DevNull}, args...)...)
		cmd.Env = append(os.Environ(), "SSH_CONNECTION="+client+" 50000 192.0.2.1 22")
		return cmd
	}
	output, err := tmux("192.0.2.7", "new-session", "-d", "-P", "-F", "#{pane_pid}", "sleep 30").Output()
	must(t, err)
	defer func() { must(t, tmux("", "kill-server").Run()) }()
	pane, err := strconv.Atoi(strings.TrimSpace(string(output)))
	must(t, err)

	attached := tmux("192.0.2.8", "-C", "attach-session")
	_, err = attached.StdinPipe()
	must(t, err)
	must(t, attached.Start())
	t.Cleanup(func() { _ = attached.Wait() })
	wantClient(t, pane, netip.MustParseAddr("192.0.2.8"))
}
