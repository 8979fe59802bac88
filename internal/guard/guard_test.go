package guard

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
)

func TestCheck(t *testing.T) {
	peers := []Peer{{netip.MustParseAddr("192.0.2.7"), SSH}, {netip.MustParseAddr("fe80::1"), Gateway}}
	in := func(text string) func(netip.Addr) bool {
		return Within(peers, slices.Values([]netip.Prefix{netip.MustParsePrefix(text)}))
	}
	for _, c := range []struct {
		change Change
		want   string
	}{
		{Change{Verb: "ban", Blocks: in("192.0.2.0/24")}, "refusing to ban 192.0.2.7 (your SSH client):"},
		{Change{Verb: "deny", Blocks: in("::/0"), Allowed: in("192.0.2.0/24")}, "refusing to deny fe80::1 (a gateway"},
		{Change{Blocks: in("192.0.2.8/29")}, ""},
		{Change{Blocks: in("192.0.2.0/24"), Allowed: in("192.0.2.7/32")}, ""},
		{Change{Blocks: in("192.0.2.0/24"), Already: in("192.0.2.7/32")}, ""},
	} {
		err := Check(peers, c.change)
		if c.want == "" {
			kerneltest.Must(t, err)
		} else if !errors.Is(err, ErrLockOut) || !strings.Contains(err.Error(), c.want) || !strings.Contains(err.Error(), "--force") {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}

func randomCase(random *rand.Rand, peerCount, prefixCount, shortest int) (peers []Peer, prefixes []netip.Prefix) {
	addr := func() netip.Addr {
		n := random.Uint32()
		return netip.AddrFrom4([4]byte{byte(n >> 24), byte(n >> 16), byte(n >> 8), byte(n)})
	}
	for range peerCount {
		peers = append(peers, Peer{addr(), Gateway})
	}
	for range prefixCount {
		prefixes = append(prefixes, netip.PrefixFrom(addr(), shortest+random.IntN(8)))
	}
	return peers, prefixes
}

func TestWithinAgreesWithAPlainScan(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		peers, prefixes := randomCase(random, 30, 8, 2)
		within := Within(append(peers, peers[0]), slices.Values(prefixes))
		for _, peer := range peers {
			want := slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(peer.Addr) })
			if within(peer.Addr) != want {
				t.Fatalf("%s in %s: want %v", peer.Addr, prefixes, want)
			}
		}
	}
}

func BenchmarkAMillionBans(b *testing.B) {
	peers, prefixes := randomCase(rand.New(rand.NewPCG(1, 2)), 8, 1_000_000, 25)
	for b.Loop() {
		Within(peers, slices.Values(prefixes))
	}
}

const resolvConf = "# nameserver 192.0.2.9\nnameserver 127.0.0.53\r\nnameserver\t192.0.2.1 # office\n" +
	"nameserver fe80::1%eth0\nnameserver dns\nsearch 192.0.2.8\nnameserver ::ffff:192.0.2.1\nnameserver 192.0.2.2;old"

func TestResolvers(t *testing.T) {
	path := filepath.Join(t.TempDir(), "resolv.conf")
	kerneltest.Must(t, os.WriteFile(path, []byte(resolvConf), 0o600))
	addrs, err := resolvers([]string{path + ".absent", path})
	kerneltest.Must(t, err)
	if got := fmt.Sprint(inRole("", addrs)); got != "[{192.0.2.1 } {fe80::1 } {192.0.2.2 }]" {
		t.Errorf("got %s", got)
	}
}

func FuzzNameservers(f *testing.F) {
	f.Add(resolvConf)
	f.Fuzz(func(t *testing.T, text string) {
		if addrs := parseNameservers(text); len(addrs) > strings.Count(text, "nameserver") || slices.Contains(addrs, netip.Addr{}) {
			t.Errorf("got %v", addrs)
		}
	})
}

func TestPeers(t *testing.T) {
	pair := kerneltest.Pair(t)
	t.Setenv("SSH_CONNECTION", "2001:db8::7 50000 2001:db8::1 22")
	var peers []Peer
	kerneltest.Must(t, pair.Host.Do(func() (err error) {
		peers, err = Peers()
		return err
	}))
	for _, want := range []Peer{{netip.MustParseAddr("2001:db8::7"), SSH}, {pair.Client.IPv4, Gateway}, {pair.Client.IPv6, Gateway}} {
		if !slices.Contains(peers, want) {
			t.Errorf("%v lacks %v", peers, want)
		}
	}
}
