// Command weir limits the rate of packets from each source, at the network card.
package main

import (
	"os"

	"github.com/weir-xdp/weir/internal/cli"
)

func main() {
	os.Exit(cli.Main(os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}
