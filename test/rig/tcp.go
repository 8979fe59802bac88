package rig

import (
	"errors"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/safchain/ethtool"
	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/testbed"
)

// Patience is how long anything that should happen may take.
const Patience = 5 * time.Second

// Dial connects from a namespace. An invalid source leaves the choice to the kernel.
func Dial(from *testbed.Namespace, source netip.Addr, to netip.AddrPort) (conn net.Conn, err error) {
	dialer := net.Dialer{Timeout: Patience, KeepAlive: -1}
	if source.IsValid() {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(source, 0))
	}
	err = from.Do(func() error {
		conn, err = dialer.Dial("tcp", to.String())
		return err
	})
	return conn, err
}

// Listen listens for TCP in both families.
func Listen(namespace *testbed.Namespace, port uint16) (listener *net.TCPListener, err error) {
	err = namespace.Do(func() error {
		listener, err = net.ListenTCP("tcp", &net.TCPAddr{Port: int(port)})
		return err
	})
	return listener, err
}

// Connect returns both ends of a TCP connection to a server that listens only for this one.
func Connect(from, server *testbed.Namespace, to netip.AddrPort) (dialled, accepted net.Conn, err error) {
	listener, err := Listen(server, to.Port())
	if err != nil {
		return nil, nil, err
	}
	defer listener.Close()
	if dialled, err = Dial(from, netip.Addr{}, to); err != nil {
		return nil, nil, err
	}
	_ = listener.SetDeadline(time.Now().Add(Patience)) // fails only on a closed listener
	if accepted, err = listener.Accept(); err != nil {
		return nil, nil, errors.Join(err, dialled.Close())
	}
	return dialled, accepted, nil
}

// Transfer sends from one end of a connection to the other as fast as it can, for the duration, and
// returns the speed in bits a second. It leaves both ends open.
func Transfer(from, to net.Conn, duration time.Duration) float64 {
	end := time.Now().Add(duration)
	var received atomic.Int64
	var running sync.WaitGroup
	pump := func(setDeadline func(time.Time) error, move func([]byte) (int, error), moved *atomic.Int64) {
		buffer := make([]byte, 128<<10)
		for err := setDeadline(end); err == nil; {
			var n int
			n, err = move(buffer)
			moved.Add(int64(n))
		}
	}
	running.Go(func() { pump(from.SetWriteDeadline, from.Write, new(atomic.Int64)) })
	running.Go(func() { pump(to.SetReadDeadline, to.Read, &received) })
	running.Wait()
	return 8 * float64(received.Load()) / duration.Seconds()
}

// TCPInfo returns the kernel's statistics of a connection.
func TCPInfo(conn net.Conn) (info *unix.TCPInfo, err error) {
	raw, err := conn.(syscall.Conn).SyscallConn()
	if err != nil {
		return nil, err
	}
	closed := raw.Control(func(fd uintptr) { info, err = unix.GetsockoptTCPInfo(int(fd), unix.SOL_TCP, unix.TCP_INFO) })
	return info, errors.Join(closed, err)
}

// MergeOnArrival makes a pair behave like a network card: TCP crosses it in wire-sized segments,
// and the host merges them.
func MergeOnArrival(pair *testbed.Pair) error {
	change := func(end testbed.End, features map[string]bool) error {
		return end.Do(func() error {
			tool, err := ethtool.NewEthtool()
			if err != nil {
				return err
			}
			defer tool.Close()
			return tool.Change(end.Name, features)
		})
	}
	return errors.Join(
		change(pair.Client, map[string]bool{"tx-tcp-segmentation": false, "tx-tcp6-segmentation": false}),
		change(pair.Host, map[string]bool{"rx-gro": true}))
}
