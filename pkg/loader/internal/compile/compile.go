// Package compile turns a checked policy into the constants and tables that the data path reads.
// It is arithmetic only, and makes no system call.
package compile

import (
	"math/bits"
	"time"

	"github.com/weir-xdp/weir/internal/xdp"
	"github.com/weir-xdp/weir/pkg/policy"
)

// Host is what the tables need to know of the machine.
type Host struct {
	Tick      time.Duration // of the coarse clock
	Ephemeral policy.Span   // local ports of outgoing connections
	Conntrack bool
	CPUs      int    // 0 if no CPU may hold tokens in advance
	Secret    string // seeds the hashes of a new limiter; random if empty
}

// Tables is everything that one policy puts into the kernel.
type Tables struct {
	Layout      *Layout
	Settings    xdp.WeirPolicySettings
	Rules       *[xdp.RuleTable]xdp.WeirRule
	Histories   []xdp.WeirHistory
	RuleSets    []xdp.WeirRuleSet
	Filter      []uint64
	Index       []xdp.WeirSpan
	Boundaries4 []xdp.WeirBoundary4
	Boundaries6 []xdp.WeirBoundary6

	setIndex map[xdp.WeirRuleSet]uint32
}

// Running is what a new policy inherits from the one that it replaces.
type Running struct {
	Layout    *Layout
	Histories []xdp.WeirHistory
}

// Compile builds the tables of a policy. With no policy to replace, running is nil.
func Compile(p *policy.Policy, observe bool, host Host, running *Running) *Tables {
	t := &Tables{
		Rules:     new([xdp.RuleTable]xdp.WeirRule),
		Histories: make([]xdp.WeirHistory, (xdp.FirstRule+len(p.Rules))*xdp.Meters),
		setIndex:  map[xdp.WeirRuleSet]uint32{},
	}
	if running == nil {
		running = &Running{Layout: newLayout(host.Secret)}
	}
	t.Layout = running.Layout.successor()
	for index, rule := range Rules(p) {
		t.addRule(index, rule, observe, host, running)
	}
	t.addMatching(p)

	for i := range t.Settings.Multiplier {
		t.Settings.Multiplier[i] = t.Layout.derive(multiplierSecret, uint32(i)) | 1
	}
	t.Settings.EphemeralFirst, t.Settings.EphemeralLast = host.Ephemeral.First, host.Ephemeral.Last
	t.useIf(host.Conntrack, xdp.WeirFeatureUSES_CONNTRACK)
	for _, tier := range []xdp.WeirTier{xdp.WeirTierANYTHING, xdp.WeirTierCOMMON, xdp.WeirTierONE_RULE} {
		if !t.Uses(^xdp.WeirFeature(tier)) {
			t.Settings.Tier = uint32(tier)
		}
	}
	return t
}

// Uses reports whether the policy needs any of the features.
func (t *Tables) Uses(features xdp.WeirFeature) bool {
	return t.Settings.Features&uint32(features) != 0
}

func (t *Tables) useIf(needed bool, feature xdp.WeirFeature) {
	if needed {
		t.Settings.Features |= uint32(feature)
	}
}

// IndexShift returns the shift that turns a hash into an index of a table, whose size is a power of
// two and at least 2.
func IndexShift(size int) uint32 { return uint32(bits.LeadingZeros64(uint64(size))) + 1 }

func ceilPowerOfTwo(n int) int { return 1 << bits.Len(uint(max(n, 2)-1)) }
