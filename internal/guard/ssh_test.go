package guard

import (
	"fmt"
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
	kerneltest.Must(t, err)
	output, err := cmd.StdoutPipe()
	kerneltest.Must(t, err)
	kerneltest.Must(t, cmd.Start())
	t.Cleanup(func() {
		_ = input.Close()
		_ = cmd.Wait()
	})
	_, err = fmt.Fscan(output, &number)
	kerneltest.Must(t, err)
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

func TestClientOfARealServer(t *testing.T) {
	pair, key := kerneltest.Pair(t), filepath.Join(t.TempDir(), "key")
	sshd, ssh := kerneltest.Program(t, "sshd"), kerneltest.Program(t, "ssh")
	kerneltest.Must(t, exec.CommandContext(t.Context(), "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key).Run())
	kerneltest.Must(t, os.MkdirAll("/run/sshd", 0o755)) // sshd will not start without it
	server := pair.Host.Command(t.Context(), sshd, "-D", "-f", os.DevNull, "-h", key,
		"-oAuthorizedKeysFile="+key+".pub", "-oStrictModes=no", "-oPidFile=none")
	kerneltest.Must(t, server.Start())
	t.Cleanup(func() { _ = server.Wait() })

	// With exec, no process keeps SSH_CONNECTION, and only the server's socket tells.
	for _, command := range []string{clearedShell, "exec " + clearedShell} {
		for _, family := range [][2]netip.Addr{{pair.Host.IPv4, pair.Client.IPv4}, {pair.Host.IPv6, pair.Client.IPv6}} {
			kerneltest.Must(t, pair.Client.Do(func() error {
				login := exec.CommandContext(t.Context(), ssh, "-F", os.DevNull, "-i", key, "-oBatchMode=yes", "-oConnectionAttempts=10",
					"-oIdentityAgent=none", "-oStrictHostKeyChecking=no", "-oUserKnownHostsFile="+os.DevNull, "root@"+family[0].String(), command)
				wantClient(t, start(t, login), family[1])
				return nil
			}))
		}
	}
}

func TestClientThatReattachedToTmux(t *testing.T) {
	program, socket := kerneltest.Program(t, "tmux"), filepath.Join(t.TempDir(), "s")
	tmux := func(client string, args ...string) *exec.Cmd {
		cmd := exec.CommandContext(t.Context(), program, append([]string{"-S", socket, "-f", os.DevNull}, args...)...)
		cmd.Env = append(os.Environ(), "SSH_CONNECTION="+client+" 50000 192.0.2.1 22")
		return cmd
	}
	output, err := tmux("192.0.2.7", "new-session", "-d", "-P", "-F", "#{pane_pid}", "sleep 30").Output()
	kerneltest.Must(t, err)
	defer func() { kerneltest.Must(t, tmux("", "kill-server").Run()) }()
	pane, err := strconv.Atoi(strings.TrimSpace(string(output)))
	kerneltest.Must(t, err)

	attached := tmux("192.0.2.8", "-C", "attach-session")
	_, err = attached.StdinPipe()
	kerneltest.Must(t, err)
	kerneltest.Must(t, attached.Start())
	t.Cleanup(func() { _ = attached.Wait() })
	wantClient(t, pane, netip.MustParseAddr("192.0.2.8"))
}
