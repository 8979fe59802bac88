// Package servetest runs the real weir serve in a test's namespace, and reads its log and metrics.
package servetest

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"github.com/prometheus/procfs"

	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
)

// URL is where the metrics are by default.
const URL = "http://127.0.0.1:9464/metrics"

// Server is a running weir serve.
type Server struct {
	*testbed.Cmd

	tb        testing.TB
	namespace *testbed.Namespace
	logPath   string
}

// Start starts a weir serve command, with a JSON log, and waits until it serves.
func Start(tb testing.TB, namespace *testbed.Namespace, cmd *testbed.Cmd) *Server {
	tb.Helper()
	s := &Server{cmd, tb, namespace, filepath.Join(tb.TempDir(), "log")}
	log, err := os.Create(s.logPath)
	kerneltest.Must(tb, err)
	defer log.Close()
	cmd.Args, cmd.Stdout, cmd.Stderr = append(cmd.Args, "--log-format", "json"), log, log
	kerneltest.Must(tb, cmd.Start())
	tb.Cleanup(func() {
		s.Kill()
		if tb.Failed() {
			tb.Logf("the log of weir serve:\n%.6000s", s.Log())
		}
	})
	s.Await("serving")
	return s
}

// Kill ends the server with SIGKILL.
func (s *Server) Kill() {
	_ = s.Process.Kill()
	_ = s.Wait()
}

// Log returns all that the server has written.
func (s *Server) Log() string {
	text, _ := os.ReadFile(s.logPath)
	return string(text)
}

// Events returns the records with a message and, given as pairs, these attributes.
func (s *Server) Events(message string, attributes ...string) (events []map[string]any) {
	for line := range strings.Lines(s.Log()) {
		var event map[string]any
		matches := json.Unmarshal([]byte(line), &event) == nil && event["msg"] == message
		for pair := range slices.Chunk(attributes, 2) {
			matches = matches && event[pair[0]] == pair[1]
		}
		if matches {
			events = append(events, event)
		}
	}
	return events
}

// Await waits for a record, as Events selects them, and returns the first.
func (s *Server) Await(message string, attributes ...string) map[string]any {
	s.tb.Helper()
	kerneltest.Eventually(s.tb, "the event "+message+" "+strings.Join(attributes, " "), func() bool { return len(s.Events(message, attributes...)) > 0 })
	return s.Events(message, attributes...)[0]
}

// Children returns the server's child processes by name.
func (s *Server) Children() map[string]procfs.Proc {
	children := map[string]procfs.Proc{}
	all, _ := procfs.AllProcs()
	for _, process := range all {
		if stat, err := process.Stat(); err == nil && stat.PPID == s.Process.Pid {
			children[stat.Comm] = process
		}
	}
	return children
}

// Unprivileged fails the test unless every thread of the named child is without privileges.
func (s *Server) Unprivileged(name string) {
	s.tb.Helper()
	child := s.Children()[name]
	threads, _ := filepath.Glob("/proc/" + strconv.Itoa(child.PID) + "/task/*/status")
	if len(threads) == 0 {
		s.tb.Fatalf("no child is named %s: %v", name, s.Children())
	}
	for _, path := range threads {
		status, err := os.ReadFile(path)
		kerneltest.Must(s.tb, err)
		const nobody, none = "\t65534\t65534\t65534\t65534\n", "\t0000000000000000\n"
		for _, want := range []string{"Uid:" + nobody, "Gid:" + nobody, "CapPrm:" + none, "CapEff:" + none, "CapAmb:" + none, "NoNewPrivs:\t1"} {
			if !strings.Contains(string(status), want) {
				s.tb.Errorf("%s lacks %q:\n%s", path, want, status)
			}
		}
	}
	if environment, _ := child.Environ(); len(environment) > 0 {
		s.tb.Errorf("%s has an environment: %q", name, environment)
	}
}

// Get fetches a URL from inside a namespace. config may be nil.
func Get(namespace *testbed.Namespace, config *tls.Config, url string) (status int, body string, err error) {
	client := http.Client{Timeout: 20 * time.Second, Transport: &http.Transport{
		DisableKeepAlives: true, TLSClientConfig: config,
		DialContext: func(_ context.Context, network, address string) (conn net.Conn, err error) {
			err = namespace.Do(func() (err error) { conn, err = net.Dial(network, address); return err })
			return conn, err
		},
	}}
	response, err := client.Get(url)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return response.StatusCode, string(text), err
}

// Metrics is one scrape.
type Metrics struct {
	Text    string
	Samples model.Vector
}

// Scrape reads the metrics at [URL].
func (s *Server) Scrape() Metrics {
	s.tb.Helper()
	status, body, err := Get(s.namespace, nil, URL)
	if err != nil || status != http.StatusOK {
		s.tb.Fatalf("scrape: status %d, %v\n%s", status, err, body)
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(body))
	kerneltest.Must(s.tb, err)
	m := Metrics{Text: body}
	for _, family := range families {
		samples, err := expfmt.ExtractSamples(&expfmt.DecodeOptions{}, family)
		kerneltest.Must(s.tb, err)
		m.Samples = append(m.Samples, samples...)
	}
	return m
}

// Sum adds up the samples with a name and, given as pairs, these labels. It returns -1 if there are none.
func (m Metrics) Sum(name string, labels ...string) float64 {
	sum := -1.0
	for _, sample := range m.Samples {
		matches := string(sample.Metric[model.MetricNameLabel]) == name
		for pair := range slices.Chunk(labels, 2) {
			matches = matches && string(sample.Metric[model.LabelName(pair[0])]) == pair[1]
		}
		if matches {
			sum = max(sum, 0) + float64(sample.Value)
		}
	}
	return sum
}

// Certificate writes cert.pem and key.pem, for root alone, into dir. The certificate is its own
// authority, and serves a client too. It returns a client's configuration that trusts and shows it.
func Certificate(tb testing.TB, dir, ip string) *tls.Config {
	tb.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	kerneltest.Must(tb, err)
	template := &x509.Certificate{
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
		IPAddresses: []net.IP{net.ParseIP(ip)}, IsCA: true, BasicConstraintsValid: true,
	}
	template.Subject.CommonName = rand.Text()
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	kerneltest.Must(tb, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	kerneltest.Must(tb, err)
	certPEM, keyPEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private})
	kerneltest.Must(tb, os.WriteFile(filepath.Join(dir, "cert.pem"), certPEM, 0o600))
	kerneltest.Must(tb, os.WriteFile(filepath.Join(dir, "key.pem"), keyPEM, 0o600))
	pair, err := tls.X509KeyPair(certPEM, keyPEM)
	kerneltest.Must(tb, err)
	config := &tls.Config{RootCAs: x509.NewCertPool(), Certificates: []tls.Certificate{pair}}
	config.RootCAs.AppendCertsFromPEM(certPEM)
	return config
}
