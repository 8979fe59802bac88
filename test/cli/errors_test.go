package cli_test

import (
	"encoding/binary"
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"

	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/test/weirtest"
)

func TestWrongUsageExitsWith2(t *testing.T) {
	h := attachedHost(t, passAll)
	before := h.fingerprint()
	for line, phrase := range map[string]string{
		"atach":                                  "attach",
		"--bogus":                                "unknown flag",
		"help bogus":                             "bogus",
		"completion bogus":                       "bogus",
		"attach":                                 "name an interface",
		"attach host0 --rate":                    "needs an argument",
		"attach host0 --rate 100":                "write 100/s or 100/min",
		"attach host0 --rate=":                   "empty",
		"attach host0 --file=":                   "empty",
		"attach host0 --burst 5":                 "needs --rate",
		"attach host0 --rate 5/s --burst 0":      "burst",
		"attach host0 --rate 5/s -f policy.yaml": "use one",
		"attach host0 --mode fast":               "auto, native, generic or tc",
		"apply policy.yaml":                      "-f",
		"apply --rate 100Mb/s":                   "100Mb/s",
		"apply --observe --enforce":              "opposites",
		"apply --rate 5/s --confirm 60":          "no unit",
		"apply --rate 5/s --confirm 0s":          "--confirm",
		"status host0":                           "no arguments",
		"status --sample -1s":                    "negative",
		"ban":                                    "name an address",
		"ban 192.0.2.1 192.0.2":                  "not an address",
		"ban 192.0.2.1 --for=":                   "--for",
		"ban 192.0.2.1 --reason " + strings.Repeat("x", 256): "shorten",
		"unban example.com": "not an address",
	} {
		result := h.Run(strings.Fields(line)...)
		expect(t, result, 2, phrase, "--help")
		if result.Stdout != "" {
			t.Errorf("weir %s printed data: %s", line, result)
		}
	}
	if after := h.fingerprint(); after != before {
		t.Errorf("the state went from %s to %s", before, after)
	}
	holds(t, h.Must("--version").Stdout, "weir ")
}

func asNobody(h *host, stdin string, args ...string) weirtest.Result {
	cmd := h.Command(args...)
	cmd.Stdin, cmd.Dir = strings.NewReader(stdin), "/"
	cmd.SysProcAttr.Credential = &syscall.Credential{Uid: 65534, Gid: 65534}
	return h.Finish(cmd)
}

func TestFailuresGiveOneMessageAndChangeNothing(t *testing.T) {
	setarch := kerneltest.Program(t, "setarch")
	for _, attached := range []bool{false, true} {
		h := newHost(t)
		if attached {
			h.Must("attach", "host0", "-f", h.file(passAll))
		}
		before := h.fingerprint()
		// This personality makes the real kernel report a 2.6 version.
		oldKernel := h.Program(setarch, "--uname-2.6", weirtest.Binary(t), "attach", "host0", "--rate", "5/s")
		for _, failure := range []struct {
			result weirtest.Result
			phrase string
		}{
			{asNobody(h, "", "attach", "host0", "--rate", "5/s"), "needs root; run it with sudo"},
			{asNobody(h, "", "apply"), "sudo"},
			{asNobody(h, "", "ban", attacker), "sudo"},
			{asNobody(h, "", "detach"), "sudo"},
			{asNobody(h, "", "status"), "sudo"},
			{h.Run("attach", "host0", "eth9", "--rate", "5/s"), "eth9: no such interface"},
			{h.Run("attach", "eth9", "--rate", "5/s"), "eth9: no such interface"},
			{h.Run("detach", "host0", "eth9"), "eth9: no such interface"},
			{h.Finish(oldKernel), "the kernel is too old"},
			{h.Run("attach", "host0", "-f", "/no/such.yaml"), "no such file"},
			{h.Run("attach", "host0", "-f", h.file("rules: [{name: a, per_source: {rate: 100}}]")), "policy.yaml:1:38: "},
			{h.Feed("", "apply", "-f", "-"), "empty"},
			{h.Run("apply"), "give --rate or -f"},
		} {
			expect(t, failure.result, 1, failure.phrase)
			if strings.Count(failure.result.Stderr, "\n") != 1 || failure.result.Stdout != "" {
				t.Errorf("want one line and no data, got %s", failure.result)
			}
		}
		if after := h.fingerprint(); after != before {
			t.Errorf("the state went from %s to %s", before, after)
		}
	}
}

func TestCheckNeedsNoRootAndGivesEveryMistake(t *testing.T) {
	h := newHost(t)
	good := asNobody(h, "rules: [{name: all, per_source: {rate: 5/s}}, {name: late, match: {port: 53}}]", "check", "-f", "-")
	expect(t, good, 0, "late", "never", "no rule has a total", "is valid")
	holds(t, good.Stdout, "5/s")

	bad := "rules:\n  - {name: a, per_sorce: {rate: 5/s}}\n  - {name: b, per_source: {bandwidth: 100Mb/s}}\n"
	expect(t, asNobody(h, bad, "check", "-f", "-"), 1, "standard input:2:15: ", "per_source", "standard input:3:39: ", "Mbit")
}

func TestAnotherToolsProgramIsLeftAlone(t *testing.T) {
	h := newHost(t)
	const xdpPass = 2
	other, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Name: "other_tool", Type: ebpf.XDP, License: "MIT", Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, xdpPass), asm.Return()},
	})
	kerneltest.Must(t, err)
	defer other.Close()
	link, err := h.pair.Host.Link()
	kerneltest.Must(t, err)
	kerneltest.Must(t, h.pair.Host.Do(func() error { return netlink.LinkSetXdpFd(link, other.FD()) }))
	before := h.fingerprint()

	expect(t, h.Run("attach", "host0", "--mode", "native"), 1, "other_tool", "--mode tc")
	holds(t, h.Must("doctor", "host0").Stdout, "other_tool", "tc expected")
	if after := h.fingerprint(); after != before {
		t.Errorf("a refusal took the state from %s to %s", before, after)
	}
	expect(t, h.Run("attach", "host0", "-f", h.file(burstOf(3))), 0, "other_tool", "attached in tc mode")
	h.expectThrough(attacker, 3)
	h.Must("detach")
	if after := h.fingerprint(); after != before {
		t.Errorf("attach and detach took the state from %s to %s", before, after)
	}
}

// mapsOnHost0 opens the maps of host0's XDP program, by name.
func mapsOnHost0(h *host) map[string]*ebpf.Map {
	link, err := h.pair.Host.Link()
	kerneltest.Must(h.t, err)
	program, err := ebpf.NewProgramFromID(ebpf.ProgramID(link.Attrs().Xdp.ProgId))
	kerneltest.Must(h.t, err)
	defer program.Close()
	info, err := program.Info()
	kerneltest.Must(h.t, err)
	ids, _ := info.MapIDs()
	maps := map[string]*ebpf.Map{}
	for _, id := range ids {
		m, err := ebpf.NewMapFromID(id)
		kerneltest.Must(h.t, err)
		h.t.Cleanup(func() { m.Close() })
		about, err := m.Info()
		kerneltest.Must(h.t, err)
		maps[about.Name] = m
	}
	return maps
}

func TestNewerStateFormatSaysSoAndCanBeDetached(t *testing.T) {
	h := newHost(t)
	h.addInterface()
	h.Must("attach", "host0", "host1", "-f", h.file(burstOf(3)))
	manifest := mapsOnHost0(h)["weir_manifest"]
	page, err := manifest.LookupBytes(uint32(0))
	kerneltest.Must(t, err)
	newer := binary.LittleEndian.Uint32(page) + 1
	binary.LittleEndian.PutUint32(page, newer)
	kerneltest.Must(t, manifest.Put(uint32(0), page))

	for _, line := range []string{"status", "show", "bans", "confirm", "attach host0", "apply --rate 5/s", "ban " + attacker, "unban " + attacker} {
		expect(t, h.Run(strings.Fields(line)...), 1, "newer weir", fmt.Sprint("state format ", newer), "weir detach")
	}
	h.expectThrough(attacker, 3)
	expect(t, h.Run("detach", "host1"), 0, "host1: detached")
	expect(t, h.Run("detach"), 0, "host0: detached")
	h.expectThrough(attacker, 10)
}

func TestDoctorChangesNothingAndFailsWithoutRoot(t *testing.T) {
	h := newHost(t)
	before := h.fingerprint()
	holds(t, h.Must("doctor").Stdout, "supported", "host0", "veth driver, MTU 1500", "native expected")
	expect(t, h.Run("doctor", "eth9"), 1, "no such interface")
	unprivileged := asNobody(h, "", "doctor", "host0")
	expect(t, unprivileged, 1, "sudo")
	holds(t, unprivileged.Stdout, "CAP_NET_ADMIN", "host0")
	if after := h.fingerprint(); after != before {
		t.Errorf("the state went from %s to %s", before, after)
	}
}
