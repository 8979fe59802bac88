package cli

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

func init() { register(newDoctorCommand) }

func newDoctorCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "doctor [IFACE...]",
		Short: "Say whether weir can run here, and in which mode",
		Long: `Examine the kernel, your privileges and the interfaces. For each, doctor says
which mode attach would use and, if that is not native, why, with the command
that would allow it. It changes nothing, and exits with 1 if weir cannot run.`,
		Example: `  weir doctor
  weir doctor eth0`,
		ValidArgsFunction: completeInterfaces,
		PreRun:            dieOnInterrupt,
		RunE: func(cmd *cobra.Command, interfaces []string) error {
			diagnosis, err := loader.Diagnose(interfaces...)
			switch {
			case err != nil:
				return err
			case asJSON:
				err = writeJSON(cmd.OutOrStdout(), diagnosis)
			default:
				err = writeDiagnosis(cmd.OutOrStdout(), diagnosis)
			}
			if err == nil && len(diagnosis.Problems) > 0 {
				return errors.New(strings.Join(diagnosis.Problems, "; "))
			}
			for _, device := range diagnosis.Interfaces {
				if err == nil && len(interfaces) > 0 && device.Mode == "" {
					return fmt.Errorf("cannot attach to %s: %s", policy.Printable(device.Name), device.Reason)
				}
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func writeDiagnosis(w io.Writer, d *loader.Diagnosis) error {
	paint := render.PaletteFor(w)
	either := func(good bool, yes, no string) string {
		if good {
			return paint.Good(yes)
		}
		return paint.Warn(no)
	}
	lacking := "not root on the host"
	if len(d.MissingCapabilities) > 0 {
		lacking = "missing " + render.List(d.MissingCapabilities)
	}
	table := render.NewTable()
	table.Row("Kernel", render.Line(d.Kernel)+", "+either(d.KernelSupported, "supported", "too old"))
	table.Row("Privileges", either(d.Privileged, "enough", lacking))
	table.Row("Kernel BTF", either(d.BTF, "present", "absent"))
	table.Row("Conntrack", either(d.Conntrack, "lookups available", "no lookups"))
	addFacts(table, "Warning", d.Warnings...)
	for _, device := range d.Interfaces {
		table.Row()
		table.Row(paint.Bold(policy.Printable(device.Name)), render.Line(describeDevice(device)))
		switch mode := either(device.Mode == string(loader.Native), device.Mode, device.Mode); {
		case device.Attached:
			table.Row("  mode", mode+", attached")
		case device.Mode == "":
			table.Row("  mode", paint.Bad("none: attach would refuse"))
		default:
			table.Row("  mode", mode+" expected; not attached")
		}
		offloads := slices.DeleteFunc(slices.Sorted(maps.Keys(device.Offloads)), func(name string) bool { return !device.Offloads[name] })
		addFacts(table, "  because", device.Reason)
		addFacts(table, "  for native", device.NativeCommand)
		addFacts(table, "  offloads on", strings.Join(offloads, ", "))
		addFacts(table, "  other programs", device.OtherPrograms...)
	}
	return table.Write(w)
}

func describeDevice(device loader.InterfaceDiagnosis) string {
	facts := []string{"down"}
	if device.Up {
		facts[0] = "up"
	}
	if device.Driver != "" {
		facts = append(facts, device.Driver+" driver")
	}
	if device.RawIP {
		facts = append(facts, "no Ethernet header")
	}
	return fmt.Sprintf("%s, MTU %d, queues %d RX and %d TX", strings.Join(facts, ", "), device.MTU, device.RxQueues, device.TxQueues)
}
