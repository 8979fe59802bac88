package serve_test

import (
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/crypto/bcrypt"

	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/test/serve/servetest"
	"github.com/weir-xdp/weir/test/weirtest"
)

func TestOnlyAnUnprivilegedChildFacesTheNetwork(t *testing.T) {
	r := newRig(t)
	program, err := os.ReadFile(weirtest.Binary(t))
	kerneltest.Must(t, err)
	dir := t.TempDir()
	kerneltest.Must(t, os.Chmod(dir, 0o700))
	private := filepath.Join(dir, "weir")
	syscall.ForkLock.Lock() // or another test's child holds it open for writing, and it cannot run
	err = os.WriteFile(private, program, 0o700)
	syscall.ForkLock.Unlock()
	kerneltest.Must(t, err)
	server := servetest.Start(t, r.pair.Host.Namespace, r.Program(private, "serve"))
	server.Scrape()
	server.Unprivileged("weir-web")
	if _, _, err := servetest.Get(r.pair.Client.Namespace, nil, fmt.Sprintf("http://%s:9464/metrics", r.pair.Host.IPv4)); err == nil {
		t.Error("by default the metrics can be read from another host")
	}

	first := server.Children()["weir-web"]
	kerneltest.Must(t, syscall.Kill(first.PID, syscall.SIGKILL))
	server.Await("the metrics process ended; starting another")
	server.Scrape()
	second := server.Children()["weir-web"]
	server.Unprivileged("weir-web")

	server.Kill()
	kerneltest.Eventually(t, "the child to end with its parent", func() bool {
		stat, err := second.Stat()
		return err != nil || stat.State == "Z"
	})
}

func TestReadinessAndCleanExit(t *testing.T) {
	r := newRig(t)
	path := filepath.Join(t.TempDir(), "notify")
	systemd, err := net.ListenPacket("unixgram", path)
	kerneltest.Must(t, err)
	defer systemd.Close()
	r.Env = []string{"NOTIFY_SOCKET=" + path}
	server := r.serve()
	message := make([]byte, 64)
	kerneltest.Must(t, systemd.SetDeadline(time.Now().Add(10*time.Second)))
	if n, _, err := systemd.ReadFrom(message); string(message[:n]) != "READY=1" {
		t.Errorf("systemd was told %q, %v", message[:n], err)
	}
	kerneltest.Must(t, server.Process.Signal(syscall.SIGHUP))
	server.Scrape()

	if result := r.Run("serve"); result.Status != 1 || !strings.Contains(result.Stderr, "--listen") {
		t.Errorf("on a port in use: %s", result)
	}
	kerneltest.Must(t, server.Process.Signal(syscall.SIGTERM))
	kerneltest.Must(t, server.Wait())
}

func TestBadOptions(t *testing.T) {
	r := newRig(t)
	for _, c := range []struct {
		status int
		says   string
		args   []string
	}{
		{2, "HOST:PORT", []string{"--listen", "9464"}},
		{2, "text or json", []string{"--log-format", "xml"}},
		{2, "needs --fleet", []string{"--fleet-name", "edge"}},
		{2, "redis://HOST", []string{"--fleet", "http://:hunter2@127.0.0.1"}},
		{1, "/missing", []string{"--fleet", "redis://127.0.0.1", "--fleet-password-file", "/missing"}},
		{1, "basic_auth_user", []string{"--web-config", weirtest.File(t, "web.yaml", "basic_auth_user: {a: b}")}},
	} {
		result := r.Run(append([]string{"serve"}, c.args...)...)
		if result.Status != c.status || !strings.Contains(result.Stderr, c.says) || strings.Contains(result.Stderr, "hunter2") {
			t.Errorf("%q: want status %d and %q, got %s", c.args, c.status, c.says, result)
		}
	}
}

func TestScrapesArePacedAndIdleClientsDropped(t *testing.T) {
	r := newRig(t)
	server := r.serve()
	var silent net.Conn
	kerneltest.Must(t, r.pair.Host.Do(func() (err error) { silent, err = net.Dial("tcp", "127.0.0.1:9464"); return err }))
	defer silent.Close()

	began := time.Now()
	for range 6 {
		server.Scrape()
	}
	if took := time.Since(began); took < 500*time.Millisecond {
		t.Errorf("the kernel was read six times in %v", took)
	}
	var scrapers sync.WaitGroup
	for range 20 {
		scrapers.Go(func() {
			if status, _, err := servetest.Get(r.pair.Host.Namespace, nil, servetest.URL); status != http.StatusOK {
				t.Errorf("one of many scrapes: status %d, %v", status, err)
			}
		})
	}
	scrapers.Wait()

	kerneltest.Must(t, silent.SetDeadline(time.Now().Add(20*time.Second)))
	if _, err := io.ReadAll(silent); err != nil {
		t.Errorf("a client that sent nothing was not dropped: %v", err)
	}
}

func TestTLSAndPasswordsFromFilesOfRoot(t *testing.T) {
	r := newRig(t)
	dir := t.TempDir()
	trusting := servetest.Certificate(t, dir, "127.0.0.1")
	hash, err := bcrypt.GenerateFromPassword([]byte("right"), bcrypt.MinCost)
	kerneltest.Must(t, err)
	config := filepath.Join(dir, "web.yaml")
	kerneltest.Must(t, os.WriteFile(config, fmt.Appendf(nil, `
tls_server_config:
  cert_file: cert.pem
  key_file: key.pem
  client_ca_file: cert.pem
  client_auth_type: RequireAndVerifyClientCert
  min_version: TLS13
http_server_config: {http2: no}
basic_auth_users: {prometheus: %s}
`, hash), 0o600))
	server := r.serve("--web-config", config)
	server.Unprivileged("weir-web")
	status := func(config *tls.Config, login string) int {
		status, _, _ := servetest.Get(r.pair.Host.Namespace, config, "https://"+login+"127.0.0.1:9464/metrics")
		return status
	}
	for login, want := range map[string]int{"prometheus:right@": 200, "prometheus:wrong@": 401, "": 401} {
		if got := status(trusting, login); got != want {
			t.Errorf("as %q: status %d, want %d", login, got, want)
		}
	}
	if got := status(&tls.Config{RootCAs: trusting.RootCAs}, "prometheus:right@"); got != 0 {
		t.Errorf("with no client certificate: status %d", got)
	}

	kerneltest.Must(t, os.WriteFile(filepath.Join(dir, "key.pem"), []byte("half written"), 0o600))
	server.Await("keeping the last good web configuration")
	if got := status(trusting, "prometheus:right@"); got != http.StatusOK {
		t.Errorf("after a bad change: status %d", got)
	}
	renewed := servetest.Certificate(t, dir, "127.0.0.1")
	kerneltest.Eventually(t, "the new certificate", func() bool { return status(renewed, "prometheus:right@") == http.StatusOK })
}
