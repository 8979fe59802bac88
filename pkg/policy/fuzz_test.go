package policy

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"
)

func checkPrintable(t *testing.T, text string) {
	t.Helper()
	if flat := strings.ReplaceAll(text, "\n", ""); Printable(flat) != flat {
		t.Errorf("unsafe to print: %q", text)
	}
}

// checkPolicyText holds for any text: messages are safe to print, and a policy survives Format.
func checkPolicyText(t *testing.T, text string) (accepted bool) {
	t.Helper()
	policy, warnings, err := Parse("p", []byte(text), Options{})
	if checkPrintable(t, fmt.Sprint(warnings, err)); err != nil {
		return false
	}
	checkPrintable(t, policy.Explain()+string(policy.Format()))
	if again := mustParse(t, string(policy.Format())); !again.Equal(policy) {
		t.Errorf("%s\nreads back as\n%s", policy.Format(), again.Format())
	}
	return true
}

func TestRandomPoliciesSurviveFormat(t *testing.T) {
	random := rand.New(rand.NewPCG(7, 7))
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	limit := func(key string) string {
		return key + ": {rate: " + pick("0.3/s", "7/13min", "1234567/s", "2.5M/s", "3/250ms") + pick("", ", burst: 12345") +
			pick("", ", bandwidth: 1001bit/s", ", bandwidth: 1GB/7hours", ", bandwidth: 1.5MiB/s, bandwidth_burst: 3MiB") + "}, "
	}
	for range 300 {
		name := pick("null", "~", "a: b", "#", "\x1b[2J", "日本\u202e", "'\"\\", "0x10", "a\nb", "*a", "\U0001F600", "\x00", "<<") + pick("", "-")
		text := pick("", "allow: ['::', '1::', 0.0.0.0/0]\n", "deny: [1.0.0.3-1.0.0.9, 1.0.0.10]\n") + "rules: [{name: " + strconv.Quote(name) + ", " +
			limit("per_source") + pick("", limit("per_subnet")) + pick("", limit("total")) + pick("", limit("established")) +
			pick("", "cost: 3, ") + pick("", "ban: {after: 1.5s, for: 36h}, ") + "match: {" +
			pick("", "protocol: [icmp, 200], ", "protocol: 58, ", "port: [1, 3-5], syn: true, ") + pick("", "to: ['1::', '::/127'], ") + "}}]"
		if !checkPolicyText(t, text) {
			mustParse(t, text)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(everyKey)
	f.Add(BuiltinText)
	f.Fuzz(func(t *testing.T, text string) {
		if strings.Contains(strings.ToLower(text), "file") || !utf8.ValidString(text) {
			t.Skip("it could name any file on this machine")
		}
		checkPolicyText(t, text)
	})
}

func FuzzReadList(f *testing.F) {
	for _, form := range listForms {
		f.Add(form.text, false)
	}
	f.Add(`[{"a":"b","c":["192.0.2.1"]}]`, true)
	f.Fuzz(func(t *testing.T, text string, selecting bool) {
		var options ListOptions
		if selecting {
			options.Where = map[string]string{"a": "b"}
		}
		_, err := ReadList(strings.NewReader(text), "list", options, func(entry Range) {
			if again, err := ParseEntry(entry.String()); err != nil || again != entry {
				t.Errorf("%v reads back as %v, %v", entry, again, err)
			}
		})
		checkPrintable(t, fmt.Sprint(err))
	})
}

func FuzzUnits(f *testing.F) {
	for _, seed := range []string{"5/10s", "0.5k/min", "100Mbit/s", "1.5MiB/s", "1h30m", "1\vB"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		rate, rateErr := ParseRate(text)
		if rateErr == nil {
			checkParser(t, ParseRate, map[string]Rate{rate.String(): rate}, nil)
		}
		bandwidth, bandwidthErr := ParseBandwidth(text)
		if bandwidthErr == nil {
			checkParser(t, ParseBandwidth, map[string]Rate{bandwidth.Bandwidth(): bandwidth}, nil)
		}
		checkPrintable(t, fmt.Sprint(rateErr, bandwidthErr))
	})
}
