package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/gpu"
)

// Run measures a sweep. Every rank of comm calls it, and all get the same report.
//
// If the sweep fails part of the way, the report holds the rows before that.
// Any error but [ErrOptions] and [ErrWrong] leaves comm and o.PeerComm aborted.
func Run(ctx context.Context, comm *ibchan.Comm, o Options) (*Report, error) {
	if comm == nil {
		return nil, badOptions("there is no communicator")
	}
	return (&runner{comm: comm, Options: o}).run(ctx)
}

// A runner is one rank's part in a sweep.
type runner struct {
	Options
	comm   *ibchan.Comm
	report *Report
	algo   string
	// localRank counts the lower ranks on the same host or GPU.
	localRank int

	mem     memory
	windows []*oneSided
	peer    *peer // NCCL, if that is the peer
	// theirs is nil without a peer.
	ours, theirs *entrant
	// tamper lets tests spoil a side.
	tamper func(*runner)
}

func (r *runner) run(ctx context.Context) (*Report, error) {
	if r.Table == nil || r.comm.Rank() != 0 {
		r.Table = io.Discard
	}
	if err := r.Validate(r.comm.Size()); err != nil {
		return nil, err
	}
	if r.Peer == peerNCCL && r.comm.Device() == nil {
		return nil, badOptions("NCCL needs GPU memory")
	}
	if err := r.checkPeerComm(); err != nil {
		return nil, err
	}
	if r.Collective == signal {
		r.MinBytes, r.MaxBytes, r.Types = signalBytes, signalBytes, []ibchan.DataType{ibchan.Uint64}
	}
	if r.Collective != reduceScatter {
		r.Ops = r.Ops[:1]
	}
	// A wait for a stream cannot be cancelled, but its kernels can.
	defer context.AfterFunc(ctx, func() { r.abort(context.Cause(ctx)) })()

	err := r.meet(ctx)
	if errors.Is(err, ErrOptions) {
		return nil, err
	}
	if err == nil {
		err = r.open(ctx)
	}
	if err == nil {
		r.printHeader()
		err = r.sweep(ctx)
	}
	if err == nil {
		err = r.count(ctx)
	}
	if err = r.close(ctx, err); err != nil {
		if r.report != nil {
			r.report.Error = err.Error()
		}
		return r.report, err
	}
	r.printFooter()
	if ours, theirs := r.report.wrong(); ours+theirs > 0 {
		err = fmt.Errorf("%w: %d elements from ibchan", ErrWrong, ours)
		if r.Peer != "" {
			err = fmt.Errorf("%w and %d from %s", err, theirs, r.report.Peer)
		}
	}
	return r.report, err
}

// granule returns what sizes are rounded down to a multiple of.
func (r *runner) granule(t ibchan.DataType) int {
	if r.oneSided() {
		return t.Size()
	}
	return 16 * r.comm.Size()
}

func (r *runner) extent() extent {
	sizes, unit := r.sizes(), r.granule(ibchan.Uint64)
	return extent{bytes: (max(sizes[len(sizes)-1], 1) + unit - 1) / unit * unit, unalign: r.Unalign}
}

// need returns the bytes of this rank's buffers.
func (r *runner) need() int {
	e := r.extent()
	switch {
	case !r.oneSided():
		return e.bytes + e.bytes/r.comm.Size() + 2*e.padding()
	case r.PeerComm != nil:
		return 4 * (e.bytes + e.padding())
	}
	return 2 * (e.bytes + e.padding())
}

// open loads and allocates all that the sweep uses. Among ranks that share a
// process, either could deadlock with a running collective.
func (r *runner) open(ctx context.Context) error {
	r.mem = &hostMemory{}
	device := &gpuMemory{comm: r.comm}
	if r.comm.Device() != nil {
		r.mem = device
		if err := device.open(); err != nil {
			return err
		}
	}
	if r.oneSided() {
		return r.openOneSided(ctx)
	}
	return r.openBlockwise(ctx, device.stream)
}

// openOneSided gives each communicator windows of its own, since it can put to no others.
func (r *runner) openOneSided(ctx context.Context) (err error) {
	enter := func(comm *ibchan.Comm) (*entrant, error) {
		w := &oneSided{extent: r.extent(), mem: r.mem, comm: comm}
		r.windows = append(r.windows, w)
		e := &entrant{work: w, timed: w.put, checked: w.put}
		if r.Collective == signal {
			e.timed = w.signal // It moves no data.
		}
		return e, w.alloc(ctx)
	}
	r.algo = "direct"
	if r.ours, err = enter(r.comm); err != nil || r.PeerComm == nil {
		return err
	}
	r.theirs, err = enter(r.PeerComm)
	r.theirs.timed, r.theirs.checked = r.theirs.timed.on(r.PeerComm), r.theirs.checked.on(r.PeerComm)
	return err
}

func (r *runner) openBlockwise(ctx context.Context, stream gpu.Stream) error {
	b := &blockwise{extent: r.extent(), mem: r.mem, gather: r.Collective == allGather, rank: r.comm.Rank(), ranks: r.comm.Size()}
	enter := func(run side) *entrant { return &entrant{work: b, timed: run, checked: run} }
	group, err := collectives.New(r.comm)
	if err != nil {
		return err
	}
	group = group.Using(r.Algorithm).On(stream)
	r.ours, r.algo = enter(b.ours(group)), group.Algorithm().String()
	if err := b.alloc(); err != nil {
		return err
	}
	switch r.Peer {
	case peerIBRC:
		if group, err = collectives.New(r.PeerComm); err != nil {
			return err
		}
		r.theirs = enter(b.ours(group.Using(r.Algorithm).On(stream)).on(r.PeerComm))
	case peerNCCL:
		r.peer = &peer{ours: r.comm, timeout: cmp.Or(r.Timeout, 10*time.Minute)}
		if err := r.peer.connect(ctx); err != nil {
			return err
		}
		r.theirs = enter(r.peer.side(b, stream.Handle()))
		r.report.Peer, r.report.PeerEnv = "NCCL "+r.peer.version.String(), variables("NCCL_")
	}
	return nil
}

func (r *runner) abort(cause error) {
	if r.comm.Abort(cause); r.PeerComm != nil {
		r.PeerComm.Abort(cause)
	}
}

// close frees everything once no rank can be using it, and returns the run's error.
func (r *runner) close(ctx context.Context, err error) error {
	if err == nil {
		err = r.barrier(ctx)
	}
	if err == nil && r.peer != nil {
		err = r.peer.close(ctx)
	}
	if err != nil {
		r.abort(err)
	}
	if r.peer != nil {
		if r.peer.abort(); r.peer.stuck {
			return err // Freeing would wait for its kernels.
		}
	}
	if r.mem != nil {
		err = cmp.Or(err, r.mem.close())
	}
	for _, w := range r.windows {
		err = cmp.Or(err, w.close())
	}
	return err
}

func (r *runner) barrier(ctx context.Context) error {
	_, err := r.comm.Exchange(ctx, nil)
	return err
}
