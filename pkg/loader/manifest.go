package loader

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/xdp"
	"github.com/weir-xdp/weir/pkg/loader/internal/compile"
	"github.com/weir-xdp/weir/pkg/policy"
)

const (
	formatVersion = uint32(xdp.WeirConstantsFORMAT_VERSION)
	// The manifest map starts with the format version and the length of the JSON that follows.
	// Those eight bytes stay the same in every format.
	manifestHeader = 8
	blobPage       = 4096
)

var errDamaged = errors.New("the running limiter's state is incomplete; run weir detach, then attach again")

// manifest describes one program and its maps. It is written once, before the program is attached.
type manifest struct {
	Config
	Revision  uint64          `json:"revision"`
	AppliedAt time.Time       `json:"applied_at"`
	Conntrack bool            `json:"conntrack"`
	Layout    *compile.Layout `json:"layout"`
	// Bases holds what a slot had counted for earlier rules when its present rule took it.
	Bases map[int]xdp.WeirTally `json:"bases,omitempty"`
	Trial *trial                `json:"trial,omitempty"`
	// Ranges gives the IPv4 and IPv6 ranges of each source in the lists map, in order.
	Ranges [][2]int `json:"ranges,omitempty"`
}

// trial is the way back from a policy that awaits confirmation.
type trial struct {
	Deadline time.Duration `json:"deadline"` // on the kernel's clock
	Previous Config        `json:"previous"`
}

func sourcesOf(p *policy.Policy) iter.Seq[*policy.Source] {
	return func(yield func(*policy.Source) bool) {
		lists := []policy.List{p.Allow, p.Deny}
		for i := range p.Rules {
			lists = append(lists, p.Rules[i].Match.From, p.Rules[i].Match.To)
		}
		for _, list := range lists {
			for i := range list {
				if !yield(&list[i]) {
					return
				}
			}
		}
	}
}

func (m *manifest) sources() []*policy.Source {
	sources := slices.Collect(sourcesOf(m.Policy))
	if m.Trial != nil {
		sources = slices.AppendSeq(sources, sourcesOf(m.Trial.Previous.Policy))
	}
	return sources
}

// store puts the manifest and the policy's addresses into maps of their own.
func (m *manifest) store(maps mapSet) error {
	var lists [][]byte
	m.Ranges = nil
	for _, source := range m.sources() {
		m.Ranges = append(m.Ranges, [2]int{len(source.Set.V4), len(source.Set.V6)})
		lists = append(lists, reinterpret[byte](source.Set.V4), reinterpret[byte](source.Set.V6))
	}
	text, err := json.Marshal(m)
	if err != nil {
		return fmt.Errorf("encode the policy: %w", err)
	}
	header := binary.LittleEndian.AppendUint32(nil, formatVersion)
	header = binary.LittleEndian.AppendUint32(header, uint32(len(text)))
	return errors.Join(createBlob(maps, mapManifest, header, text), createBlob(maps, mapLists, lists...))
}

func createBlob(maps mapSet, name string, parts ...[]byte) error {
	size := 0
	for _, part := range parts {
		size += len(part)
	}
	spec := &ebpf.MapSpec{Name: name, Type: ebpf.Array, KeySize: 4, ValueSize: blobPage, Flags: unix.BPF_F_MMAPABLE}
	if err := maps.create(spec, size/blobPage+1); err != nil {
		return err
	}
	return withArray(maps[name], func(blob []byte) error {
		for _, part := range parts {
			blob = blob[copy(blob, part):]
		}
		return nil
	})
}

// readManifest reads a manifest without its addresses.
func readManifest(maps mapSet) (*manifest, error) {
	if maps[mapManifest] == nil {
		return nil, errDamaged
	}
	var m manifest
	return &m, withArray(maps[mapManifest], func(blob []byte) error {
		if version := binary.LittleEndian.Uint32(blob); version > formatVersion {
			return fmt.Errorf("%w (state format %d; this one reads %d); use that weir, or run weir detach",
				ErrNewerFormat, version, formatVersion)
		}
		length, text := int(binary.LittleEndian.Uint32(blob[4:])), blob[manifestHeader:]
		if length > len(text) || json.Unmarshal(text[:length], &m) != nil || m.Policy == nil || m.Layout == nil {
			return errDamaged
		}
		return nil
	})
}

// withLists calls use with a fresh manifest whose addresses lie in the kernel's memory, so that
// looking one up costs the same however long the lists are. use must not keep them.
func withLists(maps mapSet, use func(*manifest) error) error {
	m, err := readManifest(maps)
	if err != nil {
		return err
	}
	return withArray(maps[mapLists], func(blob []byte) error {
		for i, source := range m.sources() {
			source.Set.V4 = takeRanges[policy.Range4](&blob, m.Ranges[i][0])
			source.Set.V6 = takeRanges[policy.Range6](&blob, m.Ranges[i][1])
		}
		return use(m)
	})
}

func takeRanges[Range any](blob *[]byte, count int) []Range {
	if count == 0 {
		return nil
	}
	ranges := reinterpret[Range](*blob)[:count:count]
	*blob = (*blob)[len(reinterpret[byte](ranges)):]
	return ranges
}

// readWholeManifest reads a manifest with its own copy of the addresses.
func readWholeManifest(maps mapSet) (whole *manifest, err error) {
	err = withLists(maps, func(m *manifest) error {
		for _, source := range m.sources() {
			source.Set = policy.Set{V4: slices.Clone(source.Set.V4), V6: slices.Clone(source.Set.V6)}
		}
		whole = m
		return nil
	})
	return whole, err
}
