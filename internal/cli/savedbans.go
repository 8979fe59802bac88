package cli

import (
	"fmt"
	"iter"
	"net/netip"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/banstore"
	"github.com/weir-xdp/weir/internal/fleet"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

// storeInUse returns the store that the limiter was attached with, or else the one that the flags name.
func storeInUse(cmd *cobra.Command, running *loader.Limiter) (banstore.Store, error) {
	dir, chosen := stateDir(cmd)
	if running == nil {
		return banstore.Store{Dir: dir}, nil
	}
	attached := running.Outline().StateDir
	switch {
	case !chosen || sameDirectory(dir, attached):
		return banstore.Store{Dir: attached}, nil
	case attached == "":
		warnf(cmd, "weir was attached with no state directory, so attach too needs --state-dir %s to restore these bans", policy.Printable(dir))
		return banstore.Store{Dir: dir}, nil
	}
	return banstore.Store{}, fmt.Errorf("weir was attached with --state-dir %s and keeps its bans there; "+
		"leave the flag out, or move them by repeating attach with the new --state-dir", policy.Printable(attached))
}

func sameDirectory(a, b string) bool {
	first, _ := os.Stat(a)
	second, _ := os.Stat(b)
	return a == b || os.SameFile(first, second)
}

func loadSavedBans(store banstore.Store) ([]loader.Ban, error) {
	saved, err := store.Load()
	bans := make([]loader.Ban, len(saved))
	for i, ban := range saved {
		bans[i] = loader.Ban{Prefix: ban.Prefix, Since: ban.Since, Until: ban.Until, Reason: ban.Reason}
	}
	return bans, err
}

func saveBans(store banstore.Store, bans []loader.Ban) error {
	if store.Dir == "" {
		return nil
	}
	saved := make([]banstore.Ban, len(bans))
	for i, ban := range bans {
		saved[i] = banstore.Ban{Prefix: ban.Prefix, Since: ban.Since, Until: ban.Until, Reason: ban.Reason}
	}
	return store.Add(saved)
}

// inStep reports whether the kernel is known to hold every saved ban, which spares comparing them.
func inStep(store banstore.Store, running *loader.Limiter) bool {
	if running == nil {
		return false
	}
	mark, err := running.BanMark()
	return err == nil && mark != 0 && mark == store.Version()
}

// changeBans runs a change of both the store and the kernel, after which they are in step if they were.
func changeBans(editor *loader.Editor, store banstore.Store, running *loader.Limiter, change func() error) error {
	wasInStep := inStep(store, running) || running != nil && store.Version() == 0
	if err := change(); err != nil || !wasInStep {
		return err
	}
	return editor.MarkBans(store.Version())
}

// bansToRestore returns the saved bans that the kernel lacks, or has with another end or reason.
func bansToRestore(store banstore.Store, running *loader.Limiter) ([]loader.Ban, error) {
	if inStep(store, running) {
		return nil, nil
	}
	saved, err := loadSavedBans(store)
	if err != nil || len(saved) == 0 || running == nil {
		return saved, err
	}
	held, err := running.Bans()
	return slices.DeleteFunc(saved, func(ban loader.Ban) bool {
		i, found := slices.BinarySearchFunc(held, ban, compareBans)
		return found && held[i].Until.Equal(ban.Until) && held[i].Reason == ban.Reason
	}), err
}

// ownBans returns the kernel's bans without the fleet's, which are saved in the fleet's store alone.
func ownBans(running *loader.Limiter) ([]loader.Ban, error) {
	bans, err := running.Bans()
	return slices.DeleteFunc(bans, func(ban loader.Ban) bool { return fleet.Owns(ban.Reason) }), err
}

func compareBans(a, b loader.Ban) int { return loader.ComparePrefixes(a.Prefix, b.Prefix) }

func prefixesOfBans(bans []loader.Ban) iter.Seq[netip.Prefix] {
	return func(yield func(netip.Prefix) bool) {
		for _, ban := range bans {
			if !yield(ban.Prefix) {
				return
			}
		}
	}
}

// bansInForce returns the operator's bans in the kernel, or the saved ones if weir is not attached.
func bansInForce(store banstore.Store, running *loader.Limiter) ([]loader.Ban, error) {
	if running != nil {
		return running.Bans()
	}
	if store.Dir == "" {
		return nil, errNoBanStore
	}
	return loadSavedBans(store)
}

var errNoBanStore = fmt.Errorf("%w, and there is no state directory to keep bans in; attach first, or give --state-dir", loader.ErrNotAttached)
