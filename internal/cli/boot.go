package cli

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/config"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

func init() { register(newBootCommand) }

// service is what the systemd units and the packages' scripts do, in terms of attach, apply and detach.
type service struct{ policyFlags }

func newBootCommand() *cobra.Command {
	var s service
	cmd := &cobra.Command{Use: "boot", Short: "Do the work of weir's systemd units", Hidden: true}
	cmd.PersistentFlags().BoolVar(&s.force, "force", false, forceUsage)
	step := func(use, short string, args cobra.PositionalArgs, run func(*cobra.Command, []string) error) {
		cmd.AddCommand(&cobra.Command{Use: use, Short: short, Args: args, PreRun: dieOnInterrupt, RunE: run})
	}
	step("start", "Run the configured policy on the listed interfaces", noArguments, s.start)
	step("appeared INDEX", "Protect a new interface, if it is listed", cobra.ExactArgs(1), s.appeared)
	step("native", "Move to native mode the interfaces that have since been configured", noArguments, s.goNative)
	step("upgrade", "Swap this program in, and keep the running policy", noArguments, s.upgrade)
	step("stop", "Detach, and leave new interfaces alone", noArguments, s.stop)
	return cmd
}

// start also serves for a reload and a restart. A mistake in either file changes nothing.
func (s *service) start(cmd *cobra.Command, _ []string) error {
	dir, _ := configDir(cmd)
	listed, err := dir.Interfaces()
	if err != nil {
		return err
	}
	if len(listed) == 0 {
		return fmt.Errorf("%s lists no interface; write one name a line (weir doctor shows them), "+
			"or end all limiting with weir detach", policy.Printable(dir.InterfacesPath()))
	}
	for _, entry := range listed {
		if !isInterfaceName(entry.Name) {
			return fmt.Errorf("%s: %q cannot be the name of an interface; write one name a line, in full (weir doctor shows them)",
				policy.Printable(dir.InterfacesPath()), entry.Name)
		}
	}
	if dir.HasPolicy() {
		if err := s.applyFile(cmd, dir); err != nil {
			return err
		}
	}
	// The udev rule must know the names before the search, or an interface could slip between the two.
	dropped, err := listedMarks.mark(listed)
	if err != nil {
		return err
	}
	if err := s.protect(cmd, listed); err != nil {
		return err
	}
	attached, err := attachedInterfaces()
	if err != nil {
		return err
	}
	// Last, because buckets and counters go with the last interface.
	if unwanted := slices.DeleteFunc(attached, func(name string) bool { return !slices.Contains(dropped, name) }); len(unwanted) > 0 {
		if err := runDetach(cmd, unwanted); err != nil {
			return err
		}
	}
	return errors.Join(listedMarks.remove(dropped...), waitingMarks.remove(dropped...))
}

// applyFile checks the policy file even if there is nothing to run it on yet.
func (s *service) applyFile(cmd *cobra.Command, dir config.Dir) error {
	if _, _, err := policy.Load(dir.PolicyPath(), policy.Options{Force: s.force}); err != nil {
		return err
	}
	if attached, err := attachedInterfaces(); len(attached) == 0 {
		return err
	}
	return (&applyOptions{policyFlags: s.policyFlags}).run(cmd)
}

func (s *service) appeared(cmd *cobra.Command, args []string) error {
	index, err := strconv.Atoi(args[0])
	if err != nil {
		return usagef("%q is not the index of an interface; ip link shows them", args[0])
	}
	devices, err := net.Interfaces()
	i := slices.IndexFunc(devices, func(device net.Interface) bool { return device.Index == index })
	if i < 0 {
		return err // it has gone again
	}
	listed, err := listedMarks.read()
	if mode, found := listed[devices[i].Name]; found {
		return s.protect(cmd, []config.Interface{{Name: devices[i].Name, Mode: mode}})
	}
	return err
}

// protect attaches to those of the interfaces that exist. One that fails does not hold the others back.
func (s *service) protect(cmd *cobra.Command, listed []config.Interface) error {
	devices, err := devicesByName()
	if err != nil {
		return err
	}
	var failures []error
	groups := map[loader.Mode][]string{}
	for _, entry := range listed {
		device, exists := devices[entry.Name]
		if !exists {
			failures = append(failures, reportAbsent(cmd, entry.Name))
			continue
		}
		mode, err := firstMode(cmd, device, entry.Mode)
		failures = append(failures, err)
		if !device.Attached || mode != loader.Auto && string(mode) != device.Mode {
			groups[mode] = append(groups[mode], entry.Name)
		}
	}
	for _, mode := range slices.Sorted(maps.Keys(groups)) {
		if len(groups[mode]) > 1 && s.attach(cmd, mode, groups[mode]...) == nil {
			continue
		}
		for _, name := range groups[mode] {
			failures = append(failures, s.attach(cmd, mode, name))
		}
	}
	return errors.Join(failures...)
}

func reportAbsent(cmd *cobra.Command, name string) error {
	if found, err := loader.Diagnose(name); err == nil && found.Interfaces[0].Name != name {
		return fmt.Errorf("%q is only an alternative name, which udev does not report; list %q instead", name, found.Interfaces[0].Name)
	}
	warnf(cmd, "%s: there is no such interface yet; it will be protected when it appears", policy.Printable(name))
	return nil
}

func (s *service) attach(cmd *cobra.Command, mode loader.Mode, names ...string) error {
	return (&attachOptions{policyFlags: s.policyFlags, mode: string(mode)}).run(cmd, names)
}

func (s *service) upgrade(cmd *cobra.Command, _ []string) error {
	attached, err := attachedInterfaces()
	if len(attached) == 0 {
		return err
	}
	return s.attach(cmd, loader.Auto, attached...)
}

func (*service) stop(cmd *cobra.Command, _ []string) error {
	return errors.Join(listedMarks.clear(), waitingMarks.clear(), runDetach(cmd, nil))
}

func attachedInterfaces() ([]string, error) {
	running, err := loader.Open()
	if errors.Is(err, loader.ErrNotAttached) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer running.Close()
	return running.Interfaces(), nil
}

func devicesByName() (map[string]loader.InterfaceDiagnosis, error) {
	diagnosis, err := loader.Diagnose()
	if err != nil {
		return nil, err
	}
	devices := map[string]loader.InterfaceDiagnosis{}
	for _, device := range diagnosis.Interfaces {
		devices[device.Name] = device
	}
	return devices, nil
}
