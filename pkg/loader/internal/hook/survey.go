package hook

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// network is a namespace's interfaces at one moment.
type network struct {
	devices []*device
	byIndex map[int]*device
	// hidden is set if an XDP program could not be opened to see whose it is.
	hidden bool
}

type device struct {
	*netlink.LinkAttrs
	link netlink.Link

	// hooks has two entries, XDP first, only after a kill in a change of mode.
	hooks          []Hook
	foreignXDP     string // describes another tool's program
	foreignFilters []string
	hasIngress     bool // a clsact or ingress qdisc
	lowers, uppers []*device
}

func (d *device) hooked() bool { return len(d.hooks) > 0 }

func (d *device) has(mode Mode) bool {
	return slices.ContainsFunc(d.hooks, func(h Hook) bool { return h.Mode == mode })
}

// Dump repeats a netlink dump that a concurrent change interrupted.
func Dump[T any](dump func() ([]T, error)) (items []T, err error) {
	for range 20 {
		if items, err = dump(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return items, err
}

// survey costs two dumps, and one more for each interface with ingress filters.
func survey() (*network, error) {
	conn, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open netlink: %w", err)
	}
	defer conn.Close()

	links, err := Dump(conn.LinkList)
	if err != nil {
		return nil, fmt.Errorf("list interfaces: %w", err)
	}
	n := &network{byIndex: make(map[int]*device, len(links))}
	names := map[ebpf.ProgramID]string{}
	for _, link := range links {
		d := &device{LinkAttrs: link.Attrs(), link: link}
		n.devices = append(n.devices, d)
		n.byIndex[d.Index] = d
		if err := d.readXDP(names); errors.Is(err, os.ErrPermission) {
			n.hidden = true
		} else if err != nil {
			return nil, err
		}
	}
	slices.SortFunc(n.devices, func(a, b *device) int { return cmp.Compare(a.Index, b.Index) })
	n.linkLayers()

	qdiscs, err := Dump(func() ([]netlink.Qdisc, error) { return conn.QdiscList(nil) })
	if err != nil {
		return nil, fmt.Errorf("list qdiscs: %w", err)
	}
	for _, q := range qdiscs {
		d := n.byIndex[q.Attrs().LinkIndex]
		if d == nil || (q.Type() != "clsact" && q.Type() != "ingress") {
			continue
		}
		d.hasIngress = true
		if err := d.readFilters(conn); err != nil {
			return nil, err
		}
	}
	return n, nil
}

func (n *network) requireOwners() error {
	if n.hidden {
		return fmt.Errorf("inspecting XDP programs needs root (CAP_SYS_ADMIN); use sudo: %w", os.ErrPermission)
	}
	return nil
}

func (d *device) readXDP(names map[ebpf.ProgramID]string) error {
	// A reload can free the program between the dump and the look-up.
	for range 20 {
		if d.Xdp == nil || !d.Xdp.Attached {
			return nil
		}
		err := d.identifyXDP(names)
		if !errors.Is(err, os.ErrNotExist) {
			return err
		}
		link, err := netlink.LinkByIndex(d.Index)
		if errors.As(err, new(netlink.LinkNotFoundError)) {
			return nil
		} else if err != nil {
			return fmt.Errorf("%s: %w", quote(d.Name), err)
		}
		d.Xdp = link.Attrs().Xdp
	}
	return fmt.Errorf("%s: its XDP program keeps changing; try again", quote(d.Name))
}

func (d *device) identifyXDP(names map[ebpf.ProgramID]string) error {
	mode := Native
	switch d.Xdp.AttachMode {
	case nl.XDP_ATTACHED_DRV:
	case nl.XDP_ATTACHED_SKB:
		mode = Generic
	default:
		d.foreignXDP = "offloaded to the NIC"
		return nil
	}
	id := ebpf.ProgramID(d.Xdp.ProgId)
	name, known := names[id]
	if !known {
		var err error
		if name, err = nameOf(id); errors.Is(err, os.ErrPermission) {
			d.foreignXDP = fmt.Sprintf("id %d, %s; only root can see whose", id, mode)
		}
		if err != nil {
			return fmt.Errorf("%s: inspect XDP program %d: %w", quote(d.Name), id, err)
		}
		names[id] = name
	}
	if variant, ours := parseProgramName(name); ours {
		d.hooks = append(d.hooks, Hook{Index: d.Index, Name: d.Name, Mode: mode, Variant: variant, Program: id})
	} else {
		d.foreignXDP = fmt.Sprintf("%s, id %d, %s", quote(cmp.Or(name, "unnamed")), id, mode)
	}
	return nil
}

func nameOf(id ebpf.ProgramID) (string, error) {
	program, err := ebpf.NewProgramFromID(id)
	if err != nil {
		return "", err
	}
	defer program.Close()
	info, err := program.Info()
	if err != nil {
		return "", err
	}
	return info.Name, nil
}

func (d *device) readFilters(conn *netlink.Handle) error {
	filters, err := Dump(func() ([]netlink.Filter, error) { return conn.FilterList(d.link, netlink.HANDLE_MIN_INGRESS) })
	if err != nil {
		return fmt.Errorf("%s: list tc filters: %w", quote(d.Name), err)
	}
	for _, f := range filters {
		what := f.Type()
		if bpf, ok := f.(*netlink.BpfFilter); ok {
			variant, ours := parseProgramName(bpf.Name)
			if ours && (bpf.Handle == handleGuest || bpf.Handle == handleOwner) {
				d.hooks = append(d.hooks, Hook{
					Index: d.Index, Name: d.Name, Mode: TC, Variant: variant,
					Program: ebpf.ProgramID(bpf.Id), priority: bpf.Priority, handle: bpf.Handle,
				})
				continue
			}
			what += " " + quote(bpf.Name)
		}
		d.foreignFilters = append(d.foreignFilters, fmt.Sprintf("%s, priority %d", what, f.Attrs().Priority))
	}
	return nil
}

// find resolves names and alternative names, and drops repeats.
func (n *network) find(names []string) ([]*device, error) {
	byName := make(map[string]*device, len(n.devices))
	existing := make([]string, len(n.devices))
	for i, d := range n.devices {
		existing[i], byName[d.Name] = d.Name, d
		for _, alt := range d.AltNames {
			byName[alt] = d
		}
	}
	var found []*device
	for _, name := range names {
		d := byName[name]
		if d == nil {
			return nil, fmt.Errorf("%s: %w; this network namespace has %s", quote(name), ErrNoInterface, list(existing))
		}
		if !slices.Contains(found, d) {
			found = append(found, d)
		}
	}
	return found, nil
}

// framing says whether the device's packets start at the IP header. It is not
// ok if they start with a header other than Ethernet's.
func (d *device) framing() (rawIP, ok bool) {
	switch d.EncapType {
	case "ether", "loopback":
		return false, true
	case "none", "void", "ppp", "slip", "ipip", "sit", "tunnel6", "gre",
		fmt.Sprint("unknown", unix.ARPHRD_RAWIP), fmt.Sprint("unknown", unix.ARPHRD_IP6GRE):
		return true, true
	}
	return false, false
}

const standardMTU = 1500

// variant is the first build to try on the device in a mode.
func (d *device) variant(mode Mode, standby bool) Variant {
	rawIP, _ := d.framing()
	return Variant{TC: mode == TC, Frags: mode != TC && d.MTU > standardMTU, RawIP: rawIP, Standby: standby}
}
