// Package loader runs weir's limiter in the kernel. It is the only owner of BPF objects and netlink.
//
// A network namespace has one limiter, and the programs attached to its interfaces are all of its
// state: nothing is pinned and no process needs to stay. [Edit] changes the limiter of the calling
// thread's namespace, [Open] reads it, and [NewSimulator] runs one that is attached to nothing.
// All three need root.
package loader

import (
	"errors"

	"github.com/weir-xdp/weir/pkg/loader/internal/hook"
	"github.com/weir-xdp/weir/pkg/policy"
)

// Mode is the place in the receive path where the limiter runs.
type Mode = hook.Mode

// The modes. Auto takes the fastest that an interface allows.
const (
	Auto    = hook.Auto
	Native  = hook.Native
	Generic = hook.Generic
	TC      = hook.TC
)

// Errors that callers may want to tell apart.
var (
	ErrNotAttached = errors.New("weir is not attached to any interface in this network namespace")
	ErrNewerFormat = errors.New("the running limiter was attached by a newer weir")
	ErrNoInterface = hook.ErrNoInterface
	ErrOccupied    = hook.ErrOccupied
	ErrBusy        = hook.ErrBusy
)

// Config is a policy and the way it runs.
type Config struct {
	Policy *policy.Policy `json:"policy"`
	Origin string         `json:"origin"` // where the policy came from, for status
	// StateDir is where the caller keeps bans on disk. The loader only remembers it.
	StateDir string `json:"state_dir,omitempty"`
	Observe  bool   `json:"observe"` // count what would be dropped, and drop nothing
}
