package loader

import (
	"cmp"
	"fmt"
	"sync"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/btf"
	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/xdp"
	"github.com/weir-xdp/weir/pkg/loader/internal/hook"
)

// program returns the program for a kind of hook, with every map bound to it. That is what keeps
// the maps alive, and how a later command finds them.
func (d *datapath) program(variant hook.Variant) (*ebpf.Program, error) {
	if program := d.programs[variant]; program != nil {
		return program, nil
	}
	program, err := d.loadVariant(variant)
	if err != nil {
		return nil, err
	}
	d.programs[variant] = program
	for name, m := range d.maps {
		if err := program.BindMap(m); err != nil {
			delete(d.programs, variant)
			_ = program.Close()
			return nil, fmt.Errorf("bind the %s table: %w", name, err)
		}
	}
	return program, nil
}

func (d *datapath) loadVariant(variant hook.Variant) (*ebpf.Program, error) {
	name, pass := xdpProgramFor(d.tier), int32(2) // XDP_PASS
	if variant.TC {
		name, pass = xdp.WeirProgWeirTc, -1 // TC_ACT_UNSPEC
	}
	spec := d.spec.Programs[name].Copy()
	spec.Name = variant.ProgramName()
	if variant.Standby {
		spec.Instructions = asm.Instructions{asm.Mov.Imm(asm.R0, pass), asm.Return()}
		return ebpf.NewProgram(spec)
	}

	if variant.Frags {
		spec.Flags |= unix.BPF_F_XDP_HAS_FRAGS
	}
	own := mapSet{}
	defer own.close()
	if err := own.createConstant(mapHook, hookSettings(variant)); err != nil {
		return nil, err
	}
	if !d.manifest.Conntrack {
		removeKernelReferences(spec.Instructions)
	}
	return loadProgram(spec, d.kernelTypes, own, d.maps)
}

// xdpProgramFor returns the fastest XDP program of a tier that the kernel takes.
func xdpProgramFor(tier xdp.WeirTier) string {
	if !allowsDeepStack() {
		return xdp.WeirProgWeirXdp
	}
	return map[xdp.WeirTier]string{
		xdp.WeirTierONE_RULE: xdp.WeirProgWeirXdpOneRule,
		xdp.WeirTierCOMMON:   xdp.WeirProgWeirXdpCommon,
		xdp.WeirTierANYTHING: xdp.WeirProgWeirXdpAnything,
	}[tier]
}

func hookSettings(variant hook.Variant) *xdp.WeirHook {
	return &xdp.WeirHook{RawIp: flag(variant.RawIP), Frags: flag(variant.Frags), DeepStack: flag(allowsDeepStack())}
}

func flag(set bool) uint8 {
	if set {
		return 1
	}
	return 0
}

// allowsDeepStack reports whether the kernel takes a chain of calls with DEEP_STACK bytes of stack.
var allowsDeepStack = sync.OnceValue(func() bool {
	const frame = -int16(xdp.WeirConstantsDEEP_STACK) / 2
	touch := asm.StoreImm(asm.RFP, frame, 0, asm.Word)
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Type: ebpf.XDP,
		Instructions: asm.Instructions{
			touch, asm.Call.Label("callee"), asm.Return(),
			touch.WithSymbol("callee"), asm.Mov.Imm(asm.R0, 0), asm.Return(),
		},
	})
	return err == nil && program.Close() == nil
})

// removeKernelReferences unlinks the conntrack calls and field accesses. They are dead code without
// conntrack, but resolving them would still need the kernel's BTF.
func removeKernelReferences(instructions asm.Instructions) {
	for i, old := range instructions {
		plain := asm.Instruction{OpCode: old.OpCode, Dst: old.Dst, Src: old.Src, Offset: old.Offset, Constant: old.Constant}
		if old.IsKfuncCall() {
			plain = asm.Mov.Imm(asm.R0, 0)
		} else if btf.CORERelocationMetadata(&old) == nil {
			continue
		}
		instructions[i] = plain
	}
}

// loadProgram loads a program on maps that exist, taking each from the first set that has it.
func loadProgram(spec *ebpf.ProgramSpec, kernelTypes *btf.Cache, own, shared mapSet) (*ebpf.Program, error) {
	for i := range spec.Instructions {
		instruction := &spec.Instructions[i]
		if !instruction.IsLoadFromMap() {
			continue
		}
		m := cmp.Or(own[instruction.Reference()], shared[instruction.Reference()])
		if m == nil {
			return nil, fmt.Errorf("no %s table: %w", instruction.Reference(), errDamaged)
		}
		if err := instruction.AssociateMap(m); err != nil {
			return nil, err
		}
	}
	// Only a collection takes a cache of the kernel's types, which are slow to read.
	collection, err := ebpf.NewCollectionWithOptions(
		&ebpf.CollectionSpec{Programs: map[string]*ebpf.ProgramSpec{spec.Name: spec}},
		ebpf.CollectionOptions{Cache: kernelTypes})
	if err != nil {
		return nil, fmt.Errorf("load the data path: %w", err)
	}
	return collection.Programs[spec.Name], nil
}
