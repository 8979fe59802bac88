package cli_test

import (
	"testing"

	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/test/weirtest"
)

const (
	operator    = "192.0.2.44"
	loggedIn    = "SSH_CONNECTION=" + operator + " 50000 10.200.0.1 22"
	denyLogin   = "deny: [192.0.2.0/24]\n" + passAll
	namesClient = operator + " (your SSH client)"
)

func TestGuardsRefuseToBlockTheOperator(t *testing.T) {
	h := newHost(t)
	h.Env = []string{loggedIn}
	expect(t, h.Run("attach", "host0", "-f", h.file(denyLogin)), 1, namesClient, "--force")
	h.Must("attach", "host0", "-f", h.file(passAll))
	before := h.fingerprint()
	expect(t, h.Run("apply", "-f", h.file(denyLogin)), 1, namesClient)
	expect(t, h.Run("apply", "-f", h.file(denyLogin), "--confirm", "1m"), 1, namesClient)
	expect(t, h.Run("apply", "-f", h.file("deny: ["+gateway+"]\n"+passAll)), 1, "gateway")
	expect(t, h.Run("ban", attacker, "192.0.2.0/24"), 1, namesClient)
	expect(t, h.Feed("10.0.0.0/8\n", "ban", "-"), 1, gateway+" (a gateway")
	if after := h.fingerprint(); after != before {
		t.Errorf("the state went from %s to %s", before, after)
	}

	h.Must("apply", "-f", h.file("allow: ["+operator+"]\n"+denyLogin))
	h.expectThrough(operator, 10)
	h.Must("apply", "-f", h.file(denyLogin), "--force")
	h.expectThrough(operator, 0)
	h.Must("apply", "-f", h.file(denyLogin))
	h.addInterface()
	expect(t, h.Run("attach", "host1"), 1, namesClient)
}

func TestGuardsSeeChangesThatUncoverABlock(t *testing.T) {
	dir := t.TempDir()
	h := attachedHost(t, "allow: ["+operator+"]\n"+passAll, "--state-dir", dir)
	h.Env = []string{loggedIn}
	h.Must("ban", "192.0.2.0/24")
	expect(t, h.Run("apply", "-f", h.file(passAll)), 1, namesClient, "weir unban")

	expect(t, h.Run("apply", "-f", h.file(passAll), "--observe"), 0, "--enforce will stop here")
	expect(t, h.Run("apply", "--enforce"), 1, namesClient)
	h.expectThrough(operator, 10)

	h.Must("ban", gateway, "--force")
	h.Must("detach")
	again := []string{"attach", "host0", "-f", h.file(passAll), "--state-dir", dir}
	expect(t, h.Run(again...), 1, "saved ban of "+namesClient)
	h.Env = nil // as at boot
	expect(t, h.Run(again...), 0, "a saved ban blocks "+gateway)
	h.expectThrough(gateway, 0)
}

func TestGuardFindsTheSSHClientUnderSudo(t *testing.T) {
	kerneltest.Program(t, "sudo")
	h := attachedHost(t, passAll)
	h.Env = []string{loggedIn}
	// With no routes, sudo's lookup of the host's name fails at once.
	result := h.shell(`ip route flush default; ip -6 route flush default
		sudo -n sh -c 'test -z "$SSH_CONNECTION"' || exit 9
		sudo -n "$WEIR" ban ` + operator + ` || exit $?`)
	expect(t, result, 1, namesClient)
}

func TestGuardFindsTheResolver(t *testing.T) {
	h := attachedHost(t, passAll)
	resolvConf := weirtest.File(t, "resolv.conf", "nameserver 198.51.100.53\n")
	cmd := h.Program(kerneltest.Program(t, "unshare"), "--mount", "sh", "-ec",
		`mount --bind "$1" /etc/resolv.conf; "$0" ban 198.51.100.0/24`, weirtest.Binary(t), resolvConf)
	expect(t, h.Finish(cmd), 1, "198.51.100.53 (a DNS resolver")
}
