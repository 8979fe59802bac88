package cli_test

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/banstore"
	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
)

func TestBansOutlastApplyAndDetach(t *testing.T) {
	dir := t.TempDir()
	h := attachedHost(t, passAll, "--state-dir", dir)
	expect(t, h.Run("ban", attacker, "--reason", "guessing"), 0, "banned "+attacker+" permanently")
	expect(t, h.Run("ban", "2001:db8:1:2::/64", "--for", "7d"), 0, "for 7d")
	h.Must("ban", visitor)
	h.Must("unban", visitor)
	made := h.bans()
	if len(made) != 2 || made[0].Reason != "guessing" || !made[0].Until.IsZero() || made[1].Until.Sub(made[1].Since) != 7*24*time.Hour {
		t.Fatalf("got %+v", made)
	}

	h.Must("apply", "-f", h.file(burstOf(10)))
	h.expectThrough(attacker, 0)
	h.Must("detach")
	h.expectThrough(attacker, 10)
	if saved := h.bans("--state-dir", dir); fmt.Sprint(saved) != fmt.Sprint(made) {
		t.Errorf("saved %v, want %v", saved, made)
	}
	expect(t, h.Run("attach", "host0", "-f", h.file(passAll), "--state-dir", dir), 0, "restored 2 bans")
	if restored := h.bans(); fmt.Sprint(restored) != fmt.Sprint(made) {
		t.Errorf("restored %v, want %v", restored, made)
	}
	h.expectThrough(attacker, 0)
	h.expectThrough("2001:db8:1:2::99", 0)
	h.expectThrough(visitor, 10)
}

func TestBanWhileDetached(t *testing.T) {
	h, dir := newHost(t), t.TempDir()
	expect(t, h.Run("ban", attacker), 1, "not attached", "--state-dir")
	expect(t, h.Run("unban", attacker), 1, "not attached")
	expect(t, h.Run("ban", attacker, visitor, "--state-dir", dir), 0, "nothing is dropped until")
	expect(t, h.Run("unban", visitor, "192.0.2.1", "--state-dir", dir), 0, "unbanned "+visitor, "no ban of exactly 192.0.2.1")
	h.Must("attach", "host0", "-f", h.file(passAll), "--state-dir", dir)
	h.expectThrough(attacker, 0)
	h.expectThrough(visitor, 10)
}

func TestBansStayInTheDirectoryThatAttachUsed(t *testing.T) {
	first, second := t.TempDir(), t.TempDir()
	h := attachedHost(t, passAll, "--state-dir", first)
	h.Must("apply", "-f", h.file(passAll))
	h.Must("attach", "host0")
	expect(t, h.Run("ban", visitor, "--state-dir", second), 1, "attached with --state-dir "+first)
	h.Must("ban", attacker)
	h.Must("attach", "host0", "--state-dir", second)
	h.Must("ban", "192.0.2.1")
	h.Must("detach")
	if old, moved := h.bans("--state-dir", first), h.bans("--state-dir", second); len(old) != 1 || len(moved) != 2 {
		t.Errorf("the first directory has %v, and the second %v", old, moved)
	}
}

func TestApplyAddsABanThatWasOnlySaved(t *testing.T) {
	dir := t.TempDir()
	h := attachedHost(t, passAll, "--state-dir", dir)
	h.Must("ban", visitor, "--for", "1h")
	kerneltest.Must(t, banstore.Store{Dir: dir}.Add([]banstore.Ban{{Prefix: netip.MustParsePrefix(attacker + "/32"), Since: time.Now()}}))
	expect(t, h.Run("apply", "-f", h.file(passAll)), 0, "restored 1 saved ban")
	h.expectThrough(attacker, 0)

	kerneltest.Must(t, os.WriteFile(filepath.Join(dir, "bans"), []byte("not a journal, but long enough to have a header"), 0o600))
	expect(t, h.Run("ban", "192.0.2.1"), 1, "damaged")
	h.expectThrough("192.0.2.1", 10)
	expect(t, h.Run("apply", "-f", h.file(passAll)), 0, "damaged")
}

func TestBanSaysWhatElseApplies(t *testing.T) {
	h := attachedHost(t, "allow: ["+visitor+"]\ndeny: [192.0.2.1]\n"+passAll)
	expect(t, h.Run("ban", "198.51.100.0/24"), 0, "allow overrides the ban of 198.51.100.0/24")
	h.expectThrough(visitor, 10)
	h.expectThrough("198.51.100.8", 0)
	expect(t, h.Run("unban", "198.51.100.8"), 0, "still banned as part of 198.51.100.0/24")
	expect(t, h.Run("unban", "192.0.2.1"), 0, "deny list")
	expect(t, h.Run("ban", "203.0.113.0/2"), 1, "192.0.0.0/2", "--force")

	lacks(t, h.Must("ban", "2001:db8::1").Stderr, "warning")
	h.expectThrough("2001:db8::1", 0)
	h.expectThrough("2001:db8::2", 10)
}

func TestBanExpires(t *testing.T) {
	h := attachedHost(t, passAll)
	h.Must("ban", attacker)
	h.expectThrough(attacker, 0)
	h.Must("ban", attacker, "--for", "1s")
	kerneltest.Eventually(t, "the ban ends", func() bool { return len(h.bans()) == 0 })
	h.expectThrough(attacker, 10)
}

func TestBansListsAutomaticOnes(t *testing.T) {
	h := attachedHost(t, "rules: [{name: strict, per_source: {rate: 10/s}, ban: {after: 1s, for: 1h}}]\n"+smallTables)
	kerneltest.Eventually(t, "the flooder is banned", func() bool {
		kerneltest.Run(t, h.pair, testbed.Stream{Frame: frame.Spec{Src: netip.MustParseAddr(attacker)}, Rate: 2000, Duration: 1500 * time.Millisecond})
		return len(h.bans()) == 1
	})
	holds(t, h.Must("bans").Stdout, attacker, "rule strict", "over its limit")
	expect(t, h.Run("unban", attacker), 0, "unbanned")
	expect(t, h.Run("bans"), 0, "no bans")
}

// addresses lists count addresses, one a line.
func addresses(count int) string {
	var list strings.Builder
	for i := range count {
		fmt.Fprintf(&list, "45.%d.%d.%d\n", i>>16, i>>8&255, i&255)
	}
	return list.String()
}

func TestBulkBansAreAllOrNothing(t *testing.T) {
	dir := t.TempDir()
	h := attachedHost(t, passAll, "--state-dir", dir)
	expect(t, h.Feed("45.0.0.1\n45.0.0.300\n", "ban", "-"), 1, "standard input:2")
	expect(t, h.Feed("# the download failed\n", "ban", "-"), 1, "no address")
	expect(t, h.Feed(addresses(loader.MaxBans+1), "ban", "-"), 1, "at most")
	if files, _ := os.ReadDir(dir); len(files) > 0 || h.Status().Bans > 0 {
		t.Fatalf("refused lists left %v and %d bans", files, h.Status().Bans)
	}

	expect(t, h.Feed("\ufeff45.0.0.1 ; a comment\r\n45.0.0.1\r\n45.0.1.0-45.0.2.255\r\n", "ban", "-"), 0, "45.0.0.1, 45.0.1.0/24 and 45.0.2.0/24")
	expect(t, h.Feed(h.Must("bans").Stdout, "unban", "-"), 0, "unbanned")

	expect(t, h.Feed(addresses(loader.MaxBans), "ban", "-"), 0, "1,048,572 more")
	h.expectThrough("45.15.255.255", 0)
	expect(t, h.Run("ban", attacker), 1, "1,048,577 bans")
	if lines := strings.Count(h.Must("bans").Stdout, "\n"); lines != loader.MaxBans+1 {
		t.Errorf("bans printed %d lines", lines)
	}
	if saved, err := (banstore.Store{Dir: dir}).Load(); err != nil || len(saved) != loader.MaxBans {
		t.Errorf("saved %d bans: %v", len(saved), err)
	}
}

func TestUsersTextStaysText(t *testing.T) {
	const nasty = "a\"'$(x)\nb\x1b[2J\u202e"
	h := newHost(t)
	path := filepath.Join(t.TempDir(), nasty)
	kerneltest.Must(t, os.WriteFile(path, fmt.Appendf(nil, "rules: [{name: %q, per_source: {rate: 1/hour}}]\n%s", nasty, smallTables), 0o644))
	var all string
	for _, args := range [][]string{
		{"attach", "host0", "-f", path, "--state-dir", path + ".d"},
		{"apply", "-f", path}, {"check", "-f", path}, {"ban", attacker, "--reason", nasty}, {"bans"}, {"show"}, {"status"},
	} {
		result := h.Must(args...)
		all += result.Stdout + result.Stderr
	}
	for _, args := range [][]string{
		{nasty}, {"--" + nasty}, {"attach", nasty}, {"detach", nasty}, {"doctor", nasty}, {"ban", nasty}, {"confirm"},
		{"apply", "--rate", nasty}, {"apply", "-f", path + "x"}, {"attach", "host0", "--state-dir", path},
	} {
		result := h.Run(args...)
		if all += result.Stderr; result.Status == 0 {
			t.Errorf("weir %q succeeded", args)
		}
	}
	lacks(t, all, "\x1b", "\u202e", ")\nb")
	if name, reason := h.Status().Rules[0].Name, h.bans()[0].Reason; name != nasty || reason != nasty {
		t.Errorf("JSON has the name %q and the reason %q", name, reason)
	}
}
