package cli_test

import (
	"bytes"
	"crypto/rand"
	"fmt"
	mathrand "math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/cilium/ebpf"

	"github.com/weir-xdp/weir/internal/banstore"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
)

// churn is a host with two interfaces, and the commands that change it.
type churn struct {
	*host
	mark     string // in every policy, to tell this test's BPF objects from others on the machine
	stateDir string
	policies [2]string
}

func newChurn(t *testing.T) *churn {
	c := &churn{host: newHost(t), mark: rand.Text(), stateDir: t.TempDir()}
	c.addInterface()
	for i := range c.policies {
		c.policies[i] = c.file(fmt.Sprintf("rules: [{name: %s, per_source: {rate: 1/hour, burst: %d}}]\n%s", c.mark, 3+i, smallTables))
	}
	return c
}

func (c *churn) attach(mode string) []string {
	return []string{"attach", "host0", "host1", "--mode", mode, "-f", c.policies[0], "--state-dir", c.stateDir}
}

func (c *churn) command(verb string, random *mathrand.Rand) []string {
	switch verb {
	case "attach":
		return c.attach([]string{"auto", "native", "generic", "tc"}[random.IntN(4)])
	case "apply":
		return []string{"apply", "-f", c.policies[random.IntN(2)]}
	case "ban":
		return []string{"ban", fmt.Sprintf("45.0.%d.%d", random.IntN(256), random.IntN(256)), "--state-dir", c.stateDir}
	}
	return []string{verb}
}

// finish checks that the next commands bring any state to a working limiter, and then to nothing.
func (c *churn) finish(acknowledged []string) {
	c.t.Helper()
	c.Must(c.attach("native")...)
	c.expectThrough("192.0.2.200", 3)
	saved, err := banstore.Store{Dir: c.stateDir}.Load()
	kerneltest.Must(c.t, err)
	held := c.bans()
	if len(saved) != len(held) {
		c.t.Errorf("%d bans are saved and %d in force", len(saved), len(held))
	}
	for _, addr := range acknowledged {
		if !slices.ContainsFunc(held, func(ban loader.Ban) bool { return ban.Prefix.Addr() == netip.MustParseAddr(addr) }) {
			c.t.Errorf("the ban of %s succeeded and was lost", addr)
		}
	}
	if c.markedMaps() == 0 {
		c.t.Fatal("the running limiter's manifest was not found, so a leak would not be either")
	}

	c.Must("detach")
	c.expectThrough("192.0.2.200", 10)
	kerneltest.Eventually(c.t, "no BPF object of this test is left", func() bool { return c.markedMaps() == 0 })
	lacks(c.t, c.shell("ip link; tc filter show dev host0 ingress; tc filter show dev host1 ingress").Stdout, "xdp", "bpf")
}

// markedMaps counts this test's manifests. Each program holds one, and all the other maps.
func (c *churn) markedMaps() (count int) {
	for id, err := ebpf.MapGetNextID(0); err == nil; id, err = ebpf.MapGetNextID(id) {
		m, err := ebpf.NewMapFromID(id)
		if err != nil {
			continue // it has just been freed
		}
		if info, err := m.Info(); err == nil && info.Name == "weir_manifest" {
			if page, _ := m.LookupBytes(uint32(0)); bytes.Contains(page, []byte(c.mark)) {
				count++
			}
		}
		kerneltest.Must(c.t, m.Close())
	}
	return count
}

func TestKilledAtRandomMoments(t *testing.T) {
	const wantedKills = 200
	c, random := newChurn(t), mathrand.New(mathrand.NewPCG(1, 2))
	verbs := []string{"attach", "apply", "ban", "detach"}
	// Each verb's window follows how long it takes, so that kills reach its last steps on any machine.
	windows, kills := map[string]time.Duration{}, map[string]int{}
	var acknowledged []string
	attached := false
	for round, total := 0, 0; total < wantedKills; round++ {
		if round == 10*wantedKills {
			t.Fatalf("only these kills landed: %v", kills)
		}
		verb := verbs[round%len(verbs)]
		if !attached && verb != "attach" {
			c.Must(c.attach("auto")...)
			attached = true
		}
		args := c.command(verb, random)
		var output bytes.Buffer
		cmd, began := c.Command(args...), time.Now()
		cmd.Stderr = &output
		kerneltest.Must(t, cmd.Start())
		if window := windows[verb]; window > 0 {
			defer time.AfterFunc(window/4+time.Duration(random.Int64N(int64(window))), func() { _ = cmd.Process.Kill() }).Stop()
		}
		switch err := cmd.Wait(); {
		case err == nil:
			windows[verb] = time.Since(began)
			if verb == "ban" {
				acknowledged = append(acknowledged, args[1])
			}
		case cmd.ProcessState.Sys().(syscall.WaitStatus).Signaled():
			windows[verb] += windows[verb] / 10
			kills[verb]++
			total++
		default:
			t.Fatalf("round %d: weir %q: %v: %s", round, args, err, &output)
		}

		status := c.Status()
		if attached && verb != "detach" && len(status.Interfaces) == 0 {
			t.Fatalf("round %d: weir %q left nothing attached", round, args)
		}
		if attached = len(status.Interfaces) > 0; attached && status.Rules[0].Name != c.mark {
			t.Fatalf("round %d: weir %q left the rules %+v", round, args, status.Rules)
		}
	}
	t.Logf("kills: %v", kills)
	c.finish(acknowledged)
}

func TestCommandsAtOnce(t *testing.T) {
	c := newChurn(t)
	var workers sync.WaitGroup
	var acknowledged []string
	for i, verb := range []string{"attach", "attach", "apply", "ban", "detach", "status", "bans"} {
		workers.Go(func() {
			random := mathrand.New(mathrand.NewPCG(3, uint64(i)))
			for range 8 {
				args := c.command(verb, random)
				output, err := c.Command(args...).CombinedOutput()
				if err != nil && (verb != "apply" || !strings.Contains(string(output), "not attached")) {
					t.Errorf("weir %q: %v: %s", args, err, output)
				} else if verb == "ban" {
					acknowledged = append(acknowledged, args[1])
				}
			}
		})
	}
	workers.Wait()
	c.finish(acknowledged)
}

func TestKilledApplyLeavesNoTrialUnwatched(t *testing.T) {
	h := attachedHost(t, passAll)
	trial := []string{"apply", "-f", h.file(denyVisitor), "--confirm", "1h"}
	began := time.Now()
	h.Must(trial...)
	whole := time.Since(began)
	const steps = 10
	for step := range steps {
		h.Must("apply", "-f", h.file(passAll))
		for _, pid := range watchers(h) {
			_ = syscall.Kill(pid, syscall.SIGKILL) // it may have ended by itself
		}
		kerneltest.Eventually(t, "the earlier watchers have gone", func() bool { return len(watchers(h)) == 0 })
		cmd := h.Command(trial...)
		kerneltest.Must(t, cmd.Start())
		time.Sleep(whole * time.Duration(step+3) / steps)
		_ = cmd.Process.Kill() // it may have finished
		_ = cmd.Wait()
		if !h.Status().ConfirmBy.IsZero() && len(watchers(h)) == 0 {
			t.Errorf("a kill at step %d left a trial with no watcher", step)
		}
	}
	h.Must("detach")
	awaitEndOfTrial(h)
}

func TestInterruptEndsTheDemo(t *testing.T) {
	h := newHost(t)
	before := h.fingerprint()
	var messages bytes.Buffer
	cmd := h.Command("demo")
	cmd.Stderr = &messages
	output, err := cmd.StdoutPipe()
	kerneltest.Must(t, err)
	kerneltest.Must(t, cmd.Start())
	_, err = output.Read(make([]byte, 1))
	kerneltest.Must(t, err)
	kerneltest.Must(t, cmd.Process.Signal(syscall.SIGINT))
	if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 1 || h.fingerprint() != before {
		t.Errorf("the demo ended with %v, and the state is %s", err, h.fingerprint())
	}
	holds(t, messages.String(), "interrupted")
}

func TestInterruptEndsACommandThatWaitsForInput(t *testing.T) {
	h := attachedHost(t, passAll)
	cmd := h.Command("ban", "-")
	input, err := cmd.StdinPipe()
	kerneltest.Must(t, err)
	kerneltest.Must(t, cmd.Start())
	_, err = input.Write([]byte(addresses(20_000))) // more than a pipe holds, so weir is reading
	kerneltest.Must(t, err)
	kerneltest.Must(t, cmd.Process.Signal(syscall.SIGTERM))
	defer time.AfterFunc(20*time.Second, func() { _ = input.Close() }).Stop()
	if err := cmd.Wait(); err == nil || h.Status().Bans != 0 {
		t.Errorf("ban ended with %v, and left %d bans", err, h.Status().Bans)
	}
}
