// Command testreport condenses the output of go test -json to failures, skips and a count.
//
// When CI=true a skipped test is a failure, unless its message starts with "no samples".
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
)

// event is a line of go doc test2json.
type event struct{ Action, Package, Test, Output string }

var (
	noSamples      = regexp.MustCompile(`(?m)\.go:\d+: no samples`)
	packageSummary = regexp.MustCompile(`(?m)^ok .*\n`)
)

func main() {
	if err := report(os.Stdin, os.Stdout, os.Getenv("CI") == "true"); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func report(in io.Reader, out io.Writer, strict bool) error {
	type name struct{ pkg, test string }
	output := map[name]string{}
	counts := map[string]int{}
	broken := false
	for events := json.NewDecoder(in); events.More(); {
		var e event
		if err := events.Decode(&e); err != nil {
			return fmt.Errorf("read go test's output: %w", err)
		}
		key := name{e.Package, e.Test}
		switch e.Action {
		case "build-output":
			fmt.Fprint(out, e.Output)
		case "output":
			output[key] += e.Output
		case "pass", "fail", "skip":
			text := output[key]
			delete(output, key)
			if e.Action == "pass" {
				text = packageSummary.FindString(text)
			}
			if e.Test != "" {
				if e.Action == "skip" && strict && !noSamples.MatchString(text) {
					e.Action, text = "fail", text+"    a skipped test is a failure in CI\n"
				}
				counts[e.Action]++
			}
			broken = broken || e.Action == "fail"
			fmt.Fprint(out, text)
		}
	}
	for _, text := range output { // of tests that never ended, as after a timeout
		fmt.Fprint(out, text)
	}
	fmt.Fprintf(out, "%d passed, %d failed, %d skipped\n", counts["pass"], counts["fail"], counts["skip"])
	if broken {
		return errors.New("tests failed")
	}
	return nil
}
