// Command embed shows weir's Go API. It protects an interface for two seconds, bans one address,
// prints what each rule did, and detaches.
//
//	sudo go run ./examples/embed IFACE
package main

import (
	"errors"
	"fmt"
	"log"
	"net/netip"
	"os"
	"time"

	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatal("usage: embed IFACE")
	}
	if err := protect(os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func protect(iface string) error {
	editor, err := loader.Edit()
	if err != nil {
		return err
	}
	defer editor.Close()
	// A namespace has one limiter, and attaching would replace its policy on every interface.
	if _, err := editor.Running(); !errors.Is(err, loader.ErrNotAttached) {
		return errors.Join(err, errors.New("weir is already attached here; this example leaves it alone"))
	}

	ban := loader.Ban{Prefix: netip.MustParsePrefix("203.0.113.66/32"), Until: time.Now().Add(time.Hour), Reason: "example"}
	notes, err := editor.Attach([]string{iface}, loader.Auto, loader.Config{Policy: policy.Builtin(), Origin: "embed"}, ban)
	if err != nil {
		return err
	}
	for _, note := range notes {
		log.Print(note)
	}

	time.Sleep(2 * time.Second)
	reportErr := report()
	_, err = editor.Detach(iface)
	return errors.Join(reportErr, err)
}

// report needs no editor, so any process could do it.
func report() error {
	limiter, err := loader.Open()
	if err != nil {
		return err
	}
	defer limiter.Close()
	counters, err := limiter.Counters()
	for _, rule := range counters.Rules {
		if rule.Passed.Packets+rule.Dropped.Packets > 0 {
			fmt.Printf("%s: %d passed, %d dropped\n", rule.Name, rule.Passed.Packets, rule.Dropped.Packets)
		}
	}
	return err
}
