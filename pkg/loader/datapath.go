package loader

import (
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"

	"github.com/weir-xdp/weir/internal/xdp"
	"github.com/weir-xdp/weir/pkg/loader/internal/compile"
	"github.com/weir-xdp/weir/pkg/loader/internal/hook"
)

// strangerLifetime is how long the tables should remember a stranger in a flood. TCP retries a SYN
// after a second.
const strangerLifetime = 2 * time.Second

// datapath is one policy's maps and programs, ready to take over from the running ones. Building it
// changes nothing that the running program reads.
type datapath struct {
	manifest    *manifest
	maps        mapSet
	tier        xdp.WeirTier
	spec        *ebpf.CollectionSpec
	kernelTypes *btf.Cache
	programs    map[hook.Variant]*ebpf.Program
	resizes     []func() error
}

// newDatapath builds on the state of running, which may be nil. A simulation passes no kernelTypes.
func newDatapath(m *manifest, running *Limiter, now time.Duration, kernelTypes *btf.Cache) (_ *datapath, err error) {
	d := &datapath{manifest: m, maps: mapSet{}, kernelTypes: kernelTypes, programs: map[hook.Variant]*ebpf.Program{}}
	defer func() {
		if err != nil {
			d.close()
		}
	}()
	host, err := describeHost(kernelTypes)
	if err != nil {
		return nil, err
	}
	if d.spec, err = xdp.LoadWeir(); err != nil {
		return nil, err
	}

	var inherited *compile.Running
	var runningMaps mapSet
	m.Revision = 1
	if running != nil {
		runningMaps, m.Revision = running.maps, running.manifest.Revision+1
		inherited = &compile.Running{Layout: running.manifest.Layout}
		if inherited.Histories, err = dateChanges(running.maps, now); err != nil {
			return nil, err
		}
	}
	tables := compile.Compile(m.Policy, m.Observe, host, inherited)
	m.Layout, m.Conntrack, d.tier = tables.Layout, host.Conntrack, xdp.WeirTier(tables.Settings.Tier)

	if d.resizes, err = inherit(d.maps, runningMaps, d.spec, stateMaps(tables, m.Policy.Tables)); err != nil {
		return nil, err
	}
	if running != nil {
		if err := d.takeSlots(running.manifest); err != nil {
			return nil, err
		}
	}
	size := func(name string) int { return int(d.maps[name].MaxEntries()) }
	tables.Settings.FrontShift = compile.IndexShift(size(xdp.WeirMapFront))
	tables.Settings.RegularsShift = compile.IndexShift(size(xdp.WeirMapRegulars))
	tables.Settings.NewcomersShift = compile.IndexShift(size(xdp.WeirMapNewcomers))
	pace := func(entries int) uint64 {
		return xdp.Word(strangerLifetime) * uint64(xdp.WeirConstantsPACE_BATCH) / uint64(entries)
	}
	tables.Settings.PaceCost[xdp.WeirPacePACE_NEWCOMERS] = pace(size(xdp.WeirMapNewcomers) * newcomerWays)
	tables.Settings.PaceCost[xdp.WeirPacePACE_REGULARS] = pace(size(xdp.WeirMapRegulars) * regularWays)

	specs := d.spec.Maps
	return d, errors.Join(
		d.maps.createConstant(mapSettings, &tables.Settings),
		d.maps.createConstant(mapRules, reinterpret[byte](tables.Rules[:])),
		createFrom(d.maps, specs[xdp.WeirMapHistories], tables.Histories),
		createFrom(d.maps, specs[xdp.WeirMapRuleSets], tables.RuleSets),
		createFrom(d.maps, specs[xdp.WeirMapListFilter], tables.Filter),
		createFrom(d.maps, specs[xdp.WeirMapListIndex], tables.Index),
		createFrom(d.maps, specs[xdp.WeirMapBoundaries4], tables.Boundaries4),
		createFrom(d.maps, specs[xdp.WeirMapBoundaries6], tables.Boundaries6),
		d.maps.create(specs[xdp.WeirMapScratch], 0),
		m.store(d.maps),
	)
}

// takeSlots clears what earlier rules left in the slots and totals that this policy newly uses.
// Counters are never cleared, since the limiter's totals include them; a rule remembers its base.
func (d *datapath) takeSlots(running *manifest) error {
	tallies, err := readTallies(d.maps)
	if err != nil {
		return err
	}
	d.manifest.Bases = map[int]xdp.WeirTally{}
	return withArray(d.maps[xdp.WeirMapRuleStates], func(states []xdp.WeirRuleState) error {
		for _, rule := range d.manifest.Layout.Rules {
			base, state := running.Bases[rule.Slot], &states[rule.Slot]
			if before := running.Layout.Rule(rule.Name); before == nil {
				base, *state = tallies[rule.Slot], xdp.WeirRuleState{}
			} else {
				for unit := range state.Total {
					if before.Meters[int(xdp.WeirMeterKindMETER_TOTAL_PACKETS)+unit].ID == 0 {
						state.Total[unit] = 0
					}
				}
			}
			if base != (xdp.WeirTally{}) {
				d.manifest.Bases[rule.Slot] = base
			}
		}
		return nil
	})
}

// dateChanges dates each change of rate that no packet has dated yet, and returns the histories.
func dateChanges(maps mapSet, now time.Duration) (histories []xdp.WeirHistory, err error) {
	err = withArray(maps[xdp.WeirMapHistories], func(live []xdp.WeirHistory) error {
		for i := range live {
			for generation := range live[i].To {
				if change := &live[i].To[generation]; change.Cap != 0 {
					atomic.CompareAndSwapUint64(&change.At, 0, xdp.Word(now))
				}
			}
		}
		histories = slices.Clone(live)
		return nil
	})
	return histories, err
}

// takeOver runs swap, which must put the datapath's programs in charge, at the last moment.
func (d *datapath) takeOver(now func() time.Duration, swap func() error) error {
	// The buckets go last, because tokens taken between their copy and the swap are given again.
	for _, resize := range slices.Backward(d.resizes) {
		if err := resize(); err != nil {
			return err
		}
	}
	d.resizes = nil
	if err := swap(); err != nil {
		return err
	}
	_, err := dateChanges(d.maps, now())
	return err
}

func (d *datapath) close() {
	for _, program := range d.programs {
		_ = program.Close()
	}
	d.maps.close()
}
