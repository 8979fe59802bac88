package cli

import (
	"net/netip"
	"slices"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/banstore"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

func init() { register(newUnbanCommand) }

func newUnbanCommand() *cobra.Command {
	return withFleetUnban(&cobra.Command{
		Use:   "unban ADDR|CIDR...",
		Short: "Lift bans",
		Long: `Lift the bans of exactly these addresses or prefixes, and any automatic ban that
overlaps them. "-" reads a list from standard input.

unban is safe to repeat. It warns if a wider ban or the deny list still applies.`,
		Example: `  weir unban 203.0.113.7
  weir bans --json | jq -r '.[].prefix' | weir unban -`,
		Args:              needAddresses,
		ValidArgsFunction: cobra.NoFileCompletions,
		PreRun:            dieOnInterrupt,
		RunE:              runUnban,
	})
}

func runUnban(cmd *cobra.Command, args []string) error {
	prefixes, err := readBanTargets(cmd, args, policy.ListOptions{Force: true, AllowEmpty: true})
	if err != nil {
		return err
	}
	editor, running, err := startEditing(cmd)
	if err != nil {
		return err
	}
	defer editor.Close()
	store, err := storeInUse(cmd, running)
	if err != nil {
		return err
	}
	if running == nil {
		return unbanSaved(cmd, store, prefixes)
	}
	var lifted []bool
	err = changeBans(editor, store, running, func() (err error) {
		if err = store.Remove(prefixes); err == nil {
			lifted, err = editor.Unban(prefixes...)
		}
		return err
	})
	if err != nil {
		return err
	}
	reportUnbans(cmd, prefixes, lifted)
	if err := warnOfWiderBans(cmd, prefixes, running.BansOf); err != nil {
		return err
	}
	return running.WithLists(func(p *policy.Policy) error {
		if denied := prefixesTouching(p.Deny, prefixes); len(denied) > 0 {
			warnf(cmd, "the policy's deny list still holds addresses of %s; change it with weir apply", describePrefixes(denied))
		}
		return nil
	})
}

func unbanSaved(cmd *cobra.Command, store banstore.Store, prefixes []netip.Prefix) error {
	saved, err := bansInForce(store, nil)
	if err != nil {
		return err
	}
	lifted := make([]bool, len(prefixes))
	saved = slices.DeleteFunc(saved, func(ban loader.Ban) bool {
		i, found := slices.BinarySearchFunc(prefixes, ban.Prefix, loader.ComparePrefixes)
		if found {
			lifted[i] = true
		}
		return found
	})
	if err := store.Remove(prefixes); err != nil {
		return err
	}
	reportUnbans(cmd, prefixes, lifted)
	return warnOfWiderBans(cmd, prefixes, func(addr netip.Addr) (bans []loader.Ban, _ error) {
		for _, ban := range saved {
			if ban.Prefix.Contains(addr) {
				bans = append(bans, ban)
			}
		}
		return bans, nil
	})
}

func reportUnbans(cmd *cobra.Command, prefixes []netip.Prefix, lifted []bool) {
	var freed, unknown []netip.Prefix
	for i, prefix := range prefixes {
		if lifted[i] {
			freed = append(freed, prefix)
		} else {
			unknown = append(unknown, prefix)
		}
	}
	if len(freed) > 0 {
		sayf(cmd, "unbanned %s", describePrefixes(freed))
	}
	if len(unknown) > 0 {
		sayf(cmd, "there was no ban of exactly %s", describePrefixes(unknown))
	}
}

// warnOfWiderBans looks at as many prefixes as a person would type, since each costs many lookups.
func warnOfWiderBans(cmd *cobra.Command, prefixes []netip.Prefix, bansOf func(netip.Addr) ([]loader.Ban, error)) error {
	const most = 32
	for _, prefix := range prefixes[:min(most, len(prefixes))] {
		bans, err := bansOf(prefix.Addr())
		if err != nil {
			return err
		}
		for _, ban := range bans {
			if ban.Prefix.Bits() < prefix.Bits() {
				warnf(cmd, "%s is still banned as part of %s; to lift that, run: weir unban %[2]s", banTarget(prefix), ban.Prefix)
			}
		}
	}
	return nil
}
