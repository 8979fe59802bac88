package observe_test

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/stats"
	"github.com/weir-xdp/weir/test/weirtest"
)

type inspected struct {
	State       string
	Wait        *time.Duration `json:"wait_ns"`
	Allow, Deny *struct{ Entry, File string }
	Bans        []struct{ Reason string }
	Rules       []stats.Source
}

func inspect(weir *weirtest.Weir, address string) (found inspected) {
	weir.JSON(&found, "inspect", address, "--json")
	return found
}

func TestInspectNamesListsAndBans(t *testing.T) {
	t.Parallel()
	list := weirtest.File(t, "drop.txt", "198.18.0.0/24\n")
	pair, weir := protected(t, fmt.Sprintf(`allow: [198.18.0.7]
deny: [{file: %q}]
rules:
  - {name: office, match: {from: 192.0.2.0/28}, per_source: {rate: 50k/s}}
  - {name: ssh, match: {port: 22, from: 0.0.0.0/0}, per_source: {rate: 10/s}, ban: {after: 100ms, for: 10m}}`, list))
	weir.Must("ban", "198.19.0.0/24", "--for", "1h", "--reason", "scanner")
	kerneltest.Run(t, pair, testbed.Stream{Sources: testbed.One(flooder), Frame: frame.Spec{DstPort: 22}, Rate: 500, Count: 200})
	for address, want := range map[string][]string{
		"198.18.0.7":    {"is allowed", "198.18.0.7 in the policy", "198.18.0.0/24 in " + list},
		"198.18.0.8":    {"is denied", "198.18.0.0/24 in " + list},
		"198.19.0.9":    {"is banned; its next packet passes in ", "198.19.0.0/24", "left: scanner"},
		"203.0.113.66":  {"is limited", "rule ssh", "banned automatically"},
		"192.0.2.1":     {"passes now", "rule office", "from 192.0.2.0/28", "50,000 of 50,000 packets"},
		"2001:db8::/64": {"matches no rule"},
	} {
		mentions(t, weir.Must("inspect", address).Stdout, want...)
	}
	if found := inspect(weir, "::ffff:198.18.0.8"); found.State != "denied" || found.Deny.File != list || found.Wait != nil {
		t.Errorf("denied: %+v", found)
	}
	if found := inspect(weir, "192.0.2.1"); len(found.Rules) != 1 {
		t.Errorf("the first rule takes all of this address's packets, but got %+v", found.Rules)
	}
	fails(t, weir.Run("inspect", "example.org"), 2, "example.org")
}

func TestInspectKnowsWhenTheNextPacketPasses(t *testing.T) {
	t.Parallel()
	pair, weir := protected(t, `rules:
  - {name: dns, match: {port: 53}, per_source: {rate: 100/s}}
  - {name: rest, per_source: {rate: 1/2s, burst: 3}, per_subnet: {rate: 100/s}, total: {rate: 1000/s}}`)
	received := kerneltest.Sink(t, pair.Host.Namespace)
	kerneltest.Run(t, pair, burst(flooder.String(), frame.DefaultPort, 5))
	found := inspect(weir, flooder.String())
	if found.State != "limited" || len(found.Rules) != 2 || found.Rules[0].Wait != 0 || *found.Wait > 2*time.Second {
		t.Fatalf("got %+v", found)
	}
	if rest := found.Rules[1]; len(rest.Buckets) != 3 || rest.Buckets[0].Tokens >= 1 || rest.Standing == stats.Regular {
		t.Errorf("got %+v", rest)
	}
	time.Sleep(*found.Wait + 20*time.Millisecond)
	kerneltest.Run(t, pair, burst(flooder.String(), frame.DefaultPort, 2))
	if got := received(testbed.Others); got != 4 {
		t.Errorf("%d packets arrived, want the burst and one more", got)
	}
	mentions(t, weir.Must("inspect", flooder.String()).Stdout, "  a regular;", "203.0.113.0/24", "all sources")
}

func TestUsersTextStaysText(t *testing.T) {
	t.Parallel()
	const name, reason = "a\"b\n\x1b[2J\x1b]0;x\a", "r\"\n\x1b[31m\u009b2J\u202e"
	text := fmt.Sprintf("rules: [{name: %s, per_source: {rate: 10/s}}]", strconv.Quote(name))
	pair, weir := protected(t, text)
	weir.Must("ban", "198.19.0.1", "--reason", reason)
	background(t, pair, from(flooder, 500), from(addr("198.19.0.1"), 200))
	capture := weirtest.File(t, "new\nline\x1b[2J.pcapng", "")
	weir.Must("capture", "-w", capture, "--rule", name, "-c", "100")
	policy := weirtest.File(t, "policy.yaml", text)

	const shownName, shownReason = `"a\"b\n\x1b[2J\x1b]0;x\a"`, `\n\x1b[31m\u009b2J\u202e`
	for want, commands := range map[string][][]string{
		shownName:       {{"top", "--interval", "200ms"}, {"inspect", flooder.String()}, {"replay", capture, "-f", policy}},
		shownReason:     {{"top", "--interval", "200ms"}, {"inspect", "198.19.0.1"}},
		`new\nline\x1b`: {{"suggest", capture}},
	} {
		for _, args := range commands {
			result := weir.Must(args...)
			if mentions(t, result.Stdout, want); strings.ContainsAny(result.Stdout+result.Stderr, "\x1b\a\u009b\u202e") {
				t.Errorf("%q printed a control code: %q", args, result)
			}
		}
	}
	checked(t, weir, weir.Must("suggest", capture).Stdout)
	if comments := tshark(t, capture, "frame.comment"); len(comments) != 100 || !strings.Contains(comments[0], `x1b[2J`) {
		t.Errorf("comments: %q", comments)
	}

	var frame topFrame
	weir.JSON(&frame, "top", "--json", "--interval", "200ms")
	for what, got := range map[string][2]string{
		"top's rule":       {frame.row(flooder.String()).Rule, name},
		"top's note":       {frame.row("198.19.0.1").Note, "permanent: " + reason},
		"inspect's rule":   {inspect(weir, flooder.String()).Rules[0].Rule, name},
		"inspect's reason": {inspect(weir, "198.19.0.1").Bans[0].Reason, reason},
		"replay's rule":    {replay(weir, capture, "-f", policy).Rules[0].Name, name},
	} {
		if got[0] != got[1] {
			t.Errorf("%s in JSON is %q, want %q", what, got[0], got[1])
		}
	}

	term := topInTerminal(t, weir, "--interval 200ms")
	term.await(`198\.19\.0\.1 `)
	term.tmux("send-keys", "Down", "Down")
	mentions(t, term.await(`permanent: `), "weir on host0", shownName, shownReason)
}
