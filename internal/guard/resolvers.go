package guard

import (
	"errors"
	"net/netip"
	"os"
	"strings"
)

// After the first come the files where local caches list their upstreams.
var resolverFiles = []string{
	"/etc/resolv.conf",
	"/run/systemd/resolve/resolv.conf",
	"/run/NetworkManager/no-stub-resolv.conf",
	"/run/dnsmasq/resolv.conf",
}

func resolvers(paths []string) ([]netip.Addr, error) {
	var addrs []netip.Addr
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil && !errors.Is(err, os.ErrNotExist) {
			return nil, err
		}
		addrs = append(addrs, parseNameservers(string(text))...)
	}
	return addrs, nil
}

// parseNameservers skips lines that it cannot read, as the C library does.
func parseNameservers(text string) []netip.Addr {
	var addrs []netip.Addr
	for line := range strings.Lines(text) {
		if comment := strings.IndexAny(line, "#;"); comment >= 0 {
			line = line[:comment]
		}
		if fields := strings.Fields(line); len(fields) >= 2 && fields[0] == "nameserver" {
			if addr, err := netip.ParseAddr(fields[1]); err == nil {
				addrs = append(addrs, addr)
			}
		}
	}
	return addrs
}
