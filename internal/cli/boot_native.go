package cli

import (
	"maps"
	"net"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

// firstMode keeps auto from breaking a network that is not configured yet. Under native XDP, drivers
// refuse a larger MTU and a bond refuses some ports. tc mode rules nothing out.
func firstMode(cmd *cobra.Command, device loader.InterfaceDiagnosis, asked loader.Mode) (loader.Mode, error) {
	switch {
	case asked != loader.Auto:
		return asked, waitingMarks.remove(device.Name)
	case device.Attached:
		return asked, nil
	case device.Driver == "bonding":
		sayf(cmd, "%s: a bond takes tc mode, so that any port can join it; list its ports instead for native mode", policy.Printable(device.Name))
		return loader.TC, nil
	case !device.Up && device.Mode == string(loader.Native):
		sayf(cmd, "%s: still down, so it takes tc mode until the network is configured", policy.Printable(device.Name))
		return loader.TC, waitingMarks.add(device.Name, loader.Native)
	}
	return asked, nil
}

// goNative ends what firstMode began. A refusal is no failure: the interface stays protected.
func (s *service) goNative(cmd *cobra.Command, _ []string) error {
	waiting, err := waitingMarks.read()
	if len(waiting) == 0 {
		return err
	}
	names := slices.Sorted(maps.Keys(waiting))
	const patience = 30 * time.Second
	for end := time.Now().Add(patience); slices.ContainsFunc(names, isDown) && time.Now().Before(end); {
		time.Sleep(time.Second / 4)
	}
	devices, err := devicesByName()
	if err != nil {
		return err
	}
	for _, name := range names {
		switch device := devices[name]; {
		case !device.Attached:
		case !device.Up:
			warnf(cmd, "%s: stays in tc mode while it is down; once it is up, run: systemctl start weir-native", policy.Printable(name))
			continue
		default:
			if err := s.attach(cmd, loader.Native, name); err != nil {
				warnf(cmd, "staying in tc mode: %v", err)
			}
		}
		if err := waitingMarks.remove(name); err != nil {
			return err
		}
	}
	return nil
}

func isDown(name string) bool {
	device, err := net.InterfaceByName(name)
	return err == nil && device.Flags&net.FlagUp == 0
}
