package cli

import (
	"runtime/debug"
)

// version is this build's. A release sets it with
// -ldflags "-X github.com/weir-xdp/weir/internal/cli.version=1.2.3".
var version string

func init() {
	if info, ok := debug.ReadBuildInfo(); ok && version == "" {
		version = info.Main.Version
	}
}
