package cli

import (
	"cmp"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/banstore"
	"github.com/weir-xdp/weir/internal/config"
)

func addDirectoryFlags(root *cobra.Command) {
	flags := root.PersistentFlags()
	flags.String("state-dir", "", "keep bans in `DIR` (default: as attached, else /var/lib/weir; none outside the host's network namespace)")
	flags.String("config-dir", "", "find policy.yaml and interfaces in `DIR` (default: $WEIR_CONFIG_DIR, else /etc/weir)")
	cobra.CheckErr(root.MarkPersistentFlagDirname("state-dir"))
	cobra.CheckErr(root.MarkPersistentFlagDirname("config-dir"))
}

// stateDir returns the absolute --state-dir, or else the default, and which of the two it is.
// An empty directory keeps nothing.
func stateDir(cmd *cobra.Command) (dir string, chosen bool) {
	flag := cmd.Flag("state-dir")
	if !flag.Changed {
		return banstore.DefaultDir(), false
	}
	if dir = flag.Value.String(); dir != "" {
		dir = absolute(dir)
	}
	return dir, true
}

// configDir returns the configuration directory, and whether the next boot would apply it to this
// network namespace.
func configDir(cmd *cobra.Command) (dir config.Dir, atBoot bool) {
	chosen := cmp.Or(cmd.Flag("config-dir").Value.String(), os.Getenv("WEIR_CONFIG_DIR"))
	inHostNamespace := banstore.DefaultDir() != ""
	return cmp.Or(config.Dir(chosen), config.DefaultDir), chosen != "" || inHostNamespace
}

// absolute leaves a path as it is if the working directory has gone.
func absolute(path string) string {
	whole, _ := filepath.Abs(path)
	return cmp.Or(whole, path)
}
