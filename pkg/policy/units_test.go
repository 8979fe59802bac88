package policy

import (
	"math/rand/v2"
	"strings"
	"testing"
	"time"
)

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got error %v, want one with %q", err, part)
		}
	}
}

func checkParser[T comparable](t *testing.T, parse func(string) (T, error), good map[string]T, bad map[string]string) {
	t.Helper()
	for text, want := range good {
		if got, err := parse(text); err != nil || got != want {
			t.Errorf("%q: got %v, %v; want %v", text, got, err, want)
		}
	}
	for text, want := range bad {
		_, err := parse(text)
		wantError(t, err, want)
	}
}

func TestParseRate(t *testing.T) {
	checkParser(t, ParseRate, map[string]Rate{
		"100/s": {100, time.Second}, "30/min": {30, time.Minute}, "5/10s": {5, 10 * time.Second}, "0.5/s": {1, 2 * time.Second},
		"50k/s": {50e3, time.Second}, "1000pps": {1000, time.Second}, " 1.5K / S ": {1500, time.Second}, "2 MPPS": {2e6, time.Second},
		"1/hour": {1, time.Hour}, "100M/s": {100e6, time.Second}, "24/day": {24, day}, "010 packets/second": {10, time.Second},
	}, map[string]string{
		"100": "write 100/s or 100/min", "0/s": "pass nothing", "23/day": "too low", "100000001/s": "too high", "-1/s": "cannot be read",
		"1,000/s": "separator", "10Mbit/s": "is a bandwidth", "5/0s": "period", "5/10": "period", "": "cannot be read",
		"1.000000000000001/s": "too many digits",
	})
}

func TestParseBandwidth(t *testing.T) {
	checkParser(t, ParseBandwidth, map[string]Rate{
		"100Mbit/s": {12.5e6, time.Second}, "100 MBIT/S": {12.5e6, time.Second}, "4MB/s": {4e6, time.Second}, "1MiB/s": {1 << 20, time.Second},
		"1kbit/s": {125, time.Second}, "400gbit/s": {50e9, time.Second}, "1001bit/s": {1001, 8 * time.Second}, "3 mbytes/min": {50e3, time.Second},
	}, map[string]string{
		"100mb/s": "write 100Mbit/s or 100MB/s", "100Mb/s": "bits or bytes", "100mbps": "bits or bytes", "100M/s": "bits or bytes",
		"100": "bits or bytes", "100Mbit": "write 100Mbit/s", "999bit/s": "too low", "401Gbit/s": "too high", "5 furlongs/s": "unknown unit",
	})
}

func TestParseAmounts(t *testing.T) {
	checkParser(t, ParseCount, map[string]uint64{"1": 1, "10k": 10e3, "1.5M": 1.5e6},
		map[string]string{"0": "1 or more", "1.5": "whole", "99999999999T": "too large", "4MB": "cannot be read"})
	checkParser(t, ParseSize, map[string]uint64{"4MB": 4e6, "64KiB": 65536, "32Mbit": 4e6, "1514 bytes": 1514},
		map[string]string{"4mb": "bits or bytes", "4000": "bits or bytes", "4MB/s": "is a rate"})
	checkParser(t, ParseDuration, map[string]time.Duration{"10m": 10 * time.Minute, "1H 30m": 90 * time.Minute, "7d": 7 * day, "1.5 seconds": 1500 * time.Millisecond},
		map[string]string{"10": "no unit", "0s": "too short", "-1s": "cannot be read", "999y": "too long", "": "cannot be read"})
}

func TestUnitsParseBack(t *testing.T) {
	random := rand.New(rand.NewPCG(4, 4))
	for range 1000 {
		count := 1 + random.Uint64N(5000)*[]uint64{1, 100, 1024, 1e6}[random.IntN(4)] - random.Uint64N(2)
		count = max(count, 1)
		span := time.Duration(1+random.IntN(59)) * []time.Duration{time.Millisecond, time.Second, time.Minute}[random.IntN(3)]
		rate := Rate{1 + count%100e3, span}
		checkParser(t, ParseCount, map[string]uint64{FormatCount(count): count}, nil)
		checkParser(t, ParseSize, map[string]uint64{FormatSize(count): count}, nil)
		checkParser(t, ParseDuration, map[string]time.Duration{FormatDuration(span): span}, nil)
		checkParser(t, ParseRate, map[string]Rate{rate.String(): rate}, nil)
		bandwidth := Rate{500e3 + count%40e6, span}
		if got, err := ParseBandwidth(bandwidth.Bandwidth()); err != nil || got.compare(bandwidth) != 0 {
			t.Errorf("%s: got %v, %v", bandwidth.Bandwidth(), got, err)
		}
	}
}

func TestFromRate(t *testing.T) {
	for _, c := range [][3]string{{"1000/s", "", "1000"}, {"1/min", "", "1"}, {"5/10s", "2k", "2000"}} {
		got, err := FromRate(c[0], c[1])
		want := mustParse(t, "rules: [{name: all, per_source: {rate: "+c[0]+", burst: "+c[2]+"}}]")
		if err != nil || !got.Equal(want) {
			t.Errorf("%v: got %v, %v", c, got, err)
		}
	}
	_, err := FromRate("1/hour", "20k")
	wantError(t, err, "2 years", "17520")
	_, err = FromRate("1/s", "0")
	wantError(t, err, `burst "0"`)
}
