package fleet

import (
	"math"
	"math/rand/v2"
	"net/netip"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weir-xdp/weir/internal/fleet/fleettest"
	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
	"github.com/weir-xdp/weir/pkg/stats"
)

// simulation runs many hosts' loops against a real store and the real data path, on a clock of its
// own. One data path stands for all the hosts: source s on host h is the address 10.h.s.s.
type simulation struct {
	tb     testing.TB
	random *rand.Rand
	redis  *fleettest.Redis
	store  conn
	kernel *loader.Simulator
	real   *loader.FleetBuckets
	hosts  []*simulatedHost

	interval  time.Duration // between one host's exchanges
	now       time.Duration
	storeStep time.Duration // added to the store's wall clock
	flows     []*flow
	queue     []loader.Packet
	senders   []int // of each packet in the queue
	frames    map[netip.Addr][]byte

	sent, passed map[int]int // by source
}

// flow is evenly paced packets from a source to a host.
type flow struct {
	source, host int
	rate         float64
	from, until  time.Duration
	owed         float64
}

type simulatedHost struct {
	*sharer

	world  *simulation
	number int
	next   time.Duration
	step   time.Duration // added to its wall clock
	usage  map[loader.FleetSource]time.Duration
}

func fleetConfig(tb testing.TB, limit string) loader.Config {
	tb.Helper()
	p, _, err := policy.Parse("policy", []byte("rules: [{name: r, scope: fleet, per_source: "+limit+"}]"), policy.Options{})
	kerneltest.Must(tb, err)
	return loader.Config{Policy: p}
}

func newSimulation(tb testing.TB, limit string) *simulation {
	tb.Helper()
	s := &simulation{tb: tb, interval: tick, redis: fleettest.StartRedis(tb), frames: map[netip.Addr][]byte{}}
	var err error
	s.kernel, err = loader.NewSimulator(fleetConfig(tb, limit))
	kerneltest.Must(tb, err)
	tb.Cleanup(s.kernel.Close)
	s.real, err = s.kernel.FleetBuckets()
	kerneltest.Must(tb, err)
	kerneltest.Must(tb, s.real.Lease(1000*time.Hour))
	target, err := ParseTarget(Options{URL: "unix://" + s.redis.Socket, Name: "test"})
	kerneltest.Must(tb, err)
	client, err := Dial(tb.Context(), target)
	kerneltest.Must(tb, err)
	tb.Cleanup(client.Close)
	s.store = client.bans.store
	return s
}

// restart begins again with full buckets, an empty store, and hosts that have found each other.
func (s *simulation) restart(hosts int, seed uint64) {
	s.redis.Do("FLUSHALL")
	s.now += time.Hour
	s.random, s.hosts, s.flows = rand.New(rand.NewPCG(seed, 0)), nil, nil
	for number := range hosts {
		h := &simulatedHost{
			sharer: newSharer(s, "test", strconv.Itoa(number)), world: s, number: number,
			next: s.now + time.Duration(s.random.Int64N(int64(s.interval))), usage: map[loader.FleetSource]time.Duration{},
		}
		h.use(h, s.real.Meters)
		s.hosts = append(s.hosts, h)
	}
	s.run(3 * s.interval)
}

// eval gives the script the simulation's clock in place of the store's.
func (s *simulation) eval(script string, args ...[]byte) ([][]byte, error) {
	const readClock = "redis.call('TIME')"
	if strings.Count(script, readClock) != 1 {
		s.tb.Fatal("the script must read the clock once")
	}
	now := strconv.AppendFloat(nil, 1.8e9+(s.now+s.storeStep).Seconds(), 'f', 6, 64)
	return s.store.eval(strings.Replace(script, readClock, "{table.remove(ARGV), 0}", 1), append(args, now)...)
}

func (s *simulation) close() {}

func onHost(key loader.FleetSource, host int) loader.FleetSource {
	bytes := key.Prefix.Addr().As4()
	bytes[1] = byte(host)
	key.Prefix = netip.PrefixFrom(netip.AddrFrom4(bytes), 32)
	return key
}

func (h *simulatedHost) Drain(visit func(loader.FleetSource, time.Duration)) error {
	err := h.world.real.Drain(func(key loader.FleetSource, used time.Duration) {
		if host := int(key.Prefix.Addr().As4()[1]); host < len(h.world.hosts) {
			h.world.hosts[host].usage[onHost(key, 0)] += used
		}
	})
	for key, used := range h.usage {
		visit(key, used)
	}
	clear(h.usage)
	return err
}

func (h *simulatedHost) Withhold(withholdings []loader.Withholding) error {
	for i := range withholdings {
		withholdings[i].FleetSource = onHost(withholdings[i].FleetSource, h.number)
	}
	return h.world.real.Withhold(withholdings)
}

// offer adds a flow from the source to each of the first hosts, at its rate, for a length of time from now.
func (s *simulation) offer(source int, length time.Duration, rates ...float64) {
	for host, rate := range rates {
		s.flows = append(s.flows, &flow{source, host, rate, s.now, s.now + length, s.random.Float64()})
	}
}

func (s *simulation) send(source, host, packets int) {
	addr := netip.AddrFrom4([4]byte{10, byte(host), byte(source >> 8), byte(source)})
	if s.frames[addr] == nil {
		s.frames[addr] = frame.Spec{Src: addr, Dst: netip.MustParseAddr("192.0.2.1")}.Bytes()
	}
	for range packets {
		s.queue, s.senders = append(s.queue, loader.Packet{Time: s.now, Data: s.frames[addr]}), append(s.senders, source)
	}
}

func (s *simulation) judge() {
	const clockSetter = math.MaxUint8 // the data path's clock moves only with packets
	s.send(0, clockSetter, 1)
	judgements, err := s.kernel.Run(nil, s.queue...)
	kerneltest.Must(s.tb, err)
	for i, judgement := range judgements[:len(judgements)-1] {
		if s.sent[s.senders[i]]++; judgement.Verdict == stats.Passed {
			s.passed[s.senders[i]]++
		}
	}
	s.queue, s.senders = s.queue[:0], s.senders[:0]
}

// run moves the clock on. Afterwards sent and passed count this stretch alone.
func (s *simulation) run(length time.Duration) {
	const step, jitter = time.Millisecond, 10 * time.Millisecond
	s.sent, s.passed = map[int]int{}, map[int]int{}
	for end := s.now + length; s.now < end; s.now += step {
		for _, f := range s.flows {
			if f.from > s.now || s.now >= f.until {
				continue
			}
			if f.owed += f.rate * step.Seconds(); f.owed >= 1 {
				s.send(f.source, f.host, int(f.owed))
				f.owed -= math.Floor(f.owed)
			}
		}
		for _, h := range s.hosts {
			if h.next <= s.now {
				s.judge()
				_, err := h.exchange(time.Unix(1.8e9, 0).Add(s.now + h.step))
				kerneltest.Must(s.tb, err)
				h.next += s.interval - jitter/2 + time.Duration(s.random.Int64N(int64(jitter)))
			}
		}
	}
	s.judge()
}

// share runs for a length of time, and returns what a source got as a multiple of its limit.
func (s *simulation) share(source int, length time.Duration) float64 {
	s.run(length)
	return float64(s.passed[source]) / length.Seconds() / s.real.Meters[0].Rate
}
