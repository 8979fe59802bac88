package loader_test

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/pkg/loader"
)

var prefix = netip.MustParsePrefix

func (s *simulation) ban(bans ...loader.Ban) {
	s.tb.Helper()
	if err := s.Ban(bans...); err != nil {
		s.tb.Fatal(err)
	}
}

func (s *simulation) snapshotBans() (count int, now time.Time) {
	s.tb.Helper()
	snapshot, err := s.Snapshot()
	if err != nil {
		s.tb.Fatal(err)
	}
	return snapshot.Bans, snapshot.Time
}

func TestBansNestExpireAndLoseToAllow(t *testing.T) {
	s := simulate(t, "allow: [192.0.2.200]\nrules: []")
	_, now := s.snapshotBans()
	s.ban(
		loader.Ban{Prefix: prefix("192.0.2.1/32"), Until: now.Add(time.Second), Reason: "a\n\"b\""},
		loader.Ban{Prefix: prefix("192.0.0.0/12"), Until: now.Add(time.Minute)},
		loader.Ban{Prefix: prefix("2001:db8::/29")},
		loader.Ban{Prefix: prefix("3fff::1/128")},
	)
	expect := func(when string, passes map[string]int) {
		t.Helper()
		for source, want := range passes {
			s.expectBurst(when+": "+source, from(addr(source)), 1, want)
		}
	}
	expect("at first", map[string]int{
		"192.0.2.1": 0, "192.15.255.255": 0, "192.16.0.0": 1, "191.255.255.255": 1, "192.0.2.200": 1,
		"2001:dbf:ffff::1": 0, "2001:dc0::": 1, "3fff::1": 0, "3fff::2": 1,
	})
	if bans, err := s.BansOf(alice); err != nil || len(bans) != 2 || bans[0].Reason != "a\n\"b\"" {
		t.Errorf("the bans of %s are %+v, %v", alice, bans, err)
	}

	s.now += 2 * time.Second
	s.apply("rules: []")
	expect("once the narrow ban has expired", map[string]int{"192.0.2.1": 0})
	s.now += time.Minute
	lifted, err := s.Unban(prefix("3fff::1/128"), prefix("2001:db8::/32"))
	if err != nil || !lifted[0] || lifted[1] {
		t.Errorf("lifted %v, %v", lifted, err)
	}
	expect("at last", map[string]int{"192.0.2.1": 1, "3fff::1": 1, "2001:db8::1": 0})
	if count, _ := s.snapshotBans(); count != 1 {
		t.Errorf("%d bans are left, want 1", count)
	}
}

func TestAMillionBansFitAndExpiredOnesMakeRoom(t *testing.T) {
	long(t)
	s := simulate(t, "rules: []")
	_, now := s.snapshotBans()
	sources, bans := testbed.Scatter(testbed.Forged4), make([]loader.Ban, loader.MaxBans)
	for i := range bans {
		bans[i] = loader.Ban{Prefix: testbed.Only(sources(uint64(i))), Until: now.Add(time.Hour)}
	}
	s.ban(bans...)
	s.ban(bans[0]) // a replacement needs no room
	if err := s.Ban(loader.Ban{Prefix: testbed.Only(alice)}); !errors.Is(err, loader.ErrTooManyBans) {
		t.Errorf("one too many: %v", err)
	}
	traffic := &flow{sources: sources.Skip(loader.MaxBans - 50_000), rate: 100_000}
	s.play(time.Second, traffic)
	within(t, "unbanned sources", float64(traffic.passed), 50_000, 50_000)

	s.now += time.Hour
	s.expectBurst("expired", from(sources(0)), 1, 1)
	s.ban(loader.Ban{Prefix: testbed.Only(alice)})
	if count, _ := s.snapshotBans(); count != 1 {
		t.Errorf("%d bans, want 1", count)
	}
}

func TestAutomaticBansBelongToOneRule(t *testing.T) {
	const rules = `rules:
- {name: ssh, match: {port: 22}, per_source: {rate: 10/s}, ban: {after: 5s, for: 1m}}
- {name: trial, match: {port: 23}, per_source: {rate: 10/s}, ban: {after: 5s, for: 1m}, observe: true}`
	s := simulate(t, rules)
	ssh := packetOf(frame.Spec{Src: alice, DstPort: 22})
	banned := func() []loader.Ban {
		bans, err := s.AutoBans()
		if err != nil {
			t.Fatal(err)
		}
		return bans
	}
	for range 5 {
		s.expectBurst("bursts with pauses", ssh, 20, 10)
		s.now += 3 * time.Second
	}
	flood, observed := one(alice, 100), one(alice, 100)
	flood.spec.DstPort, observed.spec.DstPort = 22, 23
	s.play(4*time.Second, flood, observed)
	if bans := banned(); len(bans) != 0 {
		t.Fatalf("banned too soon: %+v", bans)
	}
	s.play(2*time.Second, flood, observed)
	if bans := banned(); len(bans) != 1 || bans[0].Rule != "ssh" || bans[0].Prefix != testbed.Only(alice) {
		t.Fatalf("the bans are %+v", bans)
	}

	s.now += 30 * time.Second
	s.apply(rules)
	s.expectBurst("banned, though its bucket is full", ssh, 5, 0)
	s.expectBurst("its other traffic", from(alice), 5, 5)
	s.now += 31 * time.Second
	s.expectBurst("after the ban", ssh, 20, 10)

	s.play(7*time.Second, flood)
	if lifted, err := s.Unban(prefix("192.0.2.0/24")); err != nil || !lifted[0] {
		t.Errorf("lifted %v, %v", lifted, err)
	}
	s.now += time.Second
	s.expectBurst("after unban", ssh, 5, 5)
}

func TestAutomaticBansThatAPolicySuspends(t *testing.T) {
	const banning = "rules: [{name: all, per_source: {rate: 10/s}, ban: {after: 1s, for: 1h}}]"
	for name, suspending := range map[string]string{
		"by observing":        "rules: [{name: all, per_source: {rate: 10/s}, ban: {after: 1s, for: 1h}, observe: true}]",
		"by dropping the key": "rules: [{name: all, per_source: {rate: 10/s}}]",
		"by a wider prefix":   "rules: [{name: all, per_source: {rate: 10/s, ipv4_prefix: 24}, ban: {after: 1s, for: 1h}}]",
	} {
		t.Run(name, func(t *testing.T) {
			s := simulate(t, banning)
			s.play(3*time.Second, one(alice, 100), one(bob, 100))
			s.apply(suspending)
			if bans, err := s.AutoBans(); err != nil || len(bans) != 0 {
				t.Errorf("listed as in force: %+v, %v", bans, err)
			}
			if lifted, err := s.Unban(testbed.Only(alice)); err != nil || !lifted[0] {
				t.Errorf("lifted %v, %v", lifted, err)
			}
			s.now += time.Minute
			s.apply(banning)
			s.expectBurst("unbanned meanwhile", from(alice), 5, 5)
			s.expectBurst("still banned", from(bob), 5, 0)
		})
	}
}
