package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"sync"
	"syscall"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"

	"github.com/weir-xdp/weir/internal/events"
	"github.com/weir-xdp/weir/internal/exporter"
	"github.com/weir-xdp/weir/internal/fleet"
	"github.com/weir-xdp/weir/internal/privsep"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

func init() { register(newServeCommand, newServeChildCommand) }

type serveOptions struct {
	listen, webConfig, logFormat string
	fleet                        fleet.Options
}

func newServeCommand() *cobra.Command {
	var options serveOptions
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Serve Prometheus metrics, log bans and floods, and join a fleet",
		Long: `Serve Prometheus metrics at /metrics, and log bans, floods and reloads on
standard error. serve follows attach, apply and detach, and limiting goes on
without it. The processes that face the network run without root.

With --fleet, rules with "scope: fleet" hold their per_source limit across all
hosts that share the store, and weir ban --fleet reaches them all. The store's
password comes from --fleet-password-file or WEIR_FLEET_PASSWORD.`,
		Example: `  weir serve
  weir serve --listen :9464 --web-config /etc/weir/web.yaml
  weir serve --fleet rediss://store.example.net --fleet-password-file /etc/weir/fleet-password`,
		Args: noArguments,
		RunE: options.run,
	}
	flags := cmd.Flags()
	flags.StringVar(&options.listen, "listen", "127.0.0.1:9464", "serve metrics on `ADDRESS`")
	flags.StringVar(&options.webConfig, "web-config", "", "take TLS and passwords from this exporter-toolkit `FILE`")
	flags.StringVar(&options.webConfig, "web.config.file", "", "")
	flags.Lookup("web.config.file").Hidden = true // the name that other exporters use
	flags.StringVar(&options.logFormat, "log-format", "text", "log in `FORMAT`: text or json")
	flags.StringVar(&options.fleet.URL, "fleet", "", "join a fleet through the store at `URL`: redis://, rediss:// or unix:// (default: $WEIR_FLEET_URL)")
	addStoreFlags(cmd, &options.fleet)
	return cmd
}

func (o *serveOptions) run(cmd *cobra.Command, _ []string) error {
	log, err := events.NewLogger(cmd.ErrOrStderr(), o.logFormat, slog.LevelInfo)
	if err != nil {
		return usageError{err}
	}
	address, err := net.ResolveTCPAddr("tcp", o.listen)
	if err != nil || o.listen == "" {
		return usagef("cannot listen on %q; write HOST:PORT, such as 127.0.0.1:9464, or :9464 for every address", o.listen)
	}
	target, err := o.target(cmd)
	if err == nil {
		err = loader.Preflight()
	}
	if err != nil {
		return err
	}
	listener, err := net.ListenTCP("tcp", address)
	if err != nil {
		return fmt.Errorf("%w; choose another address with --listen", err)
	}
	defer listener.Close()
	signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE) // changes are noticed anyway, and a lost log is no reason to stop

	var workers sync.WaitGroup
	defer workers.Wait()
	ctx, cancel := context.WithCancel(cmd.Context())
	defer cancel()
	var agent *fleet.Agent
	if target != nil {
		if agent, err = fleet.Join(ctx, target, log, cmd.ErrOrStderr()); err != nil {
			return fmt.Errorf("join the fleet: %w", err)
		}
		workers.Go(agent.Run)
	}
	supervisor := exporter.Supervisor{
		Listener: listener, WebConfig: o.webConfig, Logger: log,
		ChildArgs: []string{o.logFormat}, ChildLog: cmd.ErrOrStderr(),
		Read: func() *exporter.Report { return readReport(agent, log) },
	}
	return supervisor.Run(ctx, func() {
		go events.NewWatcher(log).Run(ctx)
		if !address.IP.IsLoopback() && o.webConfig == "" {
			log.Warn("anyone who can reach this address can read the metrics; --web-config adds TLS and passwords")
		}
		log.Info("serving", "address", listener.Addr().String(), "version", version)
		if _, err := daemon.SdNotify(false, daemon.SdNotifyReady); err != nil {
			log.Warn("cannot notify systemd", "error", err)
		}
	})
}

// target returns the fleet to join, or nil.
func (o *serveOptions) target(cmd *cobra.Command) (*fleet.Target, error) {
	if o.fleet.URL == "" && os.Getenv(fleetURLVariable) == "" {
		if flag := givenStoreFlag(cmd); flag != "" {
			return nil, usagef("--%s needs --fleet URL", flag)
		}
		return nil, nil
	}
	return fleetTarget(cmd, o.fleet)
}

func readReport(agent *fleet.Agent, log *slog.Logger) *exporter.Report {
	report := &exporter.Report{Version: cmp.Or(version, "unknown")}
	var running *policy.Policy
	limiter, err := loader.Open()
	if err == nil {
		running = limiter.Outline().Policy
		report.Snapshot, err = limiter.Snapshot()
		limiter.Close()
	}
	if err != nil && !errors.Is(err, loader.ErrNotAttached) {
		report.Snapshot, report.Failed = nil, true
		log.Error("cannot read the metrics", "error", err.Error())
	}
	var state stats.Fleet
	if agent != nil {
		state = agent.Status()
	}
	report.Fleet = fleet.Describe(state, running)
	return report
}

func newServeChildCommand() *cobra.Command {
	return &cobra.Command{
		Use:    privsep.Command + " ROLE [LOG-FORMAT]",
		Short:  "Run one unprivileged part of weir serve",
		Hidden: true,
		PreRun: dieOnInterrupt,
		RunE: func(cmd *cobra.Command, args []string) error {
			switch {
			case len(args) == 1 && args[0] == fleet.Role:
				return fleet.RunChild()
			case len(args) == 2 && args[0] == exporter.Role:
				log, err := events.NewLogger(cmd.ErrOrStderr(), args[1], slog.LevelWarn)
				if err != nil {
					return err
				}
				return exporter.RunChild(log)
			}
			return usagef("only weir serve runs this command")
		},
	}
}
