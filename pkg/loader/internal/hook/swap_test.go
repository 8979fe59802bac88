package hook

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cilium/ebpf"

	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
)

func TestSwapMissesNoPacket(t *testing.T) {
	eachMode(t, func(r *rig, mode Mode) {
		r.veths("a")
		r.attach(mode, "a")
		sender, err := r.namespace.NewSender("ap")
		kerneltest.Must(r, err)
		defer sender.Close()
		frame := frameTo(r.link("a").Attrs().HardwareAddr)
		var stop atomic.Bool
		defer stop.Store(true)
		sent := make(chan uint64, 1)
		go func() {
			var total uint64
			for i := 0; i < 5_000_000 && !stop.Load(); i++ {
				n, _ := sender.Send(frame)
				total += uint64(n)
			}
			sent <- total
		}()
		for range 20 {
			clear(r.loaded)
			old := r.hooks()
			kerneltest.Must(r, Swap(old, r.programs))
			if r.hooks()[0].Program == old[0].Program {
				r.Fatal("the program is the same")
			}
		}
		stop.Store(true)
		r.wantTotal(r.counter, <-sent)
	})
}

func TestFailedSwapPutsTheOldProgramsBack(t *testing.T) {
	inNamespace(t, func(r *rig) {
		r.veths("a", "b", "c")
		r.attach(TC, "a")
		r.attach(Native, "b", "c")
		next := newCounter(r)
		err := Swap(r.hooks(), func(v Variant) (*ebpf.Program, error) {
			if len(next.loaded) == 1 {
				r.foreignXDP("c")
			}
			return next.programs(v)
		})
		wantText(t, err, "c: the kernel refuses")
		r.want("a:tc:weir_t", "b:native:weir")
		r.wantChargedOnce("a", "a")
		r.wantChargedOnce("b", "b")
	})
}

func TestAKillInAChangeOfModeIsRepaired(t *testing.T) {
	inNamespace(t, func(r *rig) {
		r.veths("a")
		for _, repair := range []func(){
			func() { r.attach(Auto, "a") },
			func() { kerneltest.Must(r, Swap(r.hooks(), r.programs)) },
		} {
			r.attach(Native, "a")
			_, err := transact(r.programs, func(t *transaction) error {
				return t.place(t.byIndex[r.link("a").Attrs().Index], TC, false)
			})
			kerneltest.Must(r, err)
			r.want("a:native:weir", "a:tc:weir_t")
			repair()
			r.want("a:native:weir")
		}
	})
}

func TestAKilledSwapChangesAllInterfacesOrNone(t *testing.T) {
	const variable = "HOOK_TEST_SWAPPER"
	if os.Getenv(variable) != "" {
		hooks, err := List()
		kerneltest.Must(t, err)
		for range 500 {
			kerneltest.Must(t, Swap(hooks, newCounter(t).programs))
			fmt.Println("swapped")
		}
		return
	}
	inNamespace(t, func(r *rig) {
		for i := range 30 {
			r.veths(fmt.Sprint("a", i))
			r.attach(Native, fmt.Sprint("a", i))
		}
		random, kills := rand.New(rand.NewPCG(1, 2)), 50
		if testing.Short() {
			kills = 3
		}
		for range kills {
			before := r.hooks()[0].Program
			swapper := r.namespace.Command(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
			swapper.Env = append(os.Environ(), variable+"=1")
			output, err := swapper.StdoutPipe()
			kerneltest.Must(t, err)
			kerneltest.Must(t, swapper.Start())
			_, err = output.Read(make([]byte, 1))
			kerneltest.Must(t, err)
			time.Sleep(time.Duration(random.IntN(5000)) * time.Microsecond)
			kerneltest.Must(t, swapper.Process.Kill())
			_ = swapper.Wait()
			hooks := r.hooks()
			mixed := slices.ContainsFunc(hooks, func(h Hook) bool { return h.Program != hooks[0].Program })
			if len(hooks) != 30 || mixed || hooks[0].Program == before {
				t.Fatalf("after a kill: %+v", hooks)
			}
		}
	})
}
