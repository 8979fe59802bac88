package loader

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/cilium/ebpf"

	"github.com/weir-xdp/weir/internal/xdp"
	"github.com/weir-xdp/weir/pkg/loader/internal/hook"
)

// batchRunner is a program that is run, not attached, on requests in memory that it shares with Go.
// It works on a limiter's own maps and constants, so Go never repeats the data path's arithmetic.
type batchRunner[Request any] struct {
	requests []Request
	program  *ebpf.Program
	own      mapSet
	unmap    func()
	packet   []byte
}

type querier = batchRunner[xdp.WeirQuery]

func newBatchRunner[Request any](spec *ebpf.CollectionSpec, program, requests string, size int, state mapSet) (_ *batchRunner[Request], err error) {
	r := &batchRunner[Request]{own: mapSet{}, packet: make([]byte, xdp.WeirConstantsRECORD_BYTES)}
	defer func() {
		if err != nil {
			r.close()
		}
	}()
	if err := r.own.create(spec.Maps[requests], size); err != nil {
		return nil, err
	}
	if err := r.own.create(spec.Maps[mapBatch], 0); err != nil {
		return nil, err
	}
	if err := r.own.createConstant(mapHook, hookSettings(hook.Variant{})); err != nil {
		return nil, err
	}
	if r.requests, r.unmap, err = mapArray[Request](r.own[requests]); err != nil {
		return nil, err
	}
	programSpec := spec.Programs[program].Copy()
	programSpec.Name = "run_" + strings.TrimPrefix(program, "weir_")
	r.program, err = loadProgram(programSpec, nil, r.own, state)
	return r, err
}

// run answers the first count requests, at a time on the kernel's clock or, given 0, now.
func (r *batchRunner[Request]) run(count int, at time.Duration) error {
	err := r.own[mapBatch].Put(uint32(0), &xdp.WeirBatch{Time: uint64(at), Count: uint32(count)})
	if err == nil {
		// One run is never interrupted and so never repeated, unlike a repeat count.
		_, err = r.program.Run(&ebpf.RunOptions{Data: r.packet})
	}
	if err != nil {
		return fmt.Errorf("run the data path: %w", err)
	}
	return nil
}

func (r *batchRunner[Request]) close() {
	if r == nil {
		return
	}
	if r.unmap != nil {
		r.unmap()
	}
	_ = r.program.Close()
	r.own.close()
}

// query answers queries in place.
func (l *Limiter) query(queries []xdp.WeirQuery) error {
	const batchSize = 1024
	if l.querier == nil {
		spec, err := xdp.LoadWeir()
		if err != nil {
			return err
		}
		if l.querier, err = newBatchRunner[xdp.WeirQuery](spec, xdp.WeirProgWeirQuery, xdp.WeirMapQueries, batchSize, l.maps); err != nil {
			return err
		}
	}
	for batch := range slices.Chunk(queries, batchSize) {
		copy(l.querier.requests, batch)
		if err := l.querier.run(len(batch), l.simulatedTime); err != nil {
			return err
		}
		copy(batch, l.querier.requests)
	}
	return nil
}
