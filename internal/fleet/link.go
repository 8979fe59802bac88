package fleet

import (
	"context"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"
)

const (
	firstRetry = 200 * time.Millisecond
	lastRetry  = 2 * time.Second
)

// link is a conn that connects when it is used, and again after a failure, at a bounded pace.
type link struct {
	ctx      context.Context
	target   *Target
	childLog io.Writer

	connections atomic.Uint64              // made so far
	peer        atomic.Pointer[netip.Addr] // the store's address; nil for a Unix socket

	mutex   sync.Mutex
	conn    conn
	failure error
	retryAt time.Time
	pause   time.Duration
}

func (l *link) eval(script string, args ...[]byte) (reply [][]byte, err error) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.conn == nil {
		if time.Now().Before(l.retryAt) {
			return nil, l.failure
		}
		err = l.connect()
	}
	if err == nil {
		reply, err = l.conn.eval(script, args...)
	}
	if err != nil {
		l.drop()
		l.pause = min(max(2*l.pause, firstRetry), lastRetry)
		l.failure, l.retryAt = err, time.Now().Add(l.pause)
		return nil, err
	}
	l.pause = 0
	return reply, nil
}

func (l *link) connect() error {
	socket, login, err := l.target.dial(l.ctx)
	if err != nil {
		return err
	}
	if remote, ok := socket.RemoteAddr().(*net.TCPAddr); ok {
		l.peer.Store(new(remote.AddrPort().Addr().Unmap().WithZone("")))
	}
	if l.conn, err = openThroughChild(socket, login, l.childLog); err != nil {
		return err
	}
	l.connections.Add(1)
	return nil
}

func (l *link) drop() {
	if l.conn != nil {
		l.conn.close()
		l.conn = nil
	}
}

func (l *link) close() {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.drop()
}
