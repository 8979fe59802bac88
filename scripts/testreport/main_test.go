package main

import (
	"fmt"
	"strings"
	"testing"
)

func TestReport(t *testing.T) {
	for _, c := range []struct {
		test, action, message string
		strict, fails, shown  bool
	}{
		{test: "TestA", action: "pass", message: "chatter", strict: true},
		{test: "TestA", action: "fail", message: "wrong", fails: true, shown: true},
		{test: "", action: "fail", message: "panic", fails: true, shown: true},
		{test: "TestA", action: "skip", message: "needs root", shown: true},
		{test: "TestA", action: "skip", message: "needs root", strict: true, fails: true, shown: true},
		{test: "TestA", action: "skip", message: "no samples here", strict: true, shown: true},
	} {
		in := fmt.Sprintf(`{"Action":"output","Package":"p","Test":%[1]q,"Output":"    a_test.go:9: %[2]s\n"}
			{"Action":%[3]q,"Package":"p","Test":%[1]q}`, c.test, c.message, c.action)
		var out strings.Builder
		err := report(strings.NewReader(in), &out, c.strict)
		if (err != nil) != c.fails || strings.Contains(out.String(), c.message) != c.shown {
			t.Errorf("%+v: error %v, output:\n%s", c, err, &out)
		}
	}
}
