package main

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/test/bench/driver"
)

// openConnections gives the calling thread's namespace an established socket for each source of the
// mix that sends ACKs.
func openConnections(sources int, mix []frame.Spec) (sockets []io.Closer, err error) {
	for i := range sources {
		spec := mix[i%len(mix)]
		peer := driver.Source(spec.Src, i)
		if spec.TCPFlags != frame.ACK || !peer.IsGlobalUnicast() {
			continue
		}
		socket, err := establish(netip.AddrPortFrom(spec.Dst, spec.DstPort), netip.AddrPortFrom(peer, spec.SrcPort))
		if socket != nil {
			sockets = append(sockets, socket)
		}
		if err != nil {
			return sockets, fmt.Errorf("open a connection from %s: %w", peer, err)
		}
	}
	return sockets, nil
}

// establish needs no peer, because a socket in repair mode connects without a handshake.
func establish(local, peer netip.AddrPort) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_STREAM, 0)
	if err != nil {
		return nil, err
	}
	address := func(a netip.AddrPort) unix.Sockaddr {
		return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
	}
	return os.NewFile(uintptr(fd), "socket"), errors.Join(
		unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_REPAIR, unix.TCP_REPAIR_ON),
		unix.Bind(fd, address(local)),
		unix.Connect(fd, address(peer)))
}
