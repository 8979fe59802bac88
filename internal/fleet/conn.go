package fleet

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/rpc"
	"os"
	"strings"
	"time"

	"github.com/gomodule/redigo/redis"

	"github.com/weir-xdp/weir/internal/privsep"
)

// Role names the child that runs [RunChild].
const Role = "fleet"

const (
	callTimeout  = time.Second
	dialTimeout  = 2 * time.Second
	loginTimeout = 5 * time.Second // includes starting the child
)

// conn runs scripts in the store. Each takes strings and returns a list of them.
type conn interface {
	eval(script string, args ...[]byte) ([][]byte, error)
	close()
}

// dial opens a socket to the store and reads nothing from it.
func (t *Target) dial(ctx context.Context) (net.Conn, Login, error) {
	login, err := t.login()
	if err != nil {
		return nil, login, err
	}
	socket, err := (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, t.network, t.address)
	return socket, login, err
}

// direct speaks to the store from this process.
type direct struct {
	redis    redis.Conn
	password string
}

func openDirect(socket net.Conn, login Login, timeout time.Duration) (conn, error) {
	config, err := login.tlsConfig()
	if err != nil {
		return nil, err
	}
	d := &direct{password: login.Password}
	d.redis, err = redis.Dial("tcp", "store:0",
		redis.DialNetDial(func(string, string) (net.Conn, error) { return socket, nil }),
		redis.DialUseTLS(login.ServerName != ""), redis.DialTLSConfig(config), redis.DialTLSHandshakeTimeout(dialTimeout),
		redis.DialReadTimeout(timeout), redis.DialWriteTimeout(timeout),
		redis.DialUsername(login.User), redis.DialPassword(login.Password), redis.DialDatabase(login.Database))
	if err != nil {
		return nil, d.explain(err)
	}
	return d, nil
}

func (d *direct) eval(script string, args ...[]byte) ([][]byte, error) {
	reply, err := redis.ByteSlices(redis.NewScript(0, script).Do(d.redis, redis.Args{}.AddFlat(args)...))
	if err != nil {
		return nil, d.explain(err)
	}
	return reply, nil
}

func (d *direct) close() { _ = d.redis.Close() }

// explain removes the password, which a server's errors may echo.
func (d *direct) explain(err error) error {
	text := err.Error()
	if errors.Is(err, io.EOF) {
		text = "the store closed the connection"
	}
	if d.password != "" {
		text = strings.ReplaceAll(text, d.password, "***")
	}
	if strings.Contains(text, "NOAUTH") || strings.Contains(text, "unauthenticated") || strings.Contains(text, "WRONGPASS") {
		text += " (put the store's password in --fleet-password-file or WEIR_FLEET_PASSWORD)"
	}
	return fmt.Errorf("%.400s", text)
}

// Call is one script and its arguments.
type Call struct {
	Script string
	Args   [][]byte
}

// remote speaks to the store through another process.
type remote struct {
	socket  net.Conn
	client  *rpc.Client
	timeout time.Duration
	stop    func()
}

func newRemote(socket net.Conn, timeout time.Duration, stop func()) *remote {
	return &remote{socket, rpc.NewClient(socket), timeout, stop}
}

func (r *remote) call(method string, request, reply any) error {
	_ = r.socket.SetDeadline(time.Now().Add(r.timeout))
	defer func() { _ = r.socket.SetDeadline(time.Time{}) }()
	return r.client.Call("Fleet."+method, request, reply)
}

func (r *remote) eval(script string, args ...[]byte) (reply [][]byte, err error) {
	err = r.call("Eval", Call{script, args}, &reply)
	return reply, err
}

func (r *remote) close() {
	_ = r.client.Close()
	r.stop()
}

func serveCalls(socket net.Conn, service any) error {
	server := rpc.NewServer()
	if err := server.RegisterName("Fleet", service); err != nil {
		return err
	}
	server.ServeConn(socket)
	return nil
}

// openThroughChild gives the socket to an unprivileged child, which does the TLS and the parsing. Root
// opens it, so a Unix socket need not admit the child's user.
func openThroughChild(socket net.Conn, login Login, childLog io.Writer) (conn, error) {
	defer socket.Close()
	file, err := socket.(interface{ File() (*os.File, error) }).File()
	if err != nil {
		return nil, err
	}
	defer file.Close()
	child, err := privsep.Start([]string{Role}, childLog, file)
	if err != nil {
		return nil, err
	}
	r := newRemote(child, loginTimeout, func() { _ = child.Stop() })
	if err := r.call("Open", login, new(bool)); err != nil {
		r.close()
		return nil, err
	}
	r.timeout = 2 * callTimeout // the child's own error comes first, and says more
	return r, nil
}

// RunChild carries one connection to the store, until its parent closes it.
func RunChild() error {
	parent, err := privsep.Enter("weir-fleet")
	if err != nil {
		return err
	}
	socket, err := net.FileConn(privsep.File(0))
	if err != nil {
		return err
	}
	return serveCalls(parent, &childService{socket: socket})
}

type childService struct {
	socket net.Conn
	store  conn
}

// Open logs in.
func (s *childService) Open(login Login, _ *bool) (err error) {
	s.store, err = openDirect(s.socket, login, callTimeout)
	return err
}

// Eval runs a script.
func (s *childService) Eval(call Call, reply *[][]byte) (err error) {
	if s.store == nil {
		return errors.New("not logged in")
	}
	*reply, err = s.store.eval(call.Script, call.Args...)
	return err
}
