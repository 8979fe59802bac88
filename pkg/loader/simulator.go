package loader

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/weir-xdp/weir/internal/xdp"
	"github.com/weir-xdp/weir/pkg/stats"
)

// Connection is what a socket or conntrack lookup would say of a simulated packet.
type Connection uint8

// The answers of a connection lookup.
const (
	NoConnection   = Connection(xdp.WeirConnectionCONNECTION_NONE)
	OpenConnection = Connection(xdp.WeirConnectionCONNECTION_OPEN)  // established TCP that the peer opened
	Reply          = Connection(xdp.WeirConnectionCONNECTION_REPLY) // this host opened it
)

const (
	// SimulatedBytes is how much of a packet a simulation reads.
	SimulatedBytes = int(xdp.WeirConstantsRECORD_BYTES)
	// MaxSimulatedTime is the latest time that a simulated packet may have.
	MaxSimulatedTime = 15 * 365 * 24 * time.Hour

	simulatedBoot   = time.Hour // a time of 0 means "never" to the data path
	simulationBatch = 2048
	leastFrame      = 14 // the kernel runs no program on less
)

// Packet is one simulated packet.
type Packet struct {
	Time       time.Duration // since the simulation began
	Data       []byte        // from the Ethernet header on
	RawIP      bool          // Data starts at the IP header instead
	Length     int           // on the wire, if more than len(Data)
	Connection Connection
}

// Judgement is what became of a packet.
type Judgement struct {
	Rule    string
	Verdict stats.Verdict
	Reason  stats.Reason
}

// Simulator runs the real data path on a clock of the caller's, attached to nothing. Its [Limiter]
// reads it as of the last packet, and is replaced by each Apply.
type Simulator struct {
	*Limiter

	datapath *datapath
	runner   *batchRunner[xdp.WeirRecord]
	names    [xdp.RuleTable]string
	began    time.Time
}

// NewSimulator starts a simulation with empty buckets.
func NewSimulator(config Config) (*Simulator, error) {
	if err := Preflight(); err != nil {
		return nil, err
	}
	s := &Simulator{began: time.Now().Round(0)}
	if err := s.Apply(config); err != nil {
		return nil, err
	}
	return s, nil
}

// Apply changes the policy at the time of the last packet, as [Editor.Apply] does.
func (s *Simulator) Apply(config Config) error {
	now := simulatedBoot
	if s.Limiter != nil {
		now = s.simulatedTime
	}
	d, err := newDatapath(&manifest{Config: config}, s.Limiter, now, nil)
	if err != nil {
		return err
	}
	runner, err := newBatchRunner[xdp.WeirRecord](d.spec, xdp.WeirProgWeirSimulate, xdp.WeirMapRecords, simulationBatch, d.maps)
	if err == nil {
		err = d.takeOver(func() time.Duration { return now }, func() error { return nil })
	}
	if err != nil {
		runner.close()
		d.close()
		return err
	}

	s.Close()
	l := &Limiter{maps: d.maps, manifest: d.manifest, simulatedTime: now}
	l.now = func() instant { return instant{l.simulatedTime, s.began.Add(l.simulatedTime - simulatedBoot)} }
	s.Limiter, s.datapath, s.runner = l, d, runner
	for _, rule := range d.manifest.Layout.Rules {
		s.names[rule.Index] = rule.Name
	}
	return nil
}

// Run judges packets in order, and appends a judgement for each to judgements. A packet dated before
// the one before it is judged at that one's time, since the kernel's clock never steps back.
func (s *Simulator) Run(judgements []Judgement, packets ...Packet) ([]Judgement, error) {
	for batch := range slices.Chunk(packets, simulationBatch) {
		records := s.runner.requests[:len(batch)]
		for i := range batch {
			if batch[i].Time > MaxSimulatedTime {
				return judgements, errors.New("a simulation may last at most 15 years")
			}
			s.simulatedTime = max(s.simulatedTime, simulatedBoot+batch[i].Time)
			fillRecord(&records[i], &batch[i], s.simulatedTime)
		}
		if err := s.runner.run(len(batch), 0); err != nil {
			return judgements, err
		}
		for i := range records {
			outcome := xdp.WeirReason(records[i].Outcome)
			if outcome >= xdp.WeirReasonOUTCOMES {
				return judgements, errors.New("the kernel would not resize a simulated packet")
			}
			verdict, reason := decode(outcome)
			judgements = append(judgements, Judgement{s.names[records[i].Rule], verdict, reason})
		}
	}
	return judgements, nil
}

func fillRecord(record *xdp.WeirRecord, packet *Packet, now time.Duration) {
	kept := copy(record.Data[:], packet.Data)
	if kept < leastFrame {
		clear(record.Data[kept:leastFrame])
	}
	record.Time, record.Kept = uint64(now), uint16(max(kept, leastFrame))
	record.Length = uint32(max(packet.Length, len(packet.Data)))
	record.Connection, record.RawIp = uint8(packet.Connection), flag(packet.RawIP)
}

// Ban adds an operator's bans. The wall clock starts when the simulation is made.
func (s *Simulator) Ban(bans ...Ban) error { return addBans(s.maps, s.now(), bans) }

// Unban is [Editor.Unban] for the simulation.
func (s *Simulator) Unban(prefixes ...netip.Prefix) ([]bool, error) { return s.unban(prefixes) }

// Close frees the simulation.
func (s *Simulator) Close() {
	if s.Limiter != nil {
		s.runner.close()
		s.Limiter.Close()
		s.datapath.close()
	}
}
