package config

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestParseInterfaces(t *testing.T) {
	const both = "[{eth0 auto} {eth1 tc}] <nil>"
	for text, want := range map[string]string{
		"":                "[] <nil>",
		"eth0\neth1 tc\n": both,
		"\ufeff# uplinks\r\n\r\n  eth0\t\r\neth1\u00a0TC#beside cilium":         both,
		"\xff\xfee\x00t\x00h\x000\x00\n\x00e\x00t\x00h\x001\x00 \x00t\x00c\x00": both,
		"eth0 eth1":                  `interfaces:1: "eth1" is not a mode`,
		"eth0 tc native":             "one interface a line",
		"eth0\n\neth0 tc":            `interfaces:3: "eth0" is listed twice`,
		strings.Repeat("x", 100_000): "interfaces:1: cannot read",
	} {
		if got := fmt.Sprint(parseInterfaces("interfaces", strings.NewReader(text))); !strings.Contains(got, want) {
			t.Errorf("%.40q: got %s, want %s", text, got, want)
		}
	}
}

func FuzzParseInterfaces(f *testing.F) {
	f.Add("# uplinks\neth0\r\neth1 TC # beside cilium\n")
	f.Fuzz(func(t *testing.T, text string) {
		interfaces, err := parseInterfaces("interfaces", strings.NewReader(text))
		if err != nil {
			return
		}
		var clean strings.Builder
		for _, entry := range interfaces {
			fmt.Fprintf(&clean, " %s %s\n", entry.Name, entry.Mode)
		}
		if again, err := parseInterfaces("interfaces", strings.NewReader(clean.String())); err != nil || !slices.Equal(again, interfaces) {
			t.Errorf("%q read as %v, and its clean form as %v (%v)", text, interfaces, again, err)
		}
	})
}
