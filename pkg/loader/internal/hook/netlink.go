package hook

import (
	"encoding/binary"
	"fmt"
	"syscall"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// The handle of weir's tc filter records whether weir made the qdisc, and so
// whether detaching may remove it.
const (
	handleGuest = 0x77656972 // "weir"
	handleOwner = handleGuest + 1
)

// refusal is the kernel's answer to a request, with its own explanation.
type refusal struct {
	errno  unix.Errno
	reason string
}

func (r *refusal) Unwrap() error { return r.errno }

func (r *refusal) Error() string {
	if r.reason == "" {
		return r.errno.Error()
	}
	return r.reason
}

// xdpRequest sets the program only if the interface still has old, which is
// what keeps another tool's program safe from a race. nil means no program.
func xdpRequest(h Hook, old, program *ebpf.Program) *nl.NetlinkRequest {
	fd := func(p *ebpf.Program) []byte {
		if p == nil {
			return nl.Uint32Attr(^uint32(0))
		}
		return nl.Uint32Attr(uint32(p.FD()))
	}
	flags := uint32(unix.XDP_FLAGS_REPLACE | unix.XDP_FLAGS_DRV_MODE)
	if h.Mode == Generic {
		flags = unix.XDP_FLAGS_REPLACE | unix.XDP_FLAGS_SKB_MODE
	}
	link := nl.NewIfInfomsg(unix.AF_UNSPEC)
	link.Index = int32(h.Index)
	xdp := nl.NewRtAttr(unix.IFLA_XDP|unix.NLA_F_NESTED, nil)
	xdp.AddRtAttr(unix.IFLA_XDP_FD, fd(program))
	xdp.AddRtAttr(unix.IFLA_XDP_EXPECTED_FD, fd(old))
	xdp.AddRtAttr(unix.IFLA_XDP_FLAGS, nl.Uint32Attr(flags))
	return request(unix.RTM_SETLINK, 0, link, xdp)
}

// filterRequest is xdpRequest for tc, where the handle marks the filter as ours.
func filterRequest(h Hook, old, program *ebpf.Program) *nl.NetlinkRequest {
	filter := &nl.TcMsg{
		Ifindex: int32(h.Index), Handle: h.handle, Parent: netlink.HANDLE_MIN_INGRESS,
		Info: netlink.MakeHandle(h.priority, nl.Swap16(unix.ETH_P_ALL)),
	}
	kind := nl.NewRtAttr(nl.TCA_KIND, nl.ZeroTerminated("bpf"))
	if program == nil {
		return request(unix.RTM_DELTFILTER, 0, filter, kind)
	}
	options := nl.NewRtAttr(nl.TCA_OPTIONS, nil)
	options.AddRtAttr(nl.TCA_BPF_FD, nl.Uint32Attr(uint32(program.FD())))
	options.AddRtAttr(nl.TCA_BPF_NAME, nl.ZeroTerminated(h.Variant.ProgramName()))
	options.AddRtAttr(nl.TCA_BPF_FLAGS, nl.Uint32Attr(nl.TCA_BPF_FLAG_ACT_DIRECT))
	flags := unix.NLM_F_REPLACE
	if old == nil {
		flags = unix.NLM_F_CREATE | unix.NLM_F_EXCL
	}
	return request(unix.RTM_NEWTFILTER, flags, filter, kind, options)
}

func clsactRequest(operation, flags, index int) *nl.NetlinkRequest {
	qdisc := &nl.TcMsg{Ifindex: int32(index), Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT}
	return request(operation, flags, qdisc, nl.NewRtAttr(nl.TCA_KIND, nl.ZeroTerminated("clsact")))
}

func request(operation, flags int, parts ...nl.NetlinkRequestData) *nl.NetlinkRequest {
	r := nl.NewNetlinkRequest(operation, flags|unix.NLM_F_ACK)
	r.Data = parts
	return r
}

// send hands the kernel all requests in one system call, which a signal cannot
// cut short. The kernel goes on after a refusal, so each has its own result.
func send(requests ...*nl.NetlinkRequest) ([]error, error) {
	var batch []byte
	for _, r := range requests {
		batch = append(batch, r.Serialize()...)
	}
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open netlink: %w", err)
	}
	defer unix.Close(fd)

	// Every answer is queued before the first is read.
	room := 4096 * (len(requests) + 16)
	for _, option := range [][3]int{
		{unix.SOL_NETLINK, unix.NETLINK_EXT_ACK, 1},
		{unix.SOL_NETLINK, unix.NETLINK_CAP_ACK, 1},
		{unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, room},
		{unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, room},
	} {
		if err := unix.SetsockoptInt(fd, option[0], option[1], option[2]); err != nil {
			return nil, fmt.Errorf("set up netlink: %w", err)
		}
	}
	if err := unix.Sendto(fd, batch, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return nil, fmt.Errorf("write to netlink: %w", err)
	}

	results := make([]error, 0, len(requests))
	buffer := make([]byte, 8192)
	for len(results) < len(requests) {
		size, _, err := unix.Recvfrom(fd, buffer, unix.MSG_DONTWAIT)
		if err != nil {
			return nil, fmt.Errorf("read from netlink: %w", err)
		}
		messages, err := syscall.ParseNetlinkMessage(buffer[:size])
		if err != nil {
			return nil, fmt.Errorf("read from netlink: %w", err)
		}
		for _, m := range messages {
			if m.Header.Type == unix.NLMSG_ERROR {
				results = append(results, parseAck(m.Data))
			}
		}
	}
	return results, nil
}

func sendOne(r *nl.NetlinkRequest) error {
	results, err := send(r)
	if err != nil {
		return err
	}
	return results[0]
}

func parseAck(ack []byte) error {
	code := int32(binary.NativeEndian.Uint32(ack))
	if code == 0 {
		return nil
	}
	r := &refusal{errno: unix.Errno(-code)}
	attributes, _ := nl.ParseRouteAttr(ack[unix.SizeofNlMsgerr:]) // the errno stands without them
	for _, a := range attributes {
		if a.Attr.Type == unix.NLMSGERR_ATTR_MSG {
			r.reason = unix.ByteSliceToString(a.Value)
		}
	}
	return r
}
