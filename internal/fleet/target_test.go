package fleet

import (
	"strings"
	"testing"
	"time"
)

func TestParseTarget(t *testing.T) {
	for text, want := range map[string]string{
		"redis://store":               "redis://store:6379",
		"REDIS://store:7000/\r\n":     "redis://store:7000",
		"rediss://me:secret@[::1]/3":  "rediss://[::1]:6379/3",
		"redis://secret@store?db=2":   "redis://store:6379/2",
		"unix:///run/redis.sock?db=1": "unix:///run/redis.sock?db=1",
		"unix://:secret@/run/r.sock":  "unix:///run/r.sock",

		"": "", "store:6379": "", "http://store": "", "redis://": "", "redis://store:99999": "", "redis://store/-1": "",
		"redis://store/1?db=2": "", "redis://store?password=secret": "", "unix://run/redis.sock": "",
		"redis://:secret/x@store": "", "redis://me:1#secret@store": "", "redis://me:1?secret@store": "", "redis://:secret%@store": "",
	} {
		target, err := ParseTarget(Options{URL: text, Name: "default"})
		switch {
		case err != nil && (want != "" || strings.Contains(err.Error(), "secret")):
			t.Errorf("%q: %v", text, err)
		case err == nil && target.String() != want:
			t.Errorf("%q reads as %s, want %q", text, target, want)
		}
	}
	for _, options := range []Options{
		{URL: "redis://store", Name: "a:b"},
		{URL: "redis://store", Name: "*"},
		{URL: "redis://store", Name: "a", CAFile: "ca.pem"},
		{URL: "rediss://store", Name: "a", CertFile: "cert.pem"},
	} {
		if _, err := ParseTarget(options); err == nil {
			t.Errorf("%+v was accepted", options)
		}
	}
}

func FuzzParseTarget(f *testing.F) {
	f.Add("rediss://me:secret@[::1]:1/3")
	f.Add("redis://store?db=1")
	f.Fuzz(func(t *testing.T, text string) {
		target, err := ParseTarget(Options{URL: text, Name: "default"})
		if err == nil && target.network == "tcp" && strings.Contains(target.String(), "@") {
			t.Errorf("%q shows its login as %s", text, target)
		}
	})
}

func FuzzDecodeBan(f *testing.F) {
	f.Add("203.0.113.0/24", "-1", []byte(`{"reason":"x"}`))
	f.Add("2001:db8::/32", "9223372036854775807", []byte(`{"reason":""}`))
	f.Add("203.0.113.1/32", "-2", []byte(nil))
	f.Fuzz(func(t *testing.T, name, pttl string, value []byte) {
		now := time.Now()
		change, ok := decodeBan(name, pttl, value, now)
		if !ok {
			return
		}
		if change.prefix.Masked().String() != name || !change.end.IsZero() && change.end.Before(now) ||
			change.Reason != nil && (!Owns(change.marked()) || len(*change.Reason) > MaxReason) {
			t.Errorf("%q %q %q reads as %+v", name, pttl, value, change)
		}
	})
}
