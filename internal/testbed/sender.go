package testbed

import (
	"errors"
	"fmt"
	"net"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	batchSize = 64
	// stallLimit bounds the wait for a device that takes no packets, such as one that is down.
	stallLimit = 5 * time.Second
)

// message is the kernel's struct mmsghdr.
type message struct {
	header unix.Msghdr
	_      uint32
}

// Sender writes frames to one device. It is for one goroutine at a time.
//
// It bypasses the qdisc, so a frame goes to the queue of the sending CPU, and a full veth ring is
// reported instead of losing the frame. The sender then tries again: what it counts has arrived.
type Sender struct {
	fd       int
	device   string
	vectors  [batchSize]unix.Iovec
	messages [batchSize]message
}

// NewSender opens a packet socket on a device of the namespace.
func (n *Namespace) NewSender(device string) (*Sender, error) {
	s := &Sender{fd: -1, device: device}
	err := n.Do(func() error {
		link, err := net.InterfaceByName(device)
		if err != nil {
			return err
		}
		if s.fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0); err != nil {
			return err
		}
		return errors.Join(
			unix.SetsockoptInt(s.fd, unix.SOL_PACKET, unix.PACKET_QDISC_BYPASS, 1),
			unix.Bind(s.fd, &unix.SockaddrLinklayer{Ifindex: link.Index}),
		)
	})
	if err != nil {
		s.Close()
		return nil, fmt.Errorf("open a packet socket on %s: %w", device, err)
	}
	return s, nil
}

// Close closes the socket.
func (s *Sender) Close() {
	_ = unix.Close(s.fd) // nothing is buffered
	s.fd = -1
}

// Send writes the frames in order and returns how many the device took: all, unless it fails.
func (s *Sender) Send(frames ...[]byte) (int, error) {
	var stalled time.Time
	for sent := 0; sent < len(frames); {
		n, errno := s.sendBatch(frames[sent:min(sent+batchSize, len(frames))])
		switch {
		case errno == 0:
			sent, stalled = sent+n, time.Time{}
		case errno != unix.ENOBUFS && errno != unix.EAGAIN && errno != unix.EINTR,
			!stalled.IsZero() && time.Since(stalled) > stallLimit:
			return sent, fmt.Errorf("send on %s: %w", s.device, errno)
		default:
			if stalled.IsZero() {
				stalled = time.Now()
			}
			time.Sleep(20 * time.Microsecond) // the ring may be waiting for this very CPU
		}
	}
	return len(frames), nil
}

func (s *Sender) sendBatch(frames [][]byte) (int, unix.Errno) {
	for i, bytes := range frames {
		s.vectors[i].Base = unsafe.SliceData(bytes)
		s.vectors[i].SetLen(len(bytes))
		s.messages[i].header.Iov = &s.vectors[i]
		s.messages[i].header.SetIovlen(1)
	}
	n, _, errno := unix.Syscall6(unix.SYS_SENDMMSG, uintptr(s.fd),
		uintptr(unsafe.Pointer(&s.messages[0])), uintptr(len(frames)), unix.MSG_DONTWAIT, 0, 0)
	return int(n), errno
}

// Send writes frames from the client and waits until the host has taken them in.
func (p *Pair) Send(frames ...[]byte) error {
	sender, err := p.Client.NewSender(p.Client.Name)
	if err != nil {
		return err
	}
	defer sender.Close()
	if _, err := sender.Send(frames...); err != nil {
		return err
	}
	return p.Settle()
}
