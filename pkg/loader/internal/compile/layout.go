package compile

import (
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"slices"

	"github.com/weir-xdp/weir/internal/xdp"
)

// Layout ties rules, by name, to their counters and buckets in the state maps. Its JSON is stored
// in the kernel, so that the next policy can find them.
type Layout struct {
	Secret []byte       `json:"secret"` // seeds every hash
	LastID uint32       `json:"last_id"`
	Rules  []RuleLayout `json:"rules"` // in the order of [Rules]
}

// RuleLayout is one rule's place in the state.
type RuleLayout struct {
	Name   string                  `json:"name"`
	Index  int                     `json:"index"` // in the rule table
	Slot   int                     `json:"slot"`  // in the counters and the rule states
	ID     uint32                  `json:"id"`
	Meters [xdp.Meters]MeterLayout `json:"meters"`
}

// MeterLayout identifies one kind of bucket of a rule, and says how to read its words.
type MeterLayout struct {
	ID         uint32  `json:"id,omitempty"` // 0 if the rule has no such bucket
	Generation uint8   `json:"generation,omitempty"`
	Token      float64 `json:"token,omitempty"`  // the time that one token takes, as a word
	Window     uint64  `json:"window,omitempty"` // the time that the burst takes, as a word
}

// Rule returns the rule with a name, or nil.
func (l *Layout) Rule(name string) *RuleLayout {
	if i := slices.IndexFunc(l.Rules, func(r RuleLayout) bool { return r.Name == name }); i >= 0 {
		return &l.Rules[i]
	}
	return nil
}

func newLayout(secret string) *Layout { return &Layout{Secret: []byte(cmp.Or(secret, rand.Text()))} }

func (l *Layout) successor() *Layout { return &Layout{Secret: l.Secret, LastID: l.LastID} }

func (l *Layout) newID() uint32 {
	l.LastID++
	return l.LastID
}

// freeSlot returns a slot that neither layout uses, since the running program counts in its own
// until the swap.
func freeSlot(running, next *Layout) int {
	var taken [xdp.RuleSlots]bool
	for _, rules := range [][]RuleLayout{running.Rules, next.Rules} {
		for i := range rules {
			taken[rules[i].Slot] = true
		}
	}
	return xdp.FirstRule + slices.Index(taken[xdp.FirstRule:], false)
}

type secretPurpose byte

const (
	multiplierSecret secretPurpose = iota
	seedSecret
	filterSecret
)

func (l *Layout) derive(purpose secretPurpose, n uint32) uint64 {
	sum := sha256.Sum256(binary.LittleEndian.AppendUint32(append([]byte{byte(purpose)}, l.Secret...), n))
	return binary.LittleEndian.Uint64(sum[:])
}
