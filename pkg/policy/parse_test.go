package policy

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"
)

func writeFiles(tb testing.TB, files map[string]string) string {
	tb.Helper()
	dir := tb.TempDir()
	for name, text := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			tb.Fatal(err)
		}
	}
	return dir
}

func mustParse(t *testing.T, text string) *Policy {
	t.Helper()
	policy, _, err := Parse("p", []byte(text), Options{})
	if err != nil {
		t.Fatalf("%v\nin:\n%s", err, text)
	}
	return policy
}

const everyKey = `allow: [198.51.100.7, ::1, 2001:db8::/32]
deny:
  - 203.0.113.0/24
rules:
  - name: café
    match: {protocol: [UDP, tcp], port: [443, 80, 81-90], source_port: 0, from: 192.0.2.0/28, to: 192.0.2.99,
            syn: no, fragment: false, length: 40-1500}
    per_source: &small {rate: 5/10s, burst: 20, ipv4_prefix: /28, ipv6_prefix: 56}
    per_subnet: {<<: *small, burst: 40, ipv4_prefix: 16, ipv6_prefix: 32}
    total: {rate: 1k/s, bandwidth: 80kbit/s}
    established: {bandwidth: 1gbit/s, bandwidth_burst: 4MB}
    cost: 2
    ban: {after: 10s, for: 7d}
    observe: TRUE
    scope: Fleet
tables: {sources: 1k, newcomers: 128M}
`

func TestEveryKey(t *testing.T) {
	inline := func(prefixes ...string) List { return List{{Entries: len(prefixes), Set: mustSet(prefixes...)}} }
	slow := Rate{5, 10 * time.Second}
	want := &Policy{
		Allow: inline("198.51.100.7/32", "::1/128", "2001:db8::/32"),
		Deny:  inline("203.0.113.0/24"),
		Rules: []Rule{{
			Name: "café",
			Match: Match{
				Protocols: []uint8{6, 17}, Ports: []Span{{80, 90}, {443, 443}}, SourcePorts: []Span{{0, 0}}, Lengths: []Span{{40, 1500}},
				From: inline("192.0.2.0/28"), To: inline("192.0.2.99/32"), SYN: new(false), Fragment: new(false),
			},
			PerSource:   &Limit{Packets: &Bucket{slow, 20}, IPv4Prefix: 28, IPv6Prefix: 56},
			PerSubnet:   &Limit{Packets: &Bucket{slow, 40}, IPv4Prefix: 16, IPv6Prefix: 32},
			Total:       &Limit{Packets: &Bucket{Rate{1000, time.Second}, 1000}, Bytes: &Bucket{Rate{10e3, time.Second}, 65536}},
			Established: &Limit{Bytes: &Bucket{Rate{125e6, time.Second}, 4e6}, IPv4Prefix: 28, IPv6Prefix: 56},
			Cost:        2, Ban: &Ban{10 * time.Second, 7 * day}, Observe: true, Fleet: true,
		}},
		Tables: Tables{1 << 10, DefaultTables().Regulars, 1 << 27},
	}
	for _, text := range append(savedForms(t, everyKey), strings.ReplaceAll(everyKey, " ", "\u00a0"), "# caf\xe9\n---\n"+everyKey+"---\n", string(want.Format())) {
		if got := mustParse(t, text); !reflect.DeepEqual(got, want) {
			t.Errorf("%q reads as\n%s", text, got.Format())
		}
	}
}

func TestEqualSeesEveryKey(t *testing.T) {
	policy := mustParse(t, everyKey)
	for from, to := range map[string]string{
		"100.7": "100.8", "113.0/24": "113.0/25", "café": "tea", "UDP": "sctp", "443": "444", "port: 0": "port: 1", "0/28": "0/29", "2.99": "2.98",
		"syn: no": "syn: yes", "false": "true", "1500": "1501", "5/10s": "6/10s", "burst: 20": "burst: 21", "/28, ipv6": "27, ipv6", ": 56": ": 57",
		"burst: 40": "burst: 41", "80kbit": "81kbit", "4MB": "5MB", "cost: 2": "cost: 3", "7d": "8d", "TRUE": "no", "Fleet": "host", "128M": "1M",
	} {
		if policy.Equal(mustParse(t, strings.Replace(everyKey, from, to, 1))) {
			t.Errorf("changing %s to %s goes unseen", from, to)
		}
	}
	if !policy.Equal(mustParse(t, strings.Replace(everyKey, "5/10s", "30/min", 1))) || policy.Equal(nil) {
		t.Error("spelling must not count, and nil must")
	}
}

func rule(keys string) string { return "rules: [{name: a, " + keys + "}]" }

func aliasBomb() string {
	text := "a0: &a0 [x, x, x, x, x, x, x, x]\n"
	for i := range 15 {
		text += fmt.Sprintf("a%d: &a%[1]d [%s]\n", i+1, strings.Repeat(fmt.Sprintf("*a%d, ", i), 8))
	}
	return text
}

func TestBadPolicies(t *testing.T) {
	for text, want := range map[string]string{
		"":                                 "p:1:1: the policy is empty",
		"# nothing\nrules:\n":              "the policy is empty",
		"hello":                            "needs keys and values",
		"rule: []":                         `p:1:1: unknown key "rule" in the policy; did you mean "rules"?`,
		"rules: []\nrules: []":             "p:2:1: rules is given twice",
		"rules: []\n---\nrules: []":        "second YAML document",
		"rules:\n\t- name: a":              "p:2:1: bad YAML",
		"rules: {name: a}":                 "needs a list",
		"rules: [{}]":                      "no name",
		"rules: [{name: a}, {name: a}]":    `p:1:27: duplicate rule name "a"`,
		`rules: [{name: "weir:x"}]`:        "kept for weir",
		"deny: &a [*a]":                    "refer to themselves",
		"deny: [drop.txt]":                 `{file: "drop.txt"}`,
		"deny: [{file: missing.txt}]":      "p:1:15: cannot read the list missing.txt: no such file",
		"deny: [{file: .}]":                "is a directory",
		"deny: [{keep_private: true}]":     "names no file",
		"deny:\n- 2001:db8::\n":            "put it in quotes",
		"deny:\n- !192.0.2.1\n":            "nothing can be negated",
		"deny:\n- ! 192.0.2.1\n":           "nothing can be negated",
		"tables: {sources: 17M}":           "write 1k to 16M",
		strings.Repeat("a,", maxValues+1):  "250,000 values",
		aliasBomb():                        "aliases make the policy larger",
		strings.Repeat("[", 1000):          "bad YAML",
		strings.Repeat(" ", MaxFileSize+1): "larger than 4 MiB",

		"rules: [" + strings.Repeat("{name: a}, ", 257) + "]": "too many errors",
		"rules: [{name: " + strings.Repeat("x", 65) + "}]":    "longer than 64",

		rule("per_source: 100/s"):                                    "write it like {rate: 100/s}",
		rule("per_source: {}"):                                       "limits nothing",
		rule("per_source: {rate: }"):                                 "rate has no value",
		rule("per_source: {rate:100/s}"):                             "space after the colon",
		rule("per_source: {rate: 1/s, burst: 2,000}"):                "a comma ends a value",
		rule("per_source: {bandwidth: 1MB/s, burst: 5}"):             "needs a rate",
		rule("per_source: {rate: 1/s, bandwidth_burst: 1MB}"):        "needs a bandwidth",
		rule("per_source: {bandwidth: 1MB/s, bandwidth_burst: 1kB}"): "below 1514",
		rule("per_source: {rate: 1/s, burst: 2}, cost: 3"):           "below the rule's cost",
		rule("per_source: {rate: 1/hour}, cost: 1M"):                 "2 years",
		rule("per_source: {rate: 1/s, ipv4_prefix: 33}"):             "write 1 to 32",
		rule("total: {rate: 1/s, ipv4_prefix: 8}"):                   "unknown key",
		rule("established: {rate: 1/s}"):                             "refuses none",
		rule("total: {rate: 9/s}, ban: {after: 1s, for: 1s}"):        "add per_source",
		rule("per_source: {rate: 9/s}, ban: {for: 1s}"):              "both after and for",
		rule("scope: fleet"):                                         "add per_source",
		rule("match: {protocol: icmp, port: 1}"):                     "icmp has no ports",
		rule("match: {protocol: udp, syn: true}"):                    "only TCP",
		rule("match: {protocol: upd}"):                               "is unknown",
		rule("match: {port: 65536}"):                                 "0 to 65535",
		rule("match: {port: 90-80}"):                                 "write 80-90",
		rule("match: {from: []}"):                                    "from is empty",
		rule("match: {length: 0-19}"):                                "IP header",
		rule("match: {from: 192.0.2.1, to: '::1'}"):                  "same family",
	} {
		policy, _, err := Parse("p", []byte(text), Options{})
		if wantError(t, err, want); policy != nil {
			t.Errorf("%.80q gave a policy", text)
		}
	}
}

func TestAllErrorsComeAtOnce(t *testing.T) {
	dir := writeFiles(t, map[string]string{"bad.txt": "192.0.2.1\n192.0.2\n", "p.yaml": `rules:
  - name: a
    per_source: {rate: 100, brust: 5}
    match: {protocol: tcpp}
deny: [{file: bad.txt}, 1.2.3]
`})
	_, _, err := Load(filepath.Join(dir, "p.yaml"), Options{})
	problems, _ := errors.AsType[Problems](err)
	var places []string
	for _, problem := range problems {
		places = append(places, fmt.Sprint(filepath.Base(problem.File), ":", problem.Line, ":", problem.Column))
	}
	if got, want := strings.Join(places, " "), "p.yaml:3:24 p.yaml:3:29 p.yaml:4:23 p.yaml:5:25 bad.txt:2:1"; got != want {
		t.Errorf("got %s, want %s, in\n%v", got, want, err)
	}
	if _, _, err := Load(filepath.Join(dir, "absent"), Options{}); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing policy gives %v", err)
	}
}

func TestRuleLimit(t *testing.T) {
	text := "rules:\n"
	for i := range MaxRules {
		text += fmt.Sprintf("- {name: r%d, match: {port: %[1]d}}\n", i)
	}
	mustParse(t, text)
	_, _, err := Parse("p", []byte(text+"- name: more"), Options{})
	wantError(t, err, "p:258:3: there are 257 rules")
}

func TestPrivateRangesInDenyFiles(t *testing.T) {
	dir := writeFiles(t, map[string]string{"l": "10.0.0.0/8\n192.168.0.0/15\nfe80::1\n192.0.2.0/24\n198.18.0.0/15\n2001:db8::/32\n"})
	policy, warnings, err := Parse("p", []byte("{deny: {file: l}, allow: {file: l}}"), Options{Dir: dir})
	if err != nil {
		t.Fatal(err)
	}
	if want := mustSet("192.169.0.0/16", "192.0.2.0/24", "198.18.0.0/15", "2001:db8::/32"); !policy.Deny.Set().Equal(want) {
		t.Errorf("denied: %v", policy.Deny.Set())
	}
	if policy.Deny.Entries() != 6 || policy.Deny[0].Skipped != 3 || len(warnings) != 1 || !strings.Contains(warnings[0].Message, "10.0.0.0/8") {
		t.Errorf("got %+v with %v", policy.Deny, warnings)
	}
	private := netip.MustParseAddr("10.1.2.3")
	if source, found, _ := policy.Allow.Find(private); source.File != filepath.Join(dir, "l") || found.String() != "10.0.0.0/8" {
		t.Errorf("allow holds %v in %q", found, source.File)
	}
	for _, text := range []string{"deny: {file: l, keep_private: true}", "deny: 10.0.0.0/8"} {
		policy, warnings, err := Parse("p", []byte(text), Options{Dir: dir})
		if err != nil || len(warnings) > 0 || !policy.Deny.Contains(private) || !mustParse(t, string(policy.Format())).Equal(policy) {
			t.Errorf("%s: %v, %v", text, warnings, err)
		}
	}
}

func TestWarnings(t *testing.T) {
	after := func(matches ...string) (text string) {
		for i, match := range matches {
			text += fmt.Sprintf("\n- {name: r%d, match: {%s}}", i, match)
		}
		return "rules:" + text
	}
	for text, want := range map[string]string{
		after("protocol: tcp", "syn: true"):                           `p:3:3: rule "r1" can never match: all its packets go to rule "r0" first`,
		after("port: 1-5", "port: 9", "port: 6-8", "port: 4-7"):       `go to rule "r0" or rule "r2" first`,
		after("syn: true", "syn: false", "protocol: udp"):             `go to rule "r1" first`,
		after("from: 0.0.0.0/0", "to: 192.0.2.1"):                     "can never match",
		after("fragment: true", "fragment: false", ""):                "", // frames that are not IP remain
		after("port: 0-65535", "protocol: icmp"):                      "",
		after("syn: true", "protocol: tcp"):                           "",
		after("port: 1, source_port: 1", "port: 1"):                   "",
		"allow: 192.0.2.0/24\n" + after("from: 192.0.2.8"):            "go to allow first",
		"allow: 1.0.0.0\ndeny: 1.0.0.1\n" + after("from: 1.0.0.0/31"): "go to allow or deny first",
		"deny: 192.0.2.7/24":                                          "stands for all of 192.0.2.0/24",

		rule("per_source: {rate: 1/s}, ban: {after: 1s, for: 1h}"):                   "forges",
		rule("per_source: {rate: 10/s}, total: {rate: 9/s}"):                         "below its per_source",
		rule("per_source: {rate: 9/s, ipv4_prefix: 16}, per_subnet: {rate: 9/s}"):    "longer prefix",
		rule("total: {rate: 100/s, burst: 1}"):                                       "too small to share",
		rule("total: {bandwidth: 1MB/s, bandwidth_burst: 2kB}"):                      "jumbo",
		rule("total: {bandwidth: 1MB/s}, cost: 2"):                                   "cost counts against a rate",
		rule("observe: true"):                                                        "changes nothing",
		rule("match: {protocol: udp}, total: {rate: 9/s}, established: {rate: 9/s}"): "matches no TCP",
		BuiltinText: "",
	} {
		_, warnings, err := Parse("p", []byte(text), Options{})
		if got := fmt.Sprint(warnings); err != nil || !strings.Contains(got, want) || len(warnings) != min(len(want), 1) {
			t.Errorf("%s\ngot %s, %v; want %q", text, got, err, want)
		}
	}
}

func TestExamplesLoadWithoutWarnings(t *testing.T) {
	paths, _ := filepath.Glob("../../examples/*.yaml")
	if len(paths) < 4 {
		t.Fatalf("found only %v", paths)
	}
	for _, path := range paths {
		policy, warnings, err := Load(path, Options{})
		if err != nil || len(warnings) > 0 {
			t.Fatalf("%s: %v, %v", path, warnings, err)
		}
		if !mustParse(t, string(policy.Format())).Equal(policy) {
			t.Errorf("%s changes when it is formatted", path)
		}
	}
}

func TestManualExamplesParse(t *testing.T) {
	manual, err := os.ReadFile("../../docs/policy.md")
	if err != nil {
		t.Fatal(err)
	}
	dir := writeFiles(t, map[string]string{
		"cdn.txt": "192.0.2.200", "drop.txt": "203.0.113.1", "aws-ip-ranges.json": `[{"ip_prefix":"198.18.0.0/24","service":"CLOUDFRONT"}]`,
	})
	builtinShown := false
	for _, block := range regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllSubmatch(manual, -1) {
		policy, _, err := Parse("block", block[1], Options{Dir: dir})
		if err != nil {
			t.Errorf("%v\nin:\n%s", err, block[1])
		}
		builtinShown = builtinShown || Builtin().Equal(policy)
	}
	if !builtinShown {
		t.Error("the manual does not show the built-in policy")
	}
}
