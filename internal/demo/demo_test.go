package demo_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/demo"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
)

type row struct{ sent, through, served, asked float64 }

var rowPattern = regexp.MustCompile(`(?m) (\d+) +(\d+) +[\d.]+% #* +(\d+) of (\d+)$`)

func parseRows(t *testing.T, output string) []row {
	var rows []row
	for _, match := range rowPattern.FindAllStringSubmatch(strings.ReplaceAll(output, ",", ""), -1) {
		var r row
		for i, field := range []*float64{&r.sent, &r.through, &r.served, &r.asked} {
			var err error
			if *field, err = strconv.ParseFloat(match[i+1], 64); err != nil {
				t.Fatal(err)
			}
		}
		rows = append(rows, r)
	}
	return rows
}

// held lists the descriptors that would keep a namespace or a BPF object alive.
func held(t *testing.T) []string {
	t.Helper()
	paths, err := filepath.Glob("/proc/self/fd/*")
	if err != nil {
		t.Fatal(err)
	}
	var targets []string
	for _, path := range paths {
		target, _ := os.Readlink(path) // the directory's own descriptor is closed by now
		if regexp.MustCompile(`^(net|socket):|bpf`).MatchString(target) {
			targets = append(targets, target)
		}
	}
	return targets
}

func TestDemoHoldsBothFloodsAndKeepsTheClients(t *testing.T) {
	kerneltest.Require(t)
	t.Setenv("PATH", "") // it needs no other program
	before := held(t)
	var out strings.Builder
	if err := demo.Run(t.Context(), &out); err != nil {
		t.Fatal(err)
	}
	t.Log(out.String())
	if strings.ContainsAny(out.String(), "\r\x1b") {
		t.Error("control characters went to something that is no terminal")
	}
	limits := []float64{0, 1000, 0, 0, 20_000} // packets a second; 0 where the flood must pass
	rows := parseRows(t, out.String())
	if len(rows) != len(limits) {
		t.Fatalf("%d rounds, want %d", len(rows), len(limits))
	}
	for i, r := range rows {
		least, most := r.sent, r.sent
		if limits[i] > 0 {
			least, most = limits[i], limits[i]*3.6 // the burst and 2.5 seconds, with room for a late end
		}
		if r.through < least || r.through > most || r.sent < 100_000 {
			t.Errorf("round %d: %.0f of the flood's %.0f got through, want %.0f to %.0f", i+1, r.through, r.sent, least, most)
		}
		if r.served < 0.999*r.asked || r.asked < 4000 {
			t.Errorf("round %d: the clients got %.0f of %.0f through", i+1, r.served, r.asked)
		}
	}
	if after := held(t); len(after) > len(before) {
		t.Errorf("held %v before and %v after", before, after)
	}
}

func TestInterruptedDemoLeavesNothing(t *testing.T) {
	kerneltest.Require(t)
	before := held(t)
	ctx, cancel := context.WithTimeout(t.Context(), 4*time.Second) // in the first round with weir
	defer cancel()
	var out strings.Builder
	if err := demo.Run(ctx, &out); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("returned %v", err)
	}
	if rows := parseRows(t, out.String()); len(rows) > 1 {
		t.Errorf("went on to print:\n%s", &out)
	}
	if after := held(t); len(after) > len(before) {
		t.Errorf("held %v before and %v after", before, after)
	}
}
