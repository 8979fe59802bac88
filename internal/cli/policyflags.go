package cli

import (
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

const builtinOrigin = "built-in policy"

// policyFlags are the ways to name a policy on the command line.
type policyFlags struct {
	rate, burst, file string
	force             bool
}

// add gives a command --rate, --burst, -f and --force.
func (f *policyFlags) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&f.rate, "rate", "", "hold each source to `RATE` packets, such as 1000/s, 30/min or 50k/s")
	flags.StringVar(&f.burst, "burst", "", "let a quiet source send `N` packets at once (default: one second of the rate)")
	flags.StringVarP(&f.file, "file", "f", "", "read the policy from `FILE`, or - for standard input")
	flags.BoolVar(&f.force, "force", false, "accept a list file with a public prefix shorter than /8")
	cobra.CheckErr(cmd.MarkFlagFilename("file", "yaml", "yml"))
}

// load returns the policy that the flags name, and prints its warnings. If they name none, the
// configuration's Policy is nil: see [policyFlags.loadDefault].
func (f *policyFlags) load(cmd *cobra.Command) (loader.Config, error) {
	given := cmd.Flags().Changed
	// An unset shell variable must not stand for the default policy.
	for _, name := range []string{"rate", "burst", "file"} {
		if given(name) && strings.TrimSpace(cmd.Flag(name).Value.String()) == "" {
			return loader.Config{}, usagef("--%s is empty; give it a value or leave it out", name)
		}
	}
	switch {
	case given("rate") && given("file"):
		return loader.Config{}, usagef("--rate and -f each give a whole policy; use one of them")
	case given("burst") && !given("rate"):
		return loader.Config{}, usagef("--burst needs --rate, as in --rate 1000/s --burst 2000")
	case given("file"):
		return f.loadFile(cmd, f.file)
	case !given("rate"):
		return loader.Config{}, nil
	}
	p, err := policy.FromRate(f.rate, f.burst)
	if err != nil {
		return loader.Config{}, usageError{err}
	}
	origin := "--rate " + f.rate
	if given("burst") {
		origin += " --burst " + f.burst
	}
	return loader.Config{Policy: p, Origin: origin}, nil
}

// loadDefault returns the configuration directory's policy if it has one, else the built-in policy.
func (f *policyFlags) loadDefault(cmd *cobra.Command) (loader.Config, error) {
	if dir, _ := configDir(cmd); dir.HasPolicy() {
		return f.loadFile(cmd, dir.PolicyPath())
	}
	return loader.Config{Policy: policy.Builtin(), Origin: builtinOrigin}, nil
}

// loadConfigured returns the configuration directory's policy, which must be there.
func (f *policyFlags) loadConfigured(cmd *cobra.Command) (loader.Config, error) {
	dir, _ := configDir(cmd)
	if !dir.HasPolicy() {
		return loader.Config{}, fmt.Errorf("there is no %s to %s; give --rate or -f", policy.Printable(dir.PolicyPath()), cmd.Name())
	}
	return f.loadFile(cmd, dir.PolicyPath())
}

func (f *policyFlags) loadFile(cmd *cobra.Command, path string) (config loader.Config, err error) {
	var warnings []policy.Warning
	options := policy.Options{Force: f.force}
	if path == "-" {
		var text []byte
		if text, err = io.ReadAll(io.LimitReader(cmd.InOrStdin(), policy.MaxFileSize+1)); err != nil {
			return config, fmt.Errorf("read the policy from standard input: %w", err)
		}
		config.Origin = "standard input"
		config.Policy, warnings, err = policy.Parse(config.Origin, text, options)
	} else {
		config.Origin = absolute(path)
		config.Policy, warnings, err = policy.Load(path, options)
	}
	for _, warning := range warnings {
		warnf(cmd, "%s", warning)
	}
	return config, err
}
