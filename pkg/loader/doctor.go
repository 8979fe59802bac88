package loader

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/cilium/ebpf/btf"
	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/pkg/loader/internal/hook"
)

// Reasons why Preflight fails.
var (
	ErrOldKernel  = errors.New("the kernel is too old")
	ErrPrivileges = errors.New("weir needs root")
)

// Preflight reports why this process could not run weir, if it could not.
func Preflight() error {
	return cmp.Or(requireKernel(), requirePrivileges())
}

func requireKernel() error {
	oldest := hook.Kernel{Major: 6, Minor: 1}
	if version, release := hook.RunningKernel(); version.Before(oldest) {
		return fmt.Errorf("%w: this is Linux %s; boot Linux %v or later", ErrOldKernel, release, oldest)
	}
	return nil
}

func requirePrivileges() error {
	missing := missingCapabilities()
	switch {
	case len(missing) > 0 && os.Geteuid() != 0:
		return fmt.Errorf("%w; run it with sudo", ErrPrivileges)
	case len(missing) > 0:
		return fmt.Errorf("%w with %s, which this process lacks; grant that to the container or service",
			ErrPrivileges, strings.Join(missing, ", "))
	case inUserNamespace():
		return fmt.Errorf("%w on the host, and this is root only in a user namespace, as in a rootless container; run it outside", ErrPrivileges)
	}
	return nil
}

// missingCapabilities leaves out CAP_BPF and CAP_PERFMON where CAP_SYS_ADMIN,
// which weir needs to find its programs again, stands in for them.
func missingCapabilities() []string {
	var sets [2]unix.CapUserData
	_ = unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]) // on failure all are missing
	missing := []string{}
	if sets[0].Effective&(1<<unix.CAP_NET_ADMIN) == 0 {
		missing = append(missing, "CAP_NET_ADMIN")
	}
	if sets[0].Effective&(1<<unix.CAP_SYS_ADMIN) == 0 {
		missing = append(missing, "CAP_SYS_ADMIN")
	}
	return missing
}

func inUserNamespace() bool {
	const initialUserNamespace = 0xEFFFFFFD // PROC_USER_INIT_INO
	var namespace unix.Stat_t
	return unix.Stat("/proc/thread-self/ns/user", &namespace) == nil && namespace.Ino != initialUserNamespace
}

// Diagnosis is how well a host suits weir.
type Diagnosis struct {
	Kernel              string   `json:"kernel"`
	KernelSupported     bool     `json:"kernel_supported"`
	Privileged          bool     `json:"privileged"`
	MissingCapabilities []string `json:"missing_capabilities"`
	BTF                 bool     `json:"btf"`
	// Conntrack says whether the kernel offers the lookups that spare replies
	// and open connections behind NAT.
	Conntrack bool `json:"conntrack"`
	// Problems stop weir from running, and Warnings limit it. Each names its fix.
	Problems   []string             `json:"problems"`
	Warnings   []string             `json:"warnings"`
	Interfaces []InterfaceDiagnosis `json:"interfaces"`
}

// InterfaceDiagnosis is how weir runs, or would run, on one interface.
type InterfaceDiagnosis struct {
	Name     string          `json:"name"`
	Driver   string          `json:"driver"`
	Up       bool            `json:"up"`
	MTU      int             `json:"mtu"`
	RawIP    bool            `json:"raw_ip"`
	RxQueues int             `json:"rx_queues"`
	TxQueues int             `json:"tx_queues"`
	Offloads map[string]bool `json:"offloads"`
	// OtherPrograms describes other tools' XDP programs and ingress filters.
	OtherPrograms []string `json:"other_programs"`
	Attached      bool     `json:"attached"`
	// Mode is the one in use if Attached, else the one that auto is expected to
	// choose, or empty if attaching would be refused. A driver has the last word.
	Mode string `json:"mode"`
	// Reason says why Mode is not native.
	Reason string `json:"reason,omitempty"`
	// NativeCommand is a shell command that would allow native mode, if one would.
	NativeCommand string `json:"native_command,omitempty"`
}

// Diagnose examines the host and the named interfaces, or all of them. It
// changes nothing. Without root it cannot say whose an XDP program is.
func Diagnose(ifaces ...string) (*Diagnosis, error) {
	found, err := hook.Inspect(ifaces)
	if err != nil {
		return nil, err
	}
	kernelErr, privilegesErr := requireKernel(), requirePrivileges()
	d := &Diagnosis{
		KernelSupported: kernelErr == nil, Privileged: privilegesErr == nil,
		MissingCapabilities: missingCapabilities(), Problems: []string{}, Warnings: []string{},
	}
	_, d.Kernel = hook.RunningKernel()
	for _, err := range []error{kernelErr, privilegesErr} {
		if err != nil {
			d.Problems = append(d.Problems, err.Error())
		}
	}
	d.diagnoseConntrack()
	for _, f := range found {
		d.Interfaces = append(d.Interfaces, diagnoseInterface(f))
	}
	return d, nil
}

func (d *Diagnosis) diagnoseConntrack() {
	const loss = "so replies and open connections behind NAT get no second chance"
	kernel, err := btf.LoadKernelSpec()
	if d.BTF = err == nil; !d.BTF {
		d.Warnings = append(d.Warnings, "the kernel has no BTF, "+loss+"; use one built with CONFIG_DEBUG_INFO_BTF")
		return
	}
	hasLookup := func(spec *btf.Spec) bool {
		var lookup *btf.Func
		return spec.TypeByName("bpf_xdp_ct_lookup", &lookup) == nil
	}
	if d.Conntrack = hasLookup(kernel); !d.Conntrack {
		module, err := btf.LoadKernelModuleSpec("nf_conntrack")
		d.Conntrack = err == nil && hasLookup(module)
	}
	if !d.Conntrack {
		d.Warnings = append(d.Warnings, "conntrack lookups are not available, "+loss+"; on a host that does NAT, run: modprobe nf_conntrack, then apply the policy again")
	}
}

func diagnoseInterface(f hook.Interface) InterfaceDiagnosis {
	causes, command := hook.Summarise(f.Obstacles)
	d := InterfaceDiagnosis{
		Name: f.Name, Driver: f.Driver, Up: f.Up, MTU: f.MTU, RawIP: f.RawIP,
		RxQueues: f.RxQueues, TxQueues: f.TxQueues, Offloads: f.Offloads,
		OtherPrograms: append([]string{}, f.Others...), Attached: f.Attached,
		Mode: string(f.Mode), Reason: f.Reason, NativeCommand: command,
	}
	if len(causes) > 0 {
		d.Reason += " (" + strings.Join(causes, "; ") + ")"
	}
	return d
}
