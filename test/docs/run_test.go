package docs_test

import (
	"cmp"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/weir-xdp/weir/internal/fleet/fleettest"
	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/test/weirtest"
)

const (
	startingPolicy = "rules: [{name: dns, match: {protocol: udp, port: 53}, per_source: {rate: 200/s}, total: {rate: 200k/s}}]\n"
	password       = "not in the log"

	// prelude plays the operator, who interrupts what would run for long. It keeps the manual's
	// commands from changing this machine: those are run whole by make test-install and test-systemd.
	prelude = `
set -euo pipefail
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
sudo() { "$@"; }
weir() {
	case ${1:-} in
	capture | suggest) timeout --preserve-status -s INT 2 "$WEIR" "$@" ;;
	demo) "$WEIR" demo --help ;; # internal/demo runs it
	serve)
		"$WEIR" "$@" &
		until curl -sf 127.0.0.1:9464/metrics >/dev/null; do kill -0 $!; sleep 0.05; done ;;
	*) "$WEIR" "$@" ;;
	esac
}
make() { command make --dry-run -C "$ROOT" "$@"; }
systemctl() { grep -qE "(must|without_a_gap) systemctl $*( |$)" "$ROOT/test/install/guest/scenario.sh"; }
`
)

var (
	query   = frame.Spec{Dst: netip.MustParseAddr("192.0.2.10"), DstPort: 53}
	flooder = netip.MustParseAddr("203.0.113.66")
	prompt  = regexp.MustCompile(`(?m)^(?:\$ (.*)|.*)$`)
)

// host is the machine that the manual speaks of: a DNS server with clients and one flooder.
type host struct {
	*weirtest.Weir

	pair *testbed.Pair
	home string
	// places turns the manual's interface, paths and servers into the test's.
	places *strings.Replacer
}

func newHost(t *testing.T) *host {
	pair := kerneltest.Pair(t)
	h := &host{Weir: weirtest.In(t, pair.Host.Namespace), pair: pair, home: t.TempDir()}
	checkout, err := filepath.Abs(root)
	kerneltest.Must(t, err)
	h.Env = []string{"WEIR=" + weirtest.Binary(t), "ROOT=" + checkout}
	store := fleettest.StartRedis(t, "--requirepass", password)
	h.places = strings.NewReplacer("eth0", pair.Host.Name, "/etc/weir", h.ConfigDir, "rediss://store.example.net", "unix://"+store.Socket)

	kerneltest.Must(t, os.WriteFile(filepath.Join(h.ConfigDir, "fleet-password"), []byte(password), 0o600))
	h.write(t, "cdn.txt", "198.18.0.0/24\n")
	h.write(t, "drop.txt", "198.19.0.0/24 ; SBL1\n")
	h.write(t, "aws-ip-ranges.json", `{"prefixes": [{"ip_prefix": "198.18.1.0/24", "service": "CLOUDFRONT"}]}`)
	h.write(t, "monday.pcap", ordinaryDay(t))

	var sending sync.WaitGroup
	t.Cleanup(sending.Wait)
	sending.Go(func() {
		clients := testbed.Clients(testbed.Regulars4, 200, 5, testbed.MaxDuration)
		clients.Frame = query
		_, err := pair.Run(t.Context(), clients, testbed.Stream{Frame: query, Sources: testbed.One(flooder), Rate: 2000, Duration: testbed.MaxDuration})
		if err != nil && t.Context().Err() == nil {
			t.Error(err)
		}
	})
	return h
}

func (h *host) write(t *testing.T, name, text string) {
	kerneltest.Must(t, os.WriteFile(filepath.Join(h.home, name), []byte(text), 0o644))
}

func ordinaryDay(t *testing.T) string {
	var out strings.Builder
	w, clients := pcapgo.NewWriter(&out), testbed.Pool(testbed.Regulars4, 100)
	err := w.WriteFileHeader(65535, layers.LinkTypeEthernet)
	for i := range uint64(5000) {
		spec := query
		spec.Src = clients(i)
		data, at := spec.Bytes(), time.Unix(1e9, int64(i)*2e6)
		err = cmp.Or(err, w.WritePacket(gopacket.CaptureInfo{Timestamp: at, CaptureLength: len(data), Length: len(data)}, data))
	}
	kerneltest.Must(t, err)
	return out.String()
}

// run runs a script with the starting policy in force, and another in policy.yaml.
func (h *host) run(t *testing.T, script, policy string) string {
	h.Must("detach")
	if result := h.Feed(startingPolicy, "attach", h.pair.Host.Name, "-f", "-"); result.Status != 0 {
		t.Fatal(result)
	}
	h.write(t, "policy.yaml", policy)
	cmd := h.Program("bash", "-c", prelude+h.places.Replace(script))
	cmd.Dir = h.home
	result := h.Finish(cmd)
	if result.Status != 0 {
		t.Errorf("%s\n%s", script, result)
	}
	return result.Stdout
}

func TestEveryCommandAndPolicyRuns(t *testing.T) {
	for _, p := range pages(t) {
		if filepath.Base(p.path) == "development.md" {
			continue // its commands run the tests
		}
		t.Run(filepath.Base(p.path), func(t *testing.T) {
			t.Parallel()
			h, policy := newHost(t), startingPolicy
			for _, b := range p.blocks() {
				script := b.text
				switch b.kind {
				case "sh":
				case "console":
					script = prompt.ReplaceAllString(b.text, "$1")
				case "yaml":
					script, policy = "weir check -f policy.yaml; weir apply -f policy.yaml; weir show | weir check -f -", b.text
				case "nft":
					h.write(t, "rules.nft", b.text)
					script = "nft -f rules.nft"
				case "synopsis", "text", "ini", "go", "yaml web-config":
					continue
				default:
					t.Fatalf("%s: say what kind of block this is", b.where)
				}
				t.Run(b.where, func(t *testing.T) { h.run(t, script, policy) })
			}
		})
	}
}

func TestTheGoExampleRuns(t *testing.T) {
	h := newHost(t)
	build := exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-o", h.home, root+"/examples/embed")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	out := h.run(t, "if ./embed eth0; then exit 1; fi; weir detach; ./embed eth0", startingPolicy)
	if !regexp.MustCompile(`other: \d{4} passed, 0 dropped\nweir:ban: 0 passed, \d{4} dropped`).MatchString(out) || len(h.Status().Interfaces) > 0 {
		t.Errorf("it printed %q and left %v", out, h.Status().Interfaces)
	}
}
