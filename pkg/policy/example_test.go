package policy_test

import (
	"fmt"

	"github.com/weir-xdp/weir/pkg/policy"
)

func ExampleParse() {
	text := `
deny: [203.0.113.0/24]
rules:
  - name: dns
    match: {protocol: udp, port: 53}
    per_source: {rate: 200/s, burst: 400}
    total: {rate: 200k/s}
`
	parsed, _, err := policy.Parse("policy.yaml", []byte(text), policy.Options{})
	if err != nil {
		fmt.Println(err)
		return
	}
	fmt.Print(parsed.Explain())
	// Output:
	// Deny: packets from these sources are dropped.
	//   203.0.113.0/24
	// Rule 1, dns: UDP packets to port 53.
	//   Each source (IPv4 /32, IPv6 /64) may send 200/s with a burst of 400 packets.
	//   All sources together may send 200k/s with a burst of 200k packets; when that runs out, regulars go first.
	// All other packets pass.
}

func ExampleParse_mistakes() {
	text := "rules: [{name: dns, per_source: {rate: 100, brust: 5}}]"
	_, _, err := policy.Parse("policy.yaml", []byte(text), policy.Options{})
	fmt.Println(err)
	// Output:
	// policy.yaml:1:40: rate "100" has no unit; write 100/s or 100/min
	// policy.yaml:1:45: unknown key "brust" in per_source; did you mean "burst"?
}
