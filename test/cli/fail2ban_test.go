package cli_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/test/weirtest"
)

func TestFail2banAction(t *testing.T) {
	server, client := kerneltest.Program(t, "fail2ban-server"), kerneltest.Program(t, "fail2ban-client")
	h, dir := attachedHost(t, passAll), t.TempDir()
	action, err := os.ReadFile("../../packaging/fail2ban/weir.conf")
	kerneltest.Must(t, err)
	for name, text := range map[string]string{
		"action.d/weir.conf":  string(action),
		"filter.d/login.conf": "[Definition]\nfailregex = bad password from <ADDR>$\ndatepattern = {NONE}\n",
		"auth.log":            "",
		"fail2ban.conf": fmt.Sprintf("[Definition]\nloglevel = INFO\nlogtarget = %[1]s/log\nsyslogsocket = auto\nallowipv6 = yes\n"+
			"socket = %[1]s/socket\npidfile = %[1]s/pid\ndbfile = None\n", dir),
		"jail.conf": fmt.Sprintf(`[DEFAULT]
backend = polling
usedns = no
ignoreself = false
filter = login
logpath = %s/auth.log
action = weir[name=%%(__name__)s, weir=%s]
enabled = true
[logins]
maxretry = 2
bantime = 10m
[forever]
maxretry = 100
bantime = -1
`, dir, weirtest.Binary(t)),
	} {
		path := filepath.Join(dir, name)
		kerneltest.Must(t, os.MkdirAll(filepath.Dir(path), 0o755))
		kerneltest.Must(t, os.WriteFile(path, []byte(text), 0o644))
	}
	daemon := h.Program(server, "-c", dir, "-f", "start")
	kerneltest.Must(t, daemon.Start())
	t.Cleanup(func() {
		_ = daemon.Wait() // the end of the test kills it
		if log, _ := os.ReadFile(filepath.Join(dir, "log")); t.Failed() {
			t.Logf("fail2ban's log:\n%s", log)
		}
	})
	ask := func(args ...string) weirtest.Result {
		return h.Finish(h.Program(client, append([]string{"-c", dir}, args...)...))
	}
	kerneltest.Eventually(t, "fail2ban has started", func() bool { return ask("status", "forever").Status == 0 })

	failure := "bad password from " + attacker + "\n"
	kerneltest.Must(t, os.WriteFile(filepath.Join(dir, "auth.log"), []byte(failure+failure+failure), 0o644))
	expect(t, ask("set", "forever", "banip", "2001:db8::7"), 0)
	kerneltest.Eventually(t, "both are banned", func() bool { return len(h.bans()) == 2 })
	h.expectThrough(attacker, 0)
	h.expectThrough("2001:db8::7", 0)
	bans := h.bans()
	if left := bans[0].Until.Sub(bans[0].Since); bans[0].Reason != "fail2ban: logins" || left != 10*time.Minute || !bans[1].Until.IsZero() {
		t.Errorf("got %+v", bans)
	}

	expect(t, ask("unban", attacker), 0)
	kerneltest.Eventually(t, "one is unbanned", func() bool { return len(h.bans()) == 1 })
	h.expectThrough(attacker, 10)
}
