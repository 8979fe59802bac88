package exporter

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/exporter-toolkit/web"
	"golang.org/x/net/netutil"
	"golang.org/x/sync/singleflight"

	"github.com/weir-xdp/weir/internal/privsep"
)

// Role names the child that runs [RunChild].
const Role = "web"

const (
	headerTimeout  = 5 * time.Second
	writeTimeout   = 20 * time.Second
	idleTimeout    = 90 * time.Second
	maxConnections = 1024
	maxScrapes     = 32
	maxHeaderBytes = 16 << 10
)

// The files that the child is handed.
const (
	listenerFile = iota
	webConfigFile
)

// RunChild serves HTTP, and returns only if it fails. All that it ever tells its parent is one byte
// when it is ready, and one for each report that it wants.
func RunChild(logger *slog.Logger) error {
	parent, err := privsep.Enter("weir-web")
	if err != nil {
		return err
	}
	listener, err := net.FileListener(privsep.File(listenerFile))
	if err != nil {
		return err
	}
	config := privsep.File(webConfigFile)
	defer config.Close()
	if err := web.Validate(config.Name()); err != nil {
		return err
	}

	mux := http.NewServeMux()
	mux.Handle("GET /metrics", &scraper{parent: parent, reports: json.NewDecoder(parent), turns: make(chan struct{}, maxScrapes)})
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "weir: the metrics are at /metrics") })
	server := &http.Server{
		Handler:           mux,
		ReadHeaderTimeout: headerTimeout,
		ReadTimeout:       2 * headerTimeout,
		WriteTimeout:      writeTimeout,
		IdleTimeout:       idleTimeout,
		MaxHeaderBytes:    maxHeaderBytes,
	}
	if _, err := parent.Write([]byte{0}); err != nil {
		return err
	}
	return web.Serve(netutil.LimitListener(listener, maxConnections), server, &web.FlagConfig{WebConfigFile: new(config.Name())}, logger)
}

// scraper answers scrapes. Those that overlap share one report.
type scraper struct {
	parent  net.Conn
	reports *json.Decoder
	flight  singleflight.Group
	turns   chan struct{}
}

func (s *scraper) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	select {
	case s.turns <- struct{}{}:
		defer func() { <-s.turns }()
	default:
		http.Error(w, "too many scrapes at once", http.StatusServiceUnavailable)
		return
	}
	gathered, err, _ := s.flight.Do("", s.fetch)
	if err != nil {
		http.Error(w, "the reader has gone", http.StatusServiceUnavailable)
		return
	}
	promhttp.HandlerFor(gathered.(prometheus.Gatherer), promhttp.HandlerOpts{}).ServeHTTP(w, r)
}

func (s *scraper) fetch() (any, error) {
	if _, err := s.parent.Write([]byte{0}); err != nil {
		return nil, err
	}
	var report Report
	if err := s.reports.Decode(&report); err != nil {
		return nil, err
	}
	registry := prometheus.NewRegistry()
	return registry, registry.Register(&report)
}
