package cli_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/test/weirtest"
)

func TestAttachSaysWhichPolicyItChose(t *testing.T) {
	h := newHost(t)
	expect(t, h.Run("attach", "host0"), 0, "built-in policy", policy.BuiltinText, "host0: attached in native mode")
	h.configure("policy.yaml", burstOf(3))
	expect(t, h.Run("attach", "host0"), 0, "keeping the running policy: built-in")
	h.expectThrough(visitor, 10)

	path := filepath.Join(h.ConfigDir, "policy.yaml")
	expect(t, h.Run("apply"), 0, "applied "+path)
	h.expectThrough(visitor, 3)
	h.Must("detach")
	expect(t, h.Run("attach", "host0"), 0, "using "+path)
	h.expectThrough(visitor, 3)

	h.Must("detach")
	kerneltest.Must(t, os.Remove(path))
	kerneltest.Must(t, os.Symlink("gone.yaml", path))
	expect(t, h.Run("attach", "host0"), 1, "cannot read the policy")
}

func TestRepeatingAttachKeepsBucketsAndCounters(t *testing.T) {
	h := newHost(t)
	line := []string{"attach", "host0", "--rate", "1/hour", "--burst", "4"}
	expect(t, h.Run(line...), 0, "no rule has a total")
	h.expectThrough(attacker, 4)
	h.Must(line...)
	h.Must("attach", "host0", "--mode", "generic")
	h.expectThrough(attacker, 0)
	status := h.Status()
	if status.Passed.Packets != 4 || status.Dropped.Packets != 16 || status.Dropped.Bytes != 16*64 || status.Interfaces[0].Mode != "generic" {
		t.Errorf("got %+v on %+v", status.Totals, status.Interfaces)
	}

	h.Must("detach")
	expect(t, h.Run("detach"), 0, "not attached")
	expect(t, h.Run("detach", "host0"), 0, "was not attached")
	h.expectThrough(attacker, 10)
}

func TestAttachDoesNotChangeOtherInterfaces(t *testing.T) {
	h := attachedHost(t, burstOf(3))
	h.addInterface()
	before := h.fingerprint()
	expect(t, h.Run("attach", "host1", "--rate", "5/s"), 1, "host0", "weir apply")
	expect(t, h.Run("attach", "host1", "--observe"), 1, "host0", "weir apply --observe")
	if after := h.fingerprint(); after != before {
		t.Errorf("the state went from %s to %s", before, after)
	}
	h.Must("attach", "host1", "-f", h.file("# the same\n"+burstOf(3)))
	h.Must("attach", "host0", "host1", "-f", h.file(burstOf(5)))
	h.Must("detach", "host1")
	h.expectThrough(attacker, 5)
}

func TestObserveStaysOnUntilEnforce(t *testing.T) {
	h := attachedHost(t, burstOf(3), "--observe")
	h.configure("policy.yaml", passAll)
	expect(t, h.Run("apply", "-f", h.file(burstOf(4))), 0, "observing", "--enforce")
	expect(t, h.Run("attach", "host0"), 0, "observing")
	h.expectThrough(attacker, 10)
	if status := h.Status(); !status.Observe || status.WouldDrop.Packets != 6 || status.Dropped.Packets != 0 {
		t.Errorf("observe is %v, with %+v", status.Observe, status.Totals)
	}
	holds(t, h.Must().Stdout, "only observing", "would drop")

	expect(t, h.Run("apply", "--enforce"), 0, "kept the running policy", "enforcing")
	h.expectThrough(visitor, 4)
}

func TestNewLimitsHoldAtOnceAndShowRoundTrips(t *testing.T) {
	h := attachedHost(t, burstOf(3))
	h.expectThrough(attacker, 3)
	text := "allow: [" + visitor + "]\ndeny: [192.0.2.0/24]\nrules: [{name: all, match: {protocol: udp}, per_source: {rate: 1M/s}}]\n" + smallTables
	expect(t, h.Feed(text, "apply", "-f", "-"), 0, "applied standard input", "allow: 0 -> 1 entry")
	h.expectThrough("192.0.2.1", 0)
	h.expectThrough(attacker, 10)

	shown := h.Must("show").Stdout
	holds(t, shown, visitor, "192.0.2.0/24", "1M/s")
	expect(t, h.Feed(shown, "apply", "-f", "-"), 0)
	if again := h.Must("show").Stdout; again != shown {
		t.Errorf("show gave\n%s\nand then\n%s", shown, again)
	}
}

func TestListsLoadWholeOrNotAtAll(t *testing.T) {
	list := weirtest.File(t, "drop.txt", "10.0.0.0/8\n45.1.2.0/24\n")
	h := newHost(t)
	path := h.file(fmt.Sprintf("deny: [{file: %s}]\n%s", list, passAll))
	expect(t, h.Run("attach", "host0", "-f", path), 0, "private", "deny "+list+": 0 -> ")
	h.expectThrough("45.1.2.3", 0)
	h.expectThrough(gateway, 10)

	rewrite := func(text string) { kerneltest.Must(t, os.WriteFile(list, []byte(text), 0o644)) }
	rewrite("45.1.3.0/24\n45.1.4.0/2\n")
	expect(t, h.Run("apply", "-f", path), 1, list+":2", "--force")
	h.expectThrough("45.1.2.3", 0)
	h.expectThrough("45.1.3.3", 10)

	rewrite("45.1.3.0/24\n45.1.5.0/24\n45.1.7.7\n")
	expect(t, h.Run("apply", "-f", path), 0, " -> 3 entries")
	rewrite("45.1.3.0/24\n")
	expect(t, h.Run("apply", "-f", path), 0, "deny "+list+": 3 -> 1 entry")

	// The kernel holds all that the later commands need.
	kerneltest.Must(t, os.Remove(list))
	kerneltest.Must(t, os.Remove(path))
	h.Must("attach", "host0")
	h.expectThrough("45.1.3.3", 0)
	holds(t, h.Must("status").Stdout, "1 denied")
}

func TestEmergencyExitWorksInEachMode(t *testing.T) {
	kerneltest.Program(t, "ip")
	kerneltest.Program(t, "tc")
	h := newHost(t)
	for _, mode := range []string{"native", "generic", "tc"} {
		attach := h.Must("attach", "host0", "--mode", mode, "-f", h.file(burstOf(3)))
		exit := regexp.MustCompile(`emergency exit.*?: (.*)`).FindStringSubmatch(attach.Stderr)
		if exit == nil {
			t.Fatalf("no emergency exit in %s", attach)
		}
		holds(t, h.Must("status", "--sample", "0").Stdout, exit[1], "host0 ("+mode+")")
		h.expectThrough(attacker, 3)
		expect(t, h.shell(exit[1]), 0)
		h.expectThrough(attacker, 10)
		holds(t, h.Must().Stdout, "not attached")
	}
}

func TestFallbackIsVisible(t *testing.T) {
	h := newHost(t)
	kerneltest.Must(t, h.pair.Host.Netlink.LinkAdd(&netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "br0"}}))
	expect(t, h.Run("attach", "br0", "--mode", "native", "-f", h.file(passAll)), 1, "br0", "native")
	expect(t, h.Run("attach", "br0", "-f", h.file(passAll)), 0, "warning: br0", "slower")
}

func TestUnderIPNetnsExec(t *testing.T) {
	kerneltest.Program(t, "ip")
	h := newHost(t)
	// A private /run keeps the namespace's name from the machine, and ends it with the test.
	cmd := h.Program(kerneltest.Program(t, "unshare"), "--mount", "sh", "-ec", `
		mount -t tmpfs tmpfs /run
		ip netns add inner
		ip -n inner link add name left type veth peer name right
		weir() { ip netns exec inner "$0" "$@"; }
		weir attach left right --rate 1000/s --burst 2000
		weir apply --rate 70/s
		weir ban 203.0.113.9
		weir bans
		weir status
		weir detach
		weir status --json`, weirtest.Binary(t))
	result := h.Finish(cmd)
	expect(t, result, 0, "left: detached", "right: detached", "1 ban ended too")
	holds(t, result.Stdout, "203.0.113.9", "left (native)", "per_source 70/s", "(not saved)", `"attached": false`)
}
