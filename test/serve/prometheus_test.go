package serve_test

import (
	"encoding/json"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/common/model"

	"github.com/weir-xdp/weir/internal/fleet/fleettest"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/test/serve/servetest"
	"github.com/weir-xdp/weir/test/weirtest"
)

const alertRules = "../../packaging/prometheus/weir.rules.yaml"

func TestAlertRules(t *testing.T) {
	t.Parallel()
	tests := filepath.Join(filepath.Dir(alertRules), "weir.test.yaml")
	if out, err := exec.Command(kerneltest.Program(t, "promtool"), "test", "rules", tests).CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}

func TestDashboardAgainstPrometheusDuringAFlood(t *testing.T) {
	r := newRig(t)
	r.attach("rules: [{name: udp, scope: fleet, per_source: {rate: 100/s}, total: {rate: 2000/s}, ban: {after: 1s, for: 1h}}]")
	server := r.serve("--fleet", "unix://"+fleettest.StartRedis(t).Socket)
	r.Must("ban", "192.0.2.1")
	rules, err := filepath.Abs(alertRules)
	kerneltest.Must(t, err)
	prometheus := r.Program(kerneltest.Program(t, "prometheus"), "--web.listen-address=127.0.0.1:9090", "--storage.tsdb.path="+t.TempDir(),
		"--config.file="+weirtest.File(t, "prometheus.yaml", `
global: {scrape_interval: 1s, evaluation_interval: 1s}
rule_files: ["`+rules+`"]
scrape_configs: [{job_name: weir, static_configs: [{targets: ["127.0.0.1:9464"]}]}]
`))
	kerneltest.Must(t, prometheus.Start())
	t.Cleanup(func() { _ = prometheus.Wait() })
	query := func(expression string) (model.Vector, string) {
		var answer struct{ Data struct{ Result model.Vector } }
		_, body, _ := servetest.Get(r.pair.Host.Namespace, nil, "http://127.0.0.1:9090/api/v1/query?query="+url.QueryEscape(expression))
		_ = json.Unmarshal([]byte(body), &answer) // the caller sees no samples, and the body
		return answer.Data.Result, body
	}
	await := func(expression string) {
		t.Helper()
		kerneltest.Eventually(t, expression, func() bool { samples, _ := query(expression); return len(samples) > 0 })
	}
	await("weir_attached == 1")

	sent := testbed.Merge(kerneltest.Run(t, r.pair,
		testbed.Stream{Sources: testbed.One(flooder), Rate: 1000, Duration: 2 * time.Second},
		testbed.Stream{Sources: testbed.Scatter(testbed.Forged4), Rate: 20000, Duration: time.Second, Delay: 2 * time.Second})...).Sent
	await("sum(weir_packets_total) == " + model.SampleValue(sent).String())
	await(`ALERTS{alertname="WeirFlood", rule="udp"}`)

	var dashboard struct {
		Panels []struct {
			Title   string
			Targets []struct{ Expr string }
		}
		Templating struct {
			List []struct{ Type, Query string }
		}
	}
	text, err := os.ReadFile("../../packaging/grafana/weir.json")
	kerneltest.Must(t, err)
	kerneltest.Must(t, json.Unmarshal(text, &dashboard))
	if len(dashboard.Panels) == 0 {
		t.Fatal("the dashboard has no panels")
	}
	variables := strings.NewReplacer("$instance", ".*", "$__rate_interval", "1m")
	mayBeZero := regexp.MustCompile(`spilled|forgotten|errors|_sources\{`)
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			expression := variables.Replace(target.Expr)
			if !mayBeZero.MatchString(expression) {
				expression = "(" + expression + ") > 0"
			}
			if samples, body := query(expression); len(samples) == 0 {
				t.Errorf("%s: %s gave %s", panel.Title, expression, body)
			}
		}
	}
	for _, variable := range dashboard.Templating.List {
		if variable.Type != "query" {
			continue
		}
		metric, label, _ := strings.Cut(strings.TrimSuffix(strings.TrimPrefix(variable.Query, "label_values("), ")"), ", ")
		if samples, body := query(metric); len(samples) != 1 || samples[0].Metric[model.LabelName(label)] == "" {
			t.Errorf("%s gave %s", variable.Query, body)
		}
	}

	// The alerts and the manual name only metrics that exist, and the manual names them all.
	scraped := server.Scrape().Text
	names := regexp.MustCompile(`\bweir_[a-z_]+`)
	manual, err := os.ReadFile("../../docs/metrics.md")
	kerneltest.Must(t, err)
	alerts, err := os.ReadFile(alertRules)
	kerneltest.Must(t, err)
	for _, name := range names.FindAllString(string(manual)+string(alerts), -1) {
		if !strings.Contains(scraped, "# TYPE "+name+" ") {
			t.Errorf("there is no metric %s", name)
		}
	}
	for _, line := range regexp.MustCompile(`# TYPE (\w+)`).FindAllStringSubmatch(scraped, -1) {
		if !strings.Contains(string(manual), "`"+line[1]+"`") {
			t.Errorf("docs/metrics.md lacks %s", line[1])
		}
	}
}
