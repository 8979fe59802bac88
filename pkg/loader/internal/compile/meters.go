package compile

import (
	"math"
	"math/big"
	"math/bits"
	"time"

	"github.com/weir-xdp/weir/internal/xdp"
	"github.com/weir-xdp/weir/pkg/policy"
)

const (
	// typicalPacket sizes the reserves of byte buckets.
	typicalPacket = 1514
	// newcomerShare is the part of a shared rate that newcomers keep when regulars want it all.
	newcomerShare = 16
	// maxBatch is the most packets that a CPU takes from a total at once.
	maxBatch = 32
)

// Level is one of a rule's limits. Its byte meter follows its packet meter.
type Level struct {
	Name    string
	Packets xdp.WeirMeterKind
	Limit   *policy.Limit // nil if the rule has none

	share xdp.WeirMeterKind // 0 unless sources share the buckets
	bits  [2]int            // IPv4 and IPv6 prefix lengths if Limit is nil
}

// Levels returns all four levels of a rule.
func Levels(rule *policy.Rule) []Level {
	return []Level{
		{"per_source", xdp.WeirMeterKindMETER_SOURCE_PACKETS, rule.PerSource, 0, [2]int{32, 64}},
		{"per_subnet", xdp.WeirMeterKindMETER_SUBNET_PACKETS, rule.PerSubnet, xdp.WeirMeterKindMETER_SUBNET_SHARE, [2]int{24, 48}},
		{"total", xdp.WeirMeterKindMETER_TOTAL_PACKETS, rule.Total, xdp.WeirMeterKindMETER_TOTAL_SHARE, [2]int{}},
		{"established", xdp.WeirMeterKindMETER_ESTABLISHED_PACKETS, rule.Established, 0, [2]int{32, 64}},
	}
}

// Buckets returns the level's packet and byte buckets, either of which may be nil.
func (l Level) Buckets() [2]*policy.Bucket {
	if l.Limit == nil {
		return [2]*policy.Bucket{}
	}
	return [2]*policy.Bucket{l.Limit.Packets, l.Limit.Bytes}
}

// PrefixLength returns how many leading bits of an address of a family select its bucket.
func (l Level) PrefixLength(family xdp.WeirFamily) int {
	v4, v6 := l.bits[0], l.bits[1]
	if l.Limit != nil {
		v4, v6 = l.Limit.IPv4Prefix, l.Limit.IPv6Prefix
	}
	switch {
	case family == xdp.WeirFamilyFAMILY_IPV4:
		return v4
	case family == xdp.WeirFamilyFAMILY_IPV6 || l.Packets == xdp.WeirMeterKindMETER_TOTAL_PACKETS:
		return v6
	case family == xdp.WeirFamilyFAMILY_LINK_LOCAL && l.share != 0:
		return v6
	default:
		return 128
	}
}

func (t *Tables) addRule(index int, rule *policy.Rule, observe bool, host Host, running *Running) {
	layout := RuleLayout{Name: rule.Name, Index: index, Slot: index}
	before := running.Layout.Rule(rule.Name)
	if before != nil {
		layout.Slot, layout.ID = before.Slot, before.ID
	} else {
		before = &RuleLayout{}
		layout.ID = t.Layout.newID()
		if index >= xdp.FirstRule {
			layout.Slot = freeSlot(running.Layout, t.Layout)
		}
	}

	out := &t.Rules[index]
	*out = xdp.WeirRule{Slot: uint32(layout.Slot), Id: layout.ID, Seed: t.Layout.derive(seedSecret, layout.ID)}
	if observe || rule.Observe {
		out.Observed = uint8(xdp.WeirReasonOBSERVED)
	}
	for kind, spec := range meterSpecs(rule, out) {
		if spec == nil {
			continue
		}
		meter := &out.Meter[kind]
		now := spec.fill(out, kind, host)
		history := &t.Histories[index*xdp.Meters+kind]
		if then := before.Meters[kind]; then.ID != 0 {
			*history = running.Histories[before.Index*xdp.Meters+kind]
			now.succeed(then, spec.shared, history)
		} else {
			now.ID = t.Layout.newID()
		}
		meter.Id, meter.Generation, meter.Seed = now.ID, now.Generation, t.Layout.derive(seedSecret, now.ID)
		layout.Meters[kind] = now
		out.Meters |= 1 << kind
		out.Precise |= meter.Precise
		t.useIf(meter.Precise != 0, xdp.WeirFeatureUSES_PRECISE_CLOCK)
		t.useIf(meter.Fraction != 0, xdp.WeirFeatureUSES_FRACTIONS)
		t.useIf(meter.PerByte != 0, xdp.WeirFeatureUSES_BYTES)
	}
	if rule.Ban != nil && out.Observed == 0 {
		// A slow rule refuses seldom even when its source never lets up.
		token := out.Meter[xdp.WeirMeterKindMETER_SOURCE_PACKETS].Cost
		out.BanAfter, out.BanFor = xdp.Word(rule.Ban.After), xdp.Word(rule.Ban.For)
		out.BanPause = max(xdp.Word(time.Second+2*host.Tick), 2*token)
	}
	t.Layout.Rules = append(t.Layout.Rules, layout)

	own := index >= xdp.FirstRule
	t.useIf(own && rule.Total != nil, xdp.WeirFeatureUSES_TOTAL)
	t.useIf(rule.PerSubnet != nil, xdp.WeirFeatureUSES_SUBNET)
	t.useIf(out.BanFor != 0, xdp.WeirFeatureUSES_AUTO_BAN)
	t.useIf(rule.Fleet, xdp.WeirFeatureUSES_FLEET)
}

type meterSpec struct {
	policy.Bucket
	cost    uint64 // tokens a packet; 0 for a byte bucket
	divisor uint64 // of the rate
	shared  bool
	fleet   bool
}

// meterSpecs returns the rule's buckets by kind. It sets the masks even of absent ones, since
// regulars, bans and top group addresses by them.
func meterSpecs(rule *policy.Rule, out *xdp.WeirRule) (specs [xdp.Meters]*meterSpec) {
	for _, level := range Levels(rule) {
		masks := out.Meter[level.Packets].Mask
		for family := range xdp.WeirFamilyFAMILIES {
			masks[family] = xdp.Mask(level.PrefixLength(family))
		}
		for unit, bucket := range level.Buckets() {
			kind := int(level.Packets) + unit
			out.Meter[kind].Mask = masks
			if bucket == nil {
				continue
			}
			spec := meterSpec{Bucket: *bucket, divisor: 1, shared: level.share != 0}
			spec.fleet = rule.Fleet && level.Packets == xdp.WeirMeterKindMETER_SOURCE_PACKETS
			if unit == 0 {
				spec.cost = max(rule.Cost, 1)
			}
			specs[kind] = &spec
			if spec.shared && specs[level.share] == nil {
				share := meterSpec{Bucket: *bucket, cost: spec.cost, divisor: newcomerShare}
				share.Burst = max(spec.Burst/newcomerShare/2, spec.packetTokens())
				specs[level.share], out.Meter[level.share].Mask = &share, masks
			}
		}
	}
	return specs
}

func (s *meterSpec) packetTokens() uint64 {
	if s.cost == 0 {
		return typicalPacket
	}
	return s.cost
}

// fill sets everything in a meter that follows from the bucket alone.
func (s *meterSpec) fill(rule *xdp.WeirRule, kind int, host Host) MeterLayout {
	meter := &rule.Meter[kind]
	const fractionBits = uint(xdp.WeirConstantsFRACTION_BITS)
	perUnit := max(s.cost, 1)
	unit := product(uint64(s.Rate.Per), s.divisor, perUnit, 1<<fractionBits)
	unit.Div(unit, product(s.Rate.Tokens))
	meter.Cost = xdp.Word(time.Duration(new(big.Int).Rsh(unit, fractionBits).Uint64()))
	meter.Fraction = uint32(new(big.Int).Mod(unit, product(1<<fractionBits)).Uint64())

	// Rounding up lets the whole burst through whatever fraction the bucket has carried.
	timeOf := func(tokens uint64) uint64 {
		scale := product(perUnit, 1<<fractionBits)
		n := new(big.Int).Mul(unit, product(tokens))
		n.Add(n, scale).Sub(n, product(1)).Div(n, scale)
		return xdp.Word(time.Duration(n.Uint64()))
	}
	window, packet, ticks := timeOf(s.Burst), timeOf(min(s.packetTokens(), s.Burst)), xdp.Word(host.Tick)

	// The coarse clock hands out a tick's tokens at once. The bucket needs room for them, unless
	// losing a tick on each packet is itself within the promised 0.1%.
	if window-packet < 16*ticks && packet < 4000*ticks {
		meter.Precise = 1
	}
	if s.cost == 0 {
		meter.PerByte = 1
	}
	if s.fleet {
		meter.Fleet = 1
	}
	meter.Light = window / 16
	meter.Impossible = 2*window + xdp.Word(16*time.Second)
	for standing := range meter.Depth {
		meter.Depth[standing] = window
	}
	// Second chances come before a source's last tokens, so its own bulk traffic leaves some.
	meter.Depth[xdp.WeirStandingSTANDING_CALM] = max(window/8*7, packet)
	if kind == int(xdp.WeirMeterKindMETER_TOTAL_PACKETS) && host.CPUs > 1 {
		// What the CPUs hold is under 1% of the burst, and comes out of it.
		batch := min(maxBatch, s.Burst/s.cost/100/uint64(host.CPUs))
		meter.Batch = uint32(batch)
		meter.Depth[xdp.WeirStandingSTANDING_SHARE] -= timeOf(batch * s.cost * uint64(host.CPUs))
	}
	if s.shared {
		sixteenths := [...]uint64{
			xdp.WeirStandingSTANDING_CALM:      1,
			xdp.WeirStandingSTANDING_STRANGER:  10,
			xdp.WeirStandingSTANDING_RETURNING: 12,
			xdp.WeirStandingSTANDING_CROWDED:   13,
			xdp.WeirStandingSTANDING_REGULAR:   15,
		}
		for standing, part := range sixteenths {
			meter.Depth[standing] = max(window/16*part, min(window, 4*min(packet, window/4+1)))
		}
		meter.Depth[xdp.WeirStandingSTANDING_CALM] = max(window/16, packet)
	}

	token := float64(xdp.Word(1)) * float64(s.divisor) * float64(s.Rate.Per) / float64(s.Rate.Tokens)
	return MeterLayout{Token: token, Window: window}
}

func product(factors ...uint64) *big.Int {
	result := big.NewInt(1)
	for _, factor := range factors {
		result.Mul(result, new(big.Int).SetUint64(factor))
	}
	return result
}

// succeed makes m the same meter as before. If its limit differs, it starts a new generation, and
// records how to convert a debt: the same tokens, up to the smaller burst, at the new rate.
func (m *MeterLayout) succeed(before MeterLayout, shared bool, history *xdp.WeirHistory) {
	m.ID, m.Generation = before.ID, before.Generation
	if m.Token == before.Token && m.Window == before.Window {
		return
	}
	m.Generation = (m.Generation + 1) % uint8(xdp.WeirConstantsGENERATIONS)

	ratio := m.Token / before.Token
	if shared {
		// A flood's debt must not reach into the regulars' reserve when the burst shrinks.
		ratio = min(ratio, float64(m.Window)/float64(before.Window))
	}
	change := xdp.WeirChange{Cap: max(1, uint64(min(float64(before.Window), float64(m.Window)/ratio)))}
	// Scale both factors so that the largest product just fits.
	down := max(0, bits.Len64(change.Cap)-31)
	right := min(63, 62-bits.Len64(uint64(float64(change.Cap)*ratio)))
	change.Down, change.Right = uint32(down), uint32(right)
	change.Multiplier = uint64(math.Ldexp(ratio, down+right))
	history.To[m.Generation] = change
}
