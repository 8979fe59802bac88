// Package hook puts weir's programs on network interfaces and finds them
// again. It works over netlink, so a hook outlives the process, and it acts on
// the calling thread's network namespace. It knows nothing of the data path.
package hook

import (
	"fmt"
	"strings"

	"github.com/cilium/ebpf"
)

// Mode is the place in the receive path where a program runs.
type Mode string

// The modes. Auto is only ever asked for; a Hook has one of the others.
const (
	Auto    Mode = "auto"
	Native  Mode = "native"
	Generic Mode = "generic"
	TC      Mode = "tc"
)

// fallback is what Auto uses where the driver refuses native XDP. Generic XDP drops no more
// cheaply, slows bulk TCP by turning GRO off, and charges a packet merged below it as one.
const fallback = TC

func (m Mode) isXDP() bool { return m == Native || m == Generic }

// Variant is which build of the program a hook needs.
type Variant struct {
	TC      bool // a tc classifier, not an XDP program
	Frags   bool // XDP that accepts multi-buffer packets
	RawIP   bool // packets have no Ethernet header
	Standby bool // pass everything uncharged: lower devices have charged it
}

const programName = "weir"

// ProgramName is the name that the program must be loaded under. It is how a
// later process recognises weir's programs and their variants.
func (v Variant) ProgramName() string {
	name := []byte(programName + "_")
	for i, set := range [...]bool{v.TC, v.Frags, v.RawIP, v.Standby} {
		if set {
			name = append(name, "tfrs"[i])
		}
	}
	return strings.TrimSuffix(string(name), "_")
}

// parseProgramName ignores letters that it does not know, so that an old
// binary can still detach a newer one's programs.
func parseProgramName(name string) (v Variant, ours bool) {
	base, letters, _ := strings.Cut(name, "_")
	if base != programName {
		return Variant{}, false
	}
	has := func(letter string) bool { return strings.Contains(letters, letter) }
	return Variant{TC: has("t"), Frags: has("f"), RawIP: has("r"), Standby: has("s")}, true
}

// Programs returns the program for a variant. The caller loads, caches and
// closes the programs.
type Programs func(Variant) (*ebpf.Program, error)

// Hook is one of weir's programs on one interface.
type Hook struct {
	Index   int
	Name    string
	Mode    Mode
	Variant Variant
	Program ebpf.ProgramID
	// CoveredBy names the protected lower devices whose packets reach this one.
	CoveredBy []string
	// Uncovered names the lower devices that are not protected, if others are.
	Uncovered []string

	priority uint16 // of the tc filter
	handle   uint32
}

// Warning describes layers that have changed since weir last arranged them,
// such as a bridge with a new port. It is empty when all is well.
func (h Hook) Warning() string {
	name := quote(h.Name)
	switch {
	case h.Variant.Standby && len(h.CoveredBy) == 0:
		return fmt.Sprintf("%s is not protected: it relies on lower devices that weir has left; run: weir attach %[1]s", name)
	case h.Variant.Standby && len(h.Uncovered) > 0:
		return fmt.Sprintf("%s is not protected from packets that arrive through %s; run: weir attach %s",
			name, list(h.Uncovered), words(h.Uncovered))
	case !h.Variant.Standby && len(h.CoveredBy) > 0:
		return fmt.Sprintf("%s charges packets that %s already charged; run: weir attach %s",
			name, list(h.CoveredBy), words(append([]string{h.Name}, h.Uncovered...)))
	}
	return ""
}

// DetachCommand is a shell command that removes the hook without weir.
func (h Hook) DetachCommand() string {
	switch h.Mode {
	case TC:
		return fmt.Sprintf("tc filter del dev %s ingress pref %d handle %#x bpf", quote(h.Name), h.priority, h.handle)
	case Generic:
		return fmt.Sprintf("ip link set dev %s xdpgeneric off", quote(h.Name))
	default:
		return fmt.Sprintf("ip link set dev %s xdpdrv off", quote(h.Name))
	}
}

// List returns weir's hooks in this network namespace, by interface index.
func List() ([]Hook, error) {
	n, err := survey()
	if err != nil {
		return nil, err
	}
	if err := n.requireOwners(); err != nil {
		return nil, err
	}
	var hooks []Hook
	for _, d := range n.devices {
		for _, h := range d.hooks {
			c := d.cover((*device).hooked)
			h.CoveredBy = c.by
			if c.partial() {
				h.Uncovered = c.open
			}
			hooks = append(hooks, h)
		}
	}
	return hooks, nil
}
