package hook

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/safchain/ethtool"
)

// NIC is what a driver says of its device. What it will not say is zero.
type NIC struct {
	Driver string
	// RxQueues and TxQueues are in use, out of MaxRxQueues and MaxTxQueues.
	RxQueues, TxQueues, MaxRxQueues, MaxTxQueues int
	// Offloads holds the receive offloads that bear on XDP, by ethtool's short names.
	Offloads map[string]bool

	combined bool // queues come in pairs
}

func (d *device) nic() NIC {
	nic := NIC{Driver: d.link.Type(), RxQueues: d.NumRxQueues, TxQueues: d.NumTxQueues, Offloads: map[string]bool{}}
	if d.EncapType == "loopback" {
		nic.Driver = "loopback"
	}
	tool, err := ethtool.NewEthtool()
	if err != nil {
		return nic
	}
	defer tool.Close()
	if driver, err := tool.DriverName(d.Name); err == nil {
		nic.Driver = cmp.Or(driver, nic.Driver)
	}
	if c, err := tool.GetChannels(d.Name); err == nil {
		nic.RxQueues, nic.TxQueues = int(c.RxCount+c.CombinedCount), int(c.TxCount+c.CombinedCount)
		nic.MaxRxQueues, nic.MaxTxQueues = int(max(c.MaxRx, c.MaxCombined)), int(max(c.MaxTx, c.MaxCombined))
		nic.combined = c.CombinedCount > 0
	}
	features, _ := tool.Features(d.Name)
	for feature, name := range map[string]string{"rx-gro": "gro", "rx-lro": "lro", "rx-gro-hw": "rx-gro-hw", "rx-vlan-hw-parse": "rxvlan"} {
		if on, known := features[feature]; known {
			nic.Offloads[name] = on
		}
	}
	return nic
}

// needs is what a driver asks before it runs native XDP, with 4 KiB pages.
type needs struct {
	since      Kernel // native XDP
	mtu        int    // the largest without multi-buffer
	fragsSince Kernel // zero: no multi-buffer
	halfQueues bool
	off        []string // offloads
}

var driverNeeds = map[string]needs{
	"virtio_net": {mtu: 3506, fragsSince: Kernel{6, 3}},
	"ena":        {mtu: 3498, halfQueues: true},
	"gve":        {since: Kernel{6, 4}, mtu: 2032, halfQueues: true, off: []string{"lro"}},
	"hv_netvsc":  {mtu: 3506, off: []string{"lro"}},
	"mlx5_core":  {mtu: 3498, fragsSince: Kernel{5, 18}, off: []string{"lro", "rx-gro-hw"}},
	"ixgbe":      {mtu: 3050},
	"i40e":       {mtu: 3046, fragsSince: Kernel{6, 4}},
	"ice":        {mtu: 3046, fragsSince: Kernel{6, 3}},
	"veth":       {mtu: 3520, fragsSince: Kernel{5, 18}},
}

// Obstacle is one thing that keeps a driver from running native XDP.
type Obstacle struct {
	Cause   string
	Command string // removes it; empty if no command can
}

// Summarise returns the causes, and a command if one would remove them all.
func Summarise(obstacles []Obstacle) (causes []string, command string) {
	var commands []string
	for _, o := range obstacles {
		causes, commands = append(causes, o.Cause), append(commands, o.Command)
	}
	if slices.Contains(commands, "") {
		return causes, ""
	}
	return causes, strings.Join(commands, " && ")
}

func (nic NIC) obstacles(name string, mtu int, kernel Kernel) []Obstacle {
	need, known := driverNeeds[nic.Driver]
	if !known {
		return nil
	}
	if kernel.Before(need.since) {
		return []Obstacle{{Cause: fmt.Sprintf("it needs Linux %v", need.since)}}
	}
	var found []Obstacle
	name = quote(name)
	if frags := need.fragsSince != (Kernel{}) && !kernel.Before(need.fragsSince); mtu > need.mtu && !frags {
		found = append(found, Obstacle{
			fmt.Sprintf("MTU %d is over its limit of %d", mtu, need.mtu),
			fmt.Sprintf("ip link set dev %s mtu %d", name, need.mtu),
		})
	}
	if half := nic.MaxTxQueues / 2; need.halfQueues && nic.MaxTxQueues > 0 && nic.TxQueues > half {
		o := Obstacle{Cause: fmt.Sprintf("it needs half of its %d queues free", nic.MaxTxQueues)}
		if half > 0 && nic.combined {
			o.Command = fmt.Sprintf("ethtool -L %s combined %d", name, half)
		} else if half > 0 {
			o.Command = fmt.Sprintf("ethtool -L %s rx %d tx %[2]d", name, half)
		}
		found = append(found, o)
	}
	for _, offload := range need.off {
		if nic.Offloads[offload] {
			found = append(found, Obstacle{offload + " is on", fmt.Sprintf("ethtool -K %s %s off", name, offload)})
		}
	}
	return found
}

// noNativeError is a driver's refusal, in parts so that a note can reuse them.
type noNativeError struct {
	name, cause, fix string
	err              error
}

func (e *noNativeError) Unwrap() error { return e.err }

func (e *noNativeError) Error() string {
	return fmt.Sprintf("%s: %s; --mode %s works without it%s", quote(e.name), e.cause, fallback, e.fix)
}

func (d *device) explainRefusal(r *refusal) error {
	nic := d.nic()
	e := &noNativeError{name: d.Name, err: r}
	if r.meansNoNativeXDP() {
		e.cause = fmt.Sprintf("the %s driver has no native XDP", nic.Driver)
		return e
	}
	kernel, _ := RunningKernel()
	causes, command := Summarise(nic.obstacles(d.Name, d.MTU, kernel))
	causes = append([]string{r.Error()}, causes...)
	if len(causes) == 1 && r.reason == "" {
		causes = append(causes, "dmesg may say why")
	}
	e.cause = fmt.Sprintf("the %s driver refuses native XDP (%s)", nic.Driver, strings.Join(causes, "; "))
	if command != "" {
		e.fix = fmt.Sprintf("; for native mode, run: %s && weir attach %s --mode native", command, quote(d.Name))
	}
	return e
}
