package bench

import (
	"context"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/gpu"
)

// granule returns what sizes are rounded down to a multiple of.
func (r *runner) granule(t ibchan.DataType) int {
	block := 16 * max(r.wholeChunks, 1)
	switch {
	case r.model() != nil:
		return r.hidden() * t.Size()
	case r.collective().split:
		return block * r.comm.Size()
	case r.wholeChunks > 0:
		return block
	}
	return t.Size()
}

func (r *runner) shape(t ibchan.DataType, op collectives.Op, size int) shape {
	return shape{typ: t, op: op, bytes: size - size%r.granule(t), group: r.group()}
}

func (r *runner) extent() extent {
	sizes, unit := r.sizes(), r.granule(ibchan.Uint64)
	return extent{bytes: (max(sizes[len(sizes)-1], 1) + unit - 1) / unit * unit * r.group(), unalign: r.Unalign}
}

func (r *runner) seat() seat { return seat{r.comm.Rank(), r.comm.Size(), r.Root} }

func (r *runner) newBlockwise() *blockwise {
	return newBlockwise(r.collective(), r.extent(), r.seat(), r.mem)
}

// need returns the bytes of this rank's buffers. A peer cannot use our windows.
func (r *runner) need() int {
	if m := r.model(); m != nil && r.Peer != "" {
		return 2 * m.need(r)
	} else if m != nil {
		return m.need(r)
	}
	e, oneSided := r.extent(), r.collective().oneSided()
	if r.paged() {
		return r.pages()*e.bytes + e.padding()
	}
	bytes := 2 * (e.bytes + e.padding())
	if !oneSided {
		b := r.newBlockwise()
		bytes = b.capacity(b.room.Inputs) + b.capacity(b.room.Outputs)
	}
	if r.Peer != "" && (oneSided || r.Registered) {
		return 2 * bytes
	}
	return bytes
}

// open loads and allocates all that the sweep uses. Among ranks that share a
// process, either could deadlock with a running collective.
func (r *runner) open(ctx context.Context) (err error) {
	r.mem = &hostMemory{}
	device := &gpuMemory{comm: r.comm, nullStream: r.NullStream, cpuTime: r.CPUTime}
	if r.comm.Device() != nil {
		r.mem = device
		if err := device.open(); err != nil {
			return err
		}
	}
	enter := func(comm *ibchan.Comm) (*entrant, error) { return r.enterGroup(ctx, comm, device.stream) }
	if r.collective().oneSided() {
		enter = func(comm *ibchan.Comm) (*entrant, error) { return r.enterOneSided(ctx, comm) }
	}
	if r.paged() {
		enter = func(*ibchan.Comm) (*entrant, error) { return r.enterPages(ctx) }
	}
	if m := r.model(); m != nil {
		enter = func(comm *ibchan.Comm) (*entrant, error) { return m.enter(ctx, r, comm, device.stream) }
	}
	if r.Wire != 0 {
		enter = func(comm *ibchan.Comm) (*entrant, error) { return r.enterMixed(ctx, comm, device.stream) }
	}
	if r.CLibrary != "" {
		enter = func(*ibchan.Comm) (*entrant, error) { return r.enterCLibrary(ctx, device.stream) }
	}
	if r.ours, err = enter(r.comm); err != nil {
		return err
	}
	if err = r.agree(ctx, r.summarise()); err != nil {
		return err
	}
	switch r.Peer {
	case IBRC:
		r.theirs = make([]*entrant, 1)
		r.theirs[0], err = enter(r.PeerComm)
	case NCCL:
		r.theirs, err = r.enterNCCL(ctx, device.stream)
	case MPI:
		r.theirs, err = r.enterMPI(ctx)
	}
	return err
}

func (r *runner) enterOneSided(ctx context.Context, comm *ibchan.Comm) (_ *entrant, err error) {
	w := &oneSided{extent: r.extent(), seat: r.seat(), mem: r.mem, comm: comm}
	e := &entrant{work: w, timed: w.put, checked: w.put, method: always(method{algorithm: collectives.Direct.String()})}
	if r.Collective == Signal {
		e.timed = w.signal // It moves no data.
	}
	if w.dst, err = r.newWindow(ctx, comm, w.bytes+w.padding()); err == nil {
		w.src, err = r.newWindow(ctx, comm, w.bytes+w.padding())
	}
	return e, err
}

func (r *runner) enterGroup(ctx context.Context, comm *ibchan.Comm, stream gpu.Stream) (*entrant, error) {
	group, err := collectives.New(comm)
	if err != nil {
		return nil, err
	}
	group = group.Using(r.Algorithm).On(stream)
	b, err := r.windowWorkload(ctx, comm)
	if err != nil {
		return nil, err
	}
	run, err := r.groupSide(ctx, b, group)
	return &entrant{work: b, timed: run, checked: run, inPlace: r.inPlace(b), method: r.methods(b, group)}, err
}

// inPlace reports whether the sweep's calls can run so.
func (r *runner) inPlace(b *blockwise) bool {
	return r.Collective != SendRecv && r.Collective != Barrier && !b.uneven && (r.Plan == nil || r.Plan.InPlace)
}

// windowWorkload returns the buffers of an entrant of ibchan's.
func (r *runner) windowWorkload(ctx context.Context, comm *ibchan.Comm) (*blockwise, error) {
	return r.workload(func(n int) (store, error) {
		w, err := r.newWindow(ctx, comm, n)
		return windowStore(w), err
	})
}

// workload returns an entrant's buffers. All share them, unless each registers its own.
func (r *runner) workload(register func(n int) (store, error)) (*blockwise, error) {
	b := r.newBlockwise()
	switch {
	case r.Registered:
		return b, b.alloc(register)
	case r.ours != nil:
		return r.ours.work.(*blockwise), nil
	}
	return b, b.alloc(r.mem.alloc)
}
