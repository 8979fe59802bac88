package cli

import (
	"errors"
	"net"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

func init() { register(newDetachCommand) }

func newDetachCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "detach [IFACE...]",
		Short: "Stop limiting on some interfaces, or on all",
		Long: `Stop limiting on the named interfaces, or on all. The policy, buckets and
counters go with the last interface. Saved bans return with the next attach.

detach needs no configuration, is safe to repeat, and works whichever version
of weir attached. It leaves other tools' programs alone.`,
		Example: `  weir detach
  weir detach eth1`,
		ValidArgsFunction: completeInterfaces,
		PreRun:            dieOnInterrupt,
		RunE:              runDetach,
	}
}

func runDetach(cmd *cobra.Command, interfaces []string) error {
	editor, err := loader.Edit()
	if err != nil {
		return err
	}
	defer editor.Close()
	// This is the way out, so a state that cannot be read must not stop it.
	unreadable := func(err error) {
		if err != nil && !errors.Is(err, loader.ErrNotAttached) && !errors.Is(err, loader.ErrNewerFormat) {
			warnf(cmd, "%v", err)
		}
	}
	if len(interfaces) > 0 {
		unreadable(rollBackIfOverdue(cmd, editor))
	}
	unsaved := unsavedBans(editor)

	detached, err := editor.Detach(interfaces...)
	if err != nil {
		return err
	}
	for _, name := range detached {
		sayf(cmd, "%s: detached", policy.Printable(name))
	}
	for _, name := range namesOutside(interfaces, detached) {
		sayf(cmd, "%s: weir was not attached", policy.Printable(name))
	}
	if len(interfaces)+len(detached) == 0 {
		sayf(cmd, "%v", loader.ErrNotAttached)
	}
	if _, err := editor.Running(); unsaved > 0 && errors.Is(err, loader.ErrNotAttached) {
		sayf(cmd, "%s ended too, because there is no state directory", render.Counted(unsaved, "ban", "bans"))
	}
	unreadable(reportHooks(cmd, editor))
	return nil
}

// unsavedBans counts the bans that only the kernel has, as far as it can tell.
func unsavedBans(editor *loader.Editor) int {
	running, err := editor.Running()
	if err != nil || running.Outline().StateDir != "" {
		return 0
	}
	snapshot, err := running.Snapshot()
	if err != nil {
		return 0
	}
	return snapshot.Bans
}

func completeInterfaces(_ *cobra.Command, given []string, _ string) ([]string, cobra.ShellCompDirective) {
	interfaces, _ := net.Interfaces() // on failure there is nothing to offer
	names := make([]string, len(interfaces))
	for i, device := range interfaces {
		names[i] = device.Name
	}
	return namesOutside(names, given), cobra.ShellCompDirectiveNoFileComp
}
