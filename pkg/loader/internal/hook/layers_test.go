package hook

import (
	"errors"
	"fmt"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
)

func TestBridgeAndPortsChargeOnceInAnyOrder(t *testing.T) {
	for _, order := range [][][]string{{{"br", "a", "b"}}, {{"br"}, {"a", "b"}}, {{"a"}, {"b"}, {"br"}}} {
		inNamespace(t, func(r *rig) {
			r.bridge("a", "b")
			var notes []string
			for _, names := range order {
				notes = r.attach(Auto, names...)
			}
			wantText(t, notes, "br: standing by", "a, b")
			kerneltest.Must(r, Swap(r.hooks(), r.programs))
			r.want("a:native:weir", "b:native:weir", "br:tc:weir_ts")
			wantText(t, r.hooks("br")[0].CoveredBy, "[a b]")
			r.wantChargedOnce("a", "br")

			kerneltest.Must(r, Detach(r.hooks("a", "b"), r.programs))
			r.want("br:tc:weir_t")
			r.wantChargedOnce("a", "br")
		})
	}
}

func TestPartialCoverIsRefused(t *testing.T) {
	inNamespace(t, func(r *rig) {
		r.bridge("a", "b")
		r.attach(TC, "br")
		_, err := Attach([]string{"a"}, Auto, r.programs)
		wantText(t, err, "run: weir attach a b")
		r.want("br:tc:weir_t")

		r.attach(Auto, "a", "b")
		err = Detach(r.hooks("a"), r.programs)
		if !errors.Is(err, ErrPartialCover) {
			t.Fatalf("got %v", err)
		}
		wantText(t, err, "weir detach a b, or: weir detach a br")
		kerneltest.Must(r, Detach(r.hooks("a", "br"), nil))
		r.want("b:native:weir")
	})
}

func TestANewPortIsReportedAndClosedByTheNextSwap(t *testing.T) {
	inNamespace(t, func(r *rig) {
		r.bridge("a")
		r.attach(Auto, "br", "a")
		r.veths("b")
		r.enslave("br", "b")
		wantText(t, r.hooks("br")[0].Warning(), "not protected", "weir attach b")
		kerneltest.Must(r, Swap(r.hooks(), r.programs))
		r.wantChargedOnce("b", "br")
		wantText(t, r.hooks("br")[0].Warning(), "already charged", "weir attach br b")
		r.attach(Auto, "br", "b")
		r.wantChargedOnce("a", "br")
		if warning := r.hooks("br")[0].Warning(); warning != "" {
			t.Error(warning)
		}
	})
}

func TestCoverReachesThroughAnUnprotectedLayer(t *testing.T) {
	inNamespace(t, func(r *rig) {
		r.bridge("a")
		r.add(&netlink.Macvlan{LinkAttrs: r.above("mv", "br")})
		r.attach(Generic, "mv")
		r.wantChargedOnce("a", "mv")
		r.attach(Generic, "a")
		r.want("a:generic:weir", "mv:tc:weir_ts")
		r.wantChargedOnce("a", "mv")
		kerneltest.Must(r, Detach(r.hooks(), nil))
		r.want()
	})
}

func TestLayersStackedAfterAttaching(t *testing.T) {
	inNamespace(t, func(r *rig) {
		r.bridge()
		r.veths("a")
		r.attach(Generic, "a", "br")
		r.enslave("br", "a")
		kerneltest.Must(r, Swap(r.hooks(), r.programs))
		r.want("a:generic:weir", "br:tc:weir_ts")
		r.wantChargedOnce("a", "br")
	})
}

func TestAutoDoesNotPinAnotherToolsProgramBelow(t *testing.T) {
	inNamespace(t, func(r *rig) {
		r.bridge("a")
		r.foreignXDP("a")
		wantText(t, r.attach(Auto, "br"), "on a", "tc mode")
		r.foreignXDP("a") // its owner can still update it
	})
}

func BenchmarkListAmong2000Veths(b *testing.B) {
	kerneltest.Require(b)
	kerneltest.Must(b, kerneltest.Namespace(b).Do(func() error {
		for i := range 1000 {
			veth := netlink.NewVeth(named(fmt.Sprint("a", i)))
			veth.PeerName = fmt.Sprint("b", i)
			kerneltest.Must(b, netlink.LinkAdd(veth))
		}
		for b.Loop() {
			_, err := List()
			kerneltest.Must(b, err)
		}
		return nil
	}))
}
