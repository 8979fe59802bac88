package loader_test

import (
	"flag"
	"fmt"
	"log"
	"os"
	"testing"
	"time"

	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

func TestMain(m *testing.M) {
	flag.StringVar(loader.SimulationSecret, "secret", *loader.SimulationSecret, "seeds the hashes of simulations; random if empty")
	if os.Geteuid() != 0 {
		_ = flag.Set("test.skip", "^Example") // an example cannot skip itself
	}
	m.Run()
}

// A simulator needs root but no interface. The program in examples/embed attaches to one.
func ExampleSimulator() {
	oneASecond, err := policy.FromRate("1/s", "2")
	if err != nil {
		log.Fatal(err)
	}
	simulator, err := loader.NewSimulator(loader.Config{Policy: oneASecond})
	if err != nil {
		log.Fatal(err)
	}
	defer simulator.Close()

	udp := []byte{
		0x45, 0, 0, 28, 0, 0, 0, 0, 64, 17, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2, // from 192.0.2.1
		0xc0, 0, 0, 53, 0, 8, 0, 0,
	}
	for _, at := range []time.Duration{0, 0, 0, time.Second} {
		judged, err := simulator.Run(nil, loader.Packet{Time: at, Data: udp, RawIP: true})
		if err != nil {
			log.Panic(err)
		}
		fmt.Println(at, judged[0].Verdict, judged[0].Reason)
	}
	// Output:
	// 0s passed within_limit
	// 0s passed within_limit
	// 0s dropped source_rate
	// 1s passed within_limit
}
