package loader

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"

	"github.com/weir-xdp/weir/internal/xdp"
	"github.com/weir-xdp/weir/pkg/loader/internal/compile"
	"github.com/weir-xdp/weir/pkg/policy"
)

const (
	frontWays    = int(xdp.WeirConstantsFRONT_WAYS)
	regularWays  = int(xdp.WeirConstantsREGULAR_WAYS)
	newcomerWays = 4
	// The host essentials know their regulars under any policy, and need little room for them.
	essentialRegulars  = 1 << 12
	essentialNewcomers = 1 << 18
	maxOffenders       = 1 << 16
	maxFleetSources    = 1 << 16
)

// stateMap is a map that passes from each program to the next.
type stateMap struct {
	name    string
	entries int  // 0 for the size that the C gives it
	unused  bool // by this policy, so any size that it already has will do
	// resize fills a map of a new size from the old one. Without it, the contents are not worth keeping.
	resize func(from, to *ebpf.Map) error
}

func stateMaps(tables *compile.Tables, sizes policy.Tables) []stateMap {
	sized := func(features xdp.WeirFeature, m stateMap, least int) stateMap {
		if !tables.Uses(features) {
			m.entries, m.unused = least, true
		}
		return m
	}
	const shared = xdp.WeirFeatureUSES_TOTAL | xdp.WeirFeatureUSES_SUBNET
	defaults := policy.DefaultTables()
	sources := cmp.Or(sizes.Sources, defaults.Sources)
	regulars := cmp.Or(sizes.Regulars, defaults.Regulars) / regularWays
	newcomers := cmp.Or(sizes.Newcomers, defaults.Newcomers) / newcomerWays
	return []stateMap{
		{name: xdp.WeirMapFront, entries: sources / frontWays, resize: resizeLines(mergeFront)},
		{name: xdp.WeirMapBuckets, entries: sources, resize: copyBuckets},
		sized(shared, stateMap{name: xdp.WeirMapRegulars, entries: regulars, resize: resizeLines(mergeRegulars)}, essentialRegulars/regularWays),
		sized(shared, stateMap{name: xdp.WeirMapNewcomers, entries: newcomers, resize: resizeLines(slices.Max[[]uint64])}, essentialNewcomers/newcomerWays),
		sized(xdp.WeirFeatureUSES_AUTO_BAN, stateMap{name: xdp.WeirMapOffenders, entries: maxOffenders}, 1),
		sized(xdp.WeirFeatureUSES_FLEET, stateMap{name: xdp.WeirMapUsage, entries: maxFleetSources}, 1),
		{name: mapControl},
		{name: xdp.WeirMapRuleStates},
		{name: xdp.WeirMapTallies},
		{name: xdp.WeirMapBans},
		{name: xdp.WeirMapBanReasons},
		{name: xdp.WeirMapBanFilter},
		{name: xdp.WeirMapFragments},
		{name: xdp.WeirMapFlows},
		{name: xdp.WeirMapTalkers},
		{name: xdp.WeirMapTalkerTags},
		{name: xdp.WeirMapCaptureCpus},
		{name: xdp.WeirMapCaptures},
	}
}

// inherit gives next the running state maps, and creates those that are missing or change size. It
// returns the work of filling the resized ones, which is best left until just before the swap.
func inherit(next, running mapSet, spec *ebpf.CollectionSpec, wanted []stateMap) (resizes []func() error, err error) {
	for _, want := range wanted {
		old := running[want.name]
		if old != nil && (want.entries == 0 || want.unused || want.entries == int(old.MaxEntries())) {
			if next[want.name], err = old.Clone(); err != nil {
				return nil, fmt.Errorf("keep the %s table: %w", want.name, err)
			}
			continue
		}
		if err := next.create(spec.Maps[want.name], want.entries); err != nil {
			return nil, err
		}
		if old != nil && want.resize != nil {
			resizes = append(resizes, func() error { return want.resize(old, next[want.name]) })
		}
	}
	return resizes, nil
}

// resizeLines resizes a table that is indexed by the top bits of a hash. In a larger one each line
// goes to every place where its entries may now belong, and the strays age out.
func resizeLines[Line any](merge func([]Line) Line) func(from, to *ebpf.Map) error {
	return func(from, to *ebpf.Map) error {
		return withArray(from, func(old []Line) error {
			return withArray(to, func(lines []Line) error {
				for i := range lines {
					first := i * len(old) / len(lines)
					if len(old) > len(lines) {
						lines[i] = merge(old[first : first+len(old)/len(lines)])
					} else {
						lines[i] = old[first]
					}
				}
				return nil
			})
		})
	}
}

// mergeFront keeps one line and spills the rest, whose heavy buckets are in the hash map.
func mergeFront(lines []xdp.WeirFrontLine) xdp.WeirFrontLine {
	merged := lines[0]
	for _, line := range lines[1:] {
		merged.SpilledUntil = max(merged.SpilledUntil, line.SpilledUntil)
		for _, word := range line.Word {
			if word&uint64(xdp.WeirConstantsWORD_HEAVY) != 0 {
				merged.SpilledUntil = max(merged.SpilledUntil, uint32((word+1<<xdp.WeirConstantsGRACE_SHIFT)>>xdp.WeirConstantsMOMENT_SHIFT))
			}
		}
	}
	return merged
}

// mergeRegulars keeps the best known sources, and among equals those seen last.
func mergeRegulars(lines []xdp.WeirRegularLine) (merged xdp.WeirRegularLine) {
	type entry struct{ mark, seen uint32 }
	entries := make([]entry, 0, len(lines)*regularWays)
	for _, line := range lines {
		for way, mark := range line.Mark {
			entries = append(entries, entry{mark, line.Seen[way]})
		}
	}
	const acquaintance = 3 // the mask of a mark's low bits
	slices.SortFunc(entries, func(a, b entry) int {
		return cmp.Or(cmp.Compare(b.mark&acquaintance, a.mark&acquaintance), cmp.Compare(b.seen, a.seen))
	})
	for way := range regularWays {
		merged.Mark[way], merged.Seen[way] = entries[way].mark, entries[way].seen
	}
	return merged
}

// copyBuckets copies the buckets that owe the most last, so that a smaller map keeps them.
func copyBuckets(from, to *ebpf.Map) error {
	type entry struct {
		key    xdp.WeirBucketKey
		bucket xdp.WeirBucket
	}
	var entries []entry
	err := eachEntry(from, func(keys []xdp.WeirBucketKey, buckets []xdp.WeirBucket) error {
		for i := range keys {
			entries = append(entries, entry{keys[i], buckets[i]})
		}
		return nil
	})
	if err != nil || len(entries) == 0 {
		return err
	}
	slices.SortFunc(entries, func(a, b entry) int { return cmp.Compare(a.bucket.Word, b.bucket.Word) })
	keys, buckets := make([]xdp.WeirBucketKey, len(entries)), make([]xdp.WeirBucket, len(entries))
	for i, e := range entries {
		keys[i], buckets[i] = e.key, e.bucket
	}
	_, err = to.BatchUpdate(keys, buckets, nil)
	return err
}
