// Command manual writes weir's man pages and shell completions below a share directory.
package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"
	"github.com/spf13/pflag"

	"github.com/weir-xdp/weir/internal/cli"
)

func main() {
	if len(os.Args) != 3 {
		fmt.Fprintln(os.Stderr, "usage: manual SHARE-DIRECTORY VERSION")
		os.Exit(2)
	}
	if err := write(os.Args[1], os.Args[2]); err != nil {
		fmt.Fprintln(os.Stderr, "manual:", err)
		os.Exit(1)
	}
}

func write(share, version string) error {
	man, bash, zsh, fish := "man/man1", "bash-completion/completions", "zsh/site-functions", "fish/vendor_completions.d"
	for _, dir := range []string{man, bash, zsh, fish} {
		if err := os.MkdirAll(filepath.Join(share, dir), 0o755); err != nil {
			return err
		}
	}
	root := cli.Root()
	root.DisableAutoGenTag = true
	err := errors.Join(
		root.GenBashCompletionFileV2(filepath.Join(share, bash, "weir"), true),
		root.GenZshCompletionFile(filepath.Join(share, zsh, "_weir")),
		root.GenFishCompletionFile(filepath.Join(share, fish, "weir.fish"), true),
	)
	escapeHelp(root)
	header := &doc.GenManHeader{Section: "1", Source: "weir " + version, Manual: "weir manual"}
	return errors.Join(err, doc.GenManTree(root, header, filepath.Join(share, man)))
}

// cobra reads help as Markdown, in which these would vanish.
var markup = strings.NewReplacer(`\`, `\\`, "*", `\*`, "_", `\_`, "<", `\<`, "[", `\[`)

func escapeHelp(cmd *cobra.Command) {
	cmd.Long = markup.Replace(cmd.Long)
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) { flag.Usage = markup.Replace(flag.Usage) })
	for _, child := range cmd.Commands() {
		escapeHelp(child)
	}
}
