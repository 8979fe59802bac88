package fleet

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

// commandTimeout is long enough for a command to queue behind a reconnection.
const commandTimeout = 10 * time.Second

// ErrNoAgent means that no weir serve --fleet runs in this network namespace.
var ErrNoAgent = errors.New("no weir serve --fleet is running in this network namespace")

// controlPath is where the agent of the calling thread's network namespace takes commands. An abstract
// socket would need no name of its own, but any user could take it first.
func controlPath() (string, error) {
	var namespace unix.Stat_t
	err := unix.Stat("/proc/thread-self/ns/net", &namespace)
	return fmt.Sprintf("/run/weir/fleet-%d.sock", namespace.Ino), err
}

func listenForCommands() (net.Listener, error) {
	path, err := controlPath()
	if err != nil {
		return nil, err
	}
	if other, err := net.Dial("unix", path); err == nil {
		_ = other.Close()
		return nil, errors.New("another weir serve --fleet is running in this network namespace; stop it first")
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, err
	}
	_ = os.Remove(path) // left by one that was killed
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	return listener, os.Chmod(path, 0o600)
}

func (a *Agent) answerCommands() {
	for {
		socket, err := a.control.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(tick)
			continue
		}
		go func() {
			defer socket.Close()
			if trusted(socket.(*net.UnixConn)) { // the umask decided who could connect before the chmod
				_ = serveCalls(socket, &agentService{a})
			}
		}()
	}
}

func trusted(socket *net.UnixConn) (ok bool) {
	raw, err := socket.SyscallConn()
	return err == nil && raw.Control(func(fd uintptr) {
		peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
		ok = err == nil && (peer.Uid == 0 || int(peer.Uid) == os.Geteuid())
	}) == nil && ok
}

type agentService struct{ agent *Agent }

// Status returns the agent's state.
func (s *agentService) Status(_ bool, state *stats.Fleet) error {
	*state = s.agent.Status()
	return nil
}

// Eval runs a script over the agent's connection, so that a command needs no password.
func (s *agentService) Eval(call Call, reply *[][]byte) (err error) {
	*reply, err = s.agent.link.eval(call.Script, call.Args...)
	return err
}

func callAgent(timeout time.Duration) (r *remote, state stats.Fleet, err error) {
	path, err := controlPath()
	if err != nil {
		return nil, state, err
	}
	socket, err := net.DialTimeout("unix", path, timeout)
	if errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ECONNREFUSED) {
		return nil, state, ErrNoAgent
	}
	if err == nil {
		r = newRemote(socket, timeout, func() {})
		if err = r.call("Status", true, &state); err != nil {
			r.close()
		}
	}
	if err != nil {
		return nil, stats.Fleet{}, fmt.Errorf("ask weir serve: %w", err)
	}
	return r, state, nil
}

// Status asks the agent of this network namespace how the policy's fleet rules stand. It returns nil
// if there is neither an agent nor such a rule.
func Status(p *policy.Policy) *stats.Fleet {
	agent, state, err := callAgent(callTimeout)
	if err == nil {
		agent.close()
	} else if !errors.Is(err, ErrNoAgent) {
		state.LastError = err.Error()
	}
	return Describe(state, p)
}

// Describe adds the fleet rules of a policy, which may be nil, to an agent's state, which may be zero.
// It returns nil if there is nothing to tell.
func Describe(state stats.Fleet, p *policy.Policy) *stats.Fleet {
	state.Rules = []stats.FleetRule{}
	for i := 0; p != nil && i < len(p.Rules); i++ {
		if p.Rules[i].Fleet {
			state.Rules = append(state.Rules, stats.FleetRule{Name: p.Rules[i].Name, LocalLimit: !state.Synced})
		}
	}
	if !state.Serving && len(state.Rules) == 0 {
		return nil
	}
	return &state
}

// Client changes a fleet's bans.
type Client struct {
	Name string // of the fleet
	bans banStore
}

// Dial connects to a fleet's store.
func Dial(ctx context.Context, target *Target) (*Client, error) {
	socket, login, err := target.dial(ctx)
	var store conn
	if err == nil {
		store, err = openDirect(socket, login, commandTimeout)
	}
	if err != nil {
		return nil, fmt.Errorf("reach the fleet's store at %s: %w", target, err)
	}
	return &Client{target.options.Name, banStore{store, keyStem(target.options.Name)}}, nil
}

// DialAgent reaches the fleet through the agent of this network namespace, or returns [ErrNoAgent].
func DialAgent() (*Client, error) {
	agent, state, err := callAgent(commandTimeout)
	if err != nil {
		return nil, err
	}
	return &Client{state.Name, banStore{agent, keyStem(state.Name)}}, nil
}

// Close ends the connection.
func (c *Client) Close() { c.bans.store.close() }

// Ban bans prefixes on every host, for a length of time or, given 0, for good. It replaces the fleet's
// earlier bans of the same prefixes.
func (c *Client) Ban(prefixes []netip.Prefix, length time.Duration, reason string) error {
	ban := sharedBan{Reason: new(strings.ToValidUTF8(reason, "?"))}
	if len(*ban.Reason) > MaxReason {
		return fmt.Errorf("the reason has %d bytes, and a fleet's ban has room for %d", len(*ban.Reason), MaxReason)
	}
	if len(prefixes) > loader.MaxBans {
		return loader.ErrTooManyBans
	}
	if length > 0 {
		ban.end = time.Now().Add(length)
	}
	_, err := c.change("ban", prefixes, ban)
	return err
}

// Unban lifts the fleet's bans of exactly these prefixes, and returns for each whether there was one.
func (c *Client) Unban(prefixes []netip.Prefix) ([]bool, error) {
	return c.change("unban", prefixes, sharedBan{})
}

func (c *Client) change(operation string, prefixes []netip.Prefix, ban sharedBan) ([]bool, error) {
	changes := make([]banChange, len(prefixes))
	for i, prefix := range prefixes {
		changes[i] = banChange{prefix, ban}
	}
	changed, err := c.bans.write(operation, changes)
	if err != nil {
		return nil, fmt.Errorf("the store of fleet %s took %d of %d changes: %w; it is safe to repeat the command", c.Name, len(changed), len(changes), err)
	}
	return changed, nil
}
