package loader

import (
	"bytes"
	"testing"

	"github.com/cilium/ebpf/btf"

	"github.com/weir-xdp/weir/pkg/loader/internal/compile"
	"github.com/weir-xdp/weir/pkg/policy"
)

var SimulationSecret = &simulationSecret

func TestEachRealLimiterHasItsOwnSecret(t *testing.T) {
	secret := func() []byte {
		host, err := describeHost(btf.NewCache())
		if err != nil {
			t.Fatal(err)
		}
		return compile.Compile(&policy.Policy{}, false, host, nil).Layout.Secret
	}
	if first := secret(); len(first) < 16 || bytes.Equal(first, secret()) {
		t.Errorf("the secret %q could be guessed", first)
	}
}
