package hook

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// Kernel is a Linux version.
type Kernel struct{ Major, Minor int }

func (k Kernel) String() string { return fmt.Sprintf("%d.%d", k.Major, k.Minor) }

// Before reports whether k is older than other.
func (k Kernel) Before(other Kernel) bool {
	return k.Major < other.Major || k.Major == other.Major && k.Minor < other.Minor
}

// RunningKernel returns the version and the full release name from uname.
func RunningKernel() (version Kernel, release string) {
	var name unix.Utsname
	_ = unix.Uname(&name) // fails only on a bad pointer
	release = unix.ByteSliceToString(name.Release[:])
	_, _ = fmt.Sscanf(release, "%d.%d", &version.Major, &version.Minor) // every release starts so
	return version, release
}
