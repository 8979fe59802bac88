package cli

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/render"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

func needAddresses(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		return usagef("name an address or prefix, as in: weir %s 203.0.113.7 (or - to read a list from standard input)", cmd.Name())
	}
	return nil
}

// readBanTargets returns the prefixes that ban or unban was given, in order and without repeats.
func readBanTargets(cmd *cobra.Command, args []string, options policy.ListOptions) ([]netip.Prefix, error) {
	const shortestUnforced = 8
	var prefixes []netip.Prefix
	for _, arg := range args {
		if arg == "-" {
			continue
		}
		entry, err := policy.ParseEntry(arg)
		if err != nil {
			return nil, usageError{err}
		}
		for _, prefix := range entry.Prefixes() {
			if prefix.Bits() < shortestUnforced && !options.Force && !prefix.Addr().IsPrivate() {
				return nil, fmt.Errorf("%q stands for %s, a large part of the Internet; check the prefix length, or use --force", arg, prefix)
			}
			prefixes = append(prefixes, prefix)
		}
	}

	distinct := func() {
		slices.SortFunc(prefixes, loader.ComparePrefixes)
		prefixes = slices.Compact(prefixes)
	}
	tooMany := false
	if slices.Contains(args, "-") {
		_, err := policy.ReadList(cmd.InOrStdin(), "standard input", options, func(entry policy.Range) {
			if tooMany {
				return
			}
			if prefixes = append(prefixes, entry.Prefixes()...); len(prefixes) > 2*loader.MaxBans {
				distinct()
				tooMany = len(prefixes) > loader.MaxBans
			}
		})
		if err != nil && !tooMany {
			return nil, err
		}
	}
	if distinct(); len(prefixes) > loader.MaxBans {
		return nil, fmt.Errorf("the list is too long: %w", loader.ErrTooManyBans)
	}
	return prefixes, nil
}

func holdsPrefix(sorted []netip.Prefix, prefix netip.Prefix) bool {
	_, found := slices.BinarySearchFunc(sorted, prefix, loader.ComparePrefixes)
	return found
}

// prefixesTouching returns the prefixes that share an address with a list.
func prefixesTouching(list policy.List, prefixes []netip.Prefix) []netip.Prefix {
	var touching []netip.Prefix
	for _, prefix := range prefixes {
		if slices.ContainsFunc(list, func(source policy.Source) bool { return source.Set.Overlaps(prefix) }) {
			touching = append(touching, prefix)
		}
	}
	return touching
}

// banTarget returns a prefix as one would type it.
func banTarget(prefix netip.Prefix) string {
	if prefix.IsSingleIP() {
		return prefix.Addr().String()
	}
	return prefix.String()
}

// describePrefixes names the first few and counts the rest.
func describePrefixes(prefixes []netip.Prefix) string {
	const named = 4
	var names []string
	for _, prefix := range prefixes[:min(named, len(prefixes))] {
		names = append(names, banTarget(prefix))
	}
	if len(prefixes) > named {
		names = append(names, render.Count(len(prefixes)-named)+" more")
	}
	return render.List(names)
}
