package fleet_test

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/fleet/fleettest"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/stats"
	"github.com/weir-xdp/weir/test/serve/servetest"
	"github.com/weir-xdp/weir/test/weirtest"
)

// ban returns the host's ban of exactly one address, or nil.
func (h *host) ban(address string) (found *loader.Ban) {
	h.t.Helper()
	kerneltest.Must(h.t, h.traffic.Host.Do(func() error {
		limiter, err := loader.Open()
		if err != nil {
			return err
		}
		defer limiter.Close()
		ban, left, err := limiter.ExactBan(testbed.Only(addr(address)))
		if left > 0 {
			found = &ban
		}
		return err
	}))
	return found
}

// awaitBan waits for every host to have a ban with a reason or, given "", none.
func (f fleet) awaitBan(address, reason string) (took time.Duration) {
	for _, h := range f {
		h.t.Helper()
		took += kerneltest.Eventually(h.t, fmt.Sprintf("a ban of %s with the reason %q", address, reason), func() bool {
			ban := h.ban(address)
			return ban == nil && reason == "" || ban != nil && ban.Reason == reason
		})
	}
	return took
}

func (h *host) passes(source netip.Addr) bool {
	before := h.received(testbed.Only(source))
	kerneltest.Run(h.t, h.traffic, testbed.Stream{Sources: testbed.One(source), Count: 1})
	return h.received(testbed.Only(source)) > before
}

func TestBansReachEveryHost(t *testing.T) {
	t.Parallel()
	const target = "203.0.113.7"
	hosts, store := newFleet(t, onePolicy, addr(target))
	hosts[1].Must("apply", "-f", weirtest.File(t, "policy.yaml", onePolicy+"allow: ["+target+"]"))

	hosts[0].Must("ban", "--fleet", target, "--reason", "scans")
	if took := hosts.awaitBan(target, "[fleet] scans"); took > time.Second {
		t.Errorf("the ban took %v", took)
	}
	if hosts[0].passes(addr(target)) || !hosts[1].passes(addr(target)) || hosts[2].passes(addr(target)) {
		t.Error("the address must pass only on the host that allows it")
	}
	hosts[2].server.Await("ban", "prefix", target+"/32")

	// One that joins later, or attaches again, gets it. Another fleet in the same store does not.
	late := newHost(t, store, 4, onePolicy)
	late.serve("--fleet-name", "other")
	late.awaitMembers(1)
	late.Must("ban", "--fleet", "203.0.113.8")
	fleet{late}.awaitBan("203.0.113.8", "[fleet]")
	if late.ban(target) != nil || hosts[0].ban("203.0.113.8") != nil {
		t.Error("a ban crossed from one fleet to another")
	}
	late.server.Kill()
	late.serve()
	fleet{late}.awaitBan(target, "[fleet] scans")
	fleet{late}.awaitBan("203.0.113.8", "")
	late.Must("detach")
	late.Must("attach", late.traffic.Host.Name, "--rate", "1/s")
	fleet{late}.awaitBan(target, "[fleet] scans")

	// A store that has lost its data gets the bans back.
	store.Kill()
	store.Start()
	kerneltest.Eventually(t, "the ban to be restored", func() bool { return len(store.Keys("weir:default:ban:*")) == 1 })
	append(hosts, late).awaitAll()
	hosts.awaitBan(target, "[fleet] scans")

	// An unban needs no host, and reaches one that was down when it was made.
	late.server.Kill()
	weirtest.In(t, store.Namespace).Must("unban", "--fleet", "unix://"+store.Socket, target)
	if took := hosts.awaitBan(target, ""); took > time.Second || !hosts[0].passes(addr(target)) {
		t.Errorf("the unban took %v, or the address does not pass", took)
	}
	late.serve()
	fleet{late}.awaitBan(target, "")

	var list strings.Builder
	for i := range uint64(2500) {
		fmt.Fprintln(&list, testbed.Scatter(netip.MustParsePrefix("11.0.0.0/8"))(i))
	}
	if result := hosts[0].Feed(list.String(), "ban", "--fleet", "--for", "3s", "-"); result.Status != 0 {
		t.Fatal(result)
	}
	kerneltest.Eventually(t, "many bans", func() bool { return hosts[2].Status().Bans == 2500 })
	hosts[2].await("them to run out", func(f stats.Fleet) bool { return f.Bans == 0 })
}

func TestTheHostsOwnWordWins(t *testing.T) {
	t.Parallel()
	hosts, _ := newFleet(t, onePolicy)
	first, others := hosts[:1], hosts[1:]

	hosts[0].Must("ban", "203.0.113.1", "--reason", "mine")
	hosts[0].Must("ban", "203.0.113.2", "--reason", "brief", "--for", "3s")
	hosts[1].Must("ban", "--fleet", "203.0.113.1", "203.0.113.2", "203.0.113.3", "--for", "1h")
	hosts.awaitBan("203.0.113.3", "[fleet]")
	first.awaitBan("203.0.113.2", "brief")
	hosts[1].Must("unban", "--fleet", "203.0.113.1", "203.0.113.3")
	hosts.awaitBan("203.0.113.3", "")
	others.awaitBan("203.0.113.1", "")
	if ban := hosts[0].ban("203.0.113.1"); ban == nil || ban.Reason != "mine" || !ban.Until.IsZero() {
		t.Errorf("the operator's permanent ban became %+v", ban)
	}
	first.awaitBan("203.0.113.2", "[fleet]") // once the operator's has run out

	// The first host's way to the store is no concern of the second's.
	gateway := hosts[0].toStore.Client.IPv4.String()
	if result := hosts[0].Run("ban", "--fleet", gateway); result.Status != 1 || !strings.Contains(result.Stderr, "lock you out") {
		t.Errorf("banning this host's gateway: %s", result)
	}
	hosts[1].Must("ban", "--fleet", gateway, "--force")
	others.awaitBan(gateway, "[fleet]")
	hosts[0].server.Await("fleet_ban_refused", "protects", gateway)
	hosts[0].await("the refusal to be counted", func(f stats.Fleet) bool { return f.RefusedBans == 1 })
	if hosts[0].ban(gateway) != nil {
		t.Error("a fleet ban took the host's gateway")
	}

	// A session, as sshd starts one.
	sshd := filepath.Join(t.TempDir(), "sshd")
	kerneltest.Must(t, os.Symlink("/bin/sh", sshd))
	session := hosts[0].Program(sshd, "-c", "SSH_CONNECTION='198.51.100.77 50000 10.200.0.1 22' sh -c 'echo in; exec cat'; true")
	stdin, err := session.StdinPipe()
	kerneltest.Must(t, err)
	stdout, err := session.StdoutPipe()
	kerneltest.Must(t, err)
	kerneltest.Must(t, session.Start())
	defer func() { _, _ = stdin.Close(), session.Wait() }()
	_, err = stdout.Read(make([]byte, 1))
	kerneltest.Must(t, err)
	hosts[1].Must("ban", "--fleet", "198.51.100.77", "--force")
	others.awaitBan("198.51.100.77", "[fleet]")
	hosts[0].server.Await("fleet_ban_refused", "protects", "198.51.100.77")
}

func TestBadDataIsSkippedAndCounted(t *testing.T) {
	t.Parallel()
	store := fleettest.StartRedis(t)
	for key, value := range map[string]string{
		"members": "x", "head": "x", "log": "x",
		"ban:nonsense": `{"reason":""}`, "ban:203.0.113.9/8": `{"reason":""}`, "ban:203.0.113.1/32": "\x00\xff",
		"ban:203.0.113.2/32":              `{"reason":"` + strings.Repeat("x", 5000) + `"}`,
		"use:udp:packets:198.51.100.1/32": "short",
		"use:udp:packets:198.51.100.2/32": strings.Repeat("\xff", 32),
		"ban:203.0.113.4/32":              `{"reason":"good"}`,
	} {
		store.Do("SET", "weir:default:"+key, value)
	}
	store.Do("RPUSH", "weir:default:ban:203.0.113.3/32", "x")
	good := []netip.Addr{addr("198.51.100.1"), addr("198.51.100.2")}
	hosts := fleet{newHost(t, store, 1, onePolicy, good...)}
	hosts[0].serve()
	hosts.awaitAll()
	hosts.awaitBan("203.0.113.4", "[fleet] good")

	var p plan
	p.spread(good[0], time.Second, 0.9*limit)
	p.spread(good[1], time.Second, 0.9*limit)
	for source, sent := range hosts.send(&p, func() {}) {
		if got := hosts.received(source); got != sent {
			t.Errorf("%s got %d of %d through", source, got, sent)
		}
	}
	if status := hosts[0].status(); status.BadEntries != 10 || status.Bans != 1 || status.Errors != 0 {
		t.Errorf("want 10 bad entries, 1 ban and no errors: %+v", status)
	}
}

func TestTLSAndPasswords(t *testing.T) {
	t.Parallel()
	const password = "correct horse"
	dir := t.TempDir()
	servetest.Certificate(t, dir, "10.200.1.2")
	cert, key := filepath.Join(dir, "cert.pem"), filepath.Join(dir, "key.pem")
	store := fleettest.StartRedis(t, "--requirepass", password,
		"--tls-port", "6380", "--tls-cert-file", cert, "--tls-key-file", key, "--tls-ca-cert-file", cert)
	h := newHost(t, store, 1, onePolicy)
	file := weirtest.File(t, "password", "incorrect horse\n")
	h.serve("--fleet", "rediss://10.200.1.2:6380/2", "--fleet-password-file", file, "--fleet-ca", cert, "--fleet-cert", cert, "--fleet-key", key)
	h.await("the wrong password to show", func(f stats.Fleet) bool { return strings.Contains(f.LastError, "WRONGPASS") })
	kerneltest.Must(t, os.WriteFile(file, []byte(password+"\r\n"), 0o600))
	h.awaitMembers(1)
	h.server.Unprivileged("weir-fleet")
	if result := h.Run("serve", "--listen", "127.0.0.1:0", "--fleet", h.url()); result.Status != 1 || !strings.Contains(result.Stderr, "another weir serve") {
		t.Errorf("a second agent: %s", result)
	}

	elsewhere := weirtest.In(t, store.Namespace)
	if result := elsewhere.Run("ban", "--fleet", "203.0.113.1"); result.Status != 1 || !strings.Contains(result.Stderr, "WEIR_FLEET_URL") {
		t.Errorf("with no fleet: %s", result)
	}
	elsewhere.Env = []string{"WEIR_FLEET_URL=unix://" + store.Socket + "?db=2", "WEIR_FLEET_PASSWORD=" + password}
	elsewhere.Must("ban", "--fleet", "203.0.113.1")
	fleet{h}.awaitBan("203.0.113.1", "[fleet]")
	if shown := h.server.Log() + h.server.Scrape().Text + h.Must("status", "--json").Stdout; strings.Contains(shown, "horse") {
		t.Errorf("the password shows:\n%s", shown)
	}

	h.server.Kill()
	h.serve("--fleet", "rediss://10.200.1.2:6380", "--fleet-password-file", file, "--fleet-cert", cert, "--fleet-key", key)
	h.await("an unknown authority to be refused", func(f stats.Fleet) bool { return strings.Contains(f.LastError, "unknown authority") })
}
