// Package bench measures ibchan over a sweep of sizes and checks every element
// of its results: alone, beside NCCL or MPI, or one transport beside another. Its
// options, table and bandwidths are those of nccl-tests.
//
// # Method
//
// The inputs depend on the rank, the position and the size, and reduce exactly in any order and with any
// rounding between steps. A scalar reference gives the expected values, and outputs start as their complement.
// A sweep that does not fit in memory is refused before it starts.
//
// A peer gets the same buffers and stream, and its rounds alternate with ibchan's. NCCL's gather, scatter and
// all-to-all are groups of sends and receives. A round of MPI's calls is one loop in C, and the root of its
// broadcast also copies its input to its output. MPI has no narrow floats and no average, and NCCL has no
// barrier.
package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/transfer"
)

var (
	// ErrOptions reports options that cannot run, and matches [ibchan.ErrInvalid] too.
	// All ranks of a job return it.
	ErrOptions = fault.New(ibchan.ErrInvalid, "bad options")
	// ErrWrong reports that a sweep ran to its end but gave wrong elements. All
	// ranks of a job return it.
	ErrWrong = errors.New("wrong results")
	// ErrSlow reports that a sweep ran to its end but fell short of [Options.MinBusBW]. All ranks of a job return it.
	ErrSlow = errors.New("too slow")
)

// Run measures a sweep. Every rank of comm calls it, and each gets its own copy of the
// same report. Nothing else may use comm meanwhile. Run allocates and frees its buffers,
// and leaves comm open.
//
// If the sweep fails part of the way, the report holds the rows before that.
// Any error but [ErrOptions], [ErrWrong] and [ErrSlow] leaves comm and o.PeerComm aborted.
func Run(ctx context.Context, comm *ibchan.Comm, o Options) (*Report, error) {
	if err := checkComm(ctx, comm); err != nil {
		return nil, err
	}
	return (&runner{comm: comm, Options: o}).run(ctx)
}

func checkComm(ctx context.Context, comm *ibchan.Comm) error {
	if ctx == nil || comm == nil || comm.Size() == 0 {
		return badOptions("there must be a context, and a communicator from Connect or Local")
	}
	return nil
}

// A runner is one rank's part in a sweep.
type runner struct {
	Options
	comm   *ibchan.Comm
	report *Report
	// session is nil unless the sweep is one of a suite.
	session *session
	// algorithms and protocols say which of each the sweep meets.
	algorithms, protocols string
	// wholeChunks is set if the plan needs a block to be so many equal chunks.
	wholeChunks int
	// localRank counts the lower ranks on the same host or GPU.
	localRank int
	// limits are those on NCCL's blocks, if it is the peer.
	limits []blockLimit
	// free has the free bytes of the rank's GPU or host before the sweep and, with ShowMemory, at its end.
	free [2]int
	// iterations has the nanoseconds of each in the latest round, with PerIteration.
	iterations []int

	mem      memory
	closers  []io.Closer        // windows, and what a model has made
	endpoint *transfer.Endpoint // nil unless the sweep moves pages
	peer     peer               // nil unless that is another library
	cLibrary *ncclPeer          // nil unless ibchan is called through its C library
	ours     *entrant
	// theirs is the peer, once for each of its settings. They have one workload.
	theirs []*entrant
	// tamper lets tests spoil a side.
	tamper func(*runner)
}

func (r *runner) run(ctx context.Context) (*Report, error) {
	if r.Table == nil || r.comm.Rank() != 0 {
		r.Table = io.Discard
	}
	r.Options = r.withDefaults()
	if err := r.validate(r.comm.Size()); err != nil {
		return nil, err
	}
	if r.Peer == NCCL && r.comm.Device() == nil {
		return nil, badOptions("NCCL needs GPU memory")
	}
	if r.CLibrary != "" && r.comm.Device() == nil {
		return nil, badOptions("the C library needs GPU memory")
	}
	if r.Peer == MPI && r.comm.Device() != nil {
		return nil, badOptions("MPI needs host memory")
	}
	if err := r.checkTiming(); err != nil {
		return nil, err
	}
	if r.Replays > 0 {
		r.Warmup = max(r.Warmup, 1) // A first call allocates and links, which a graph cannot.
	}
	if err := r.checkPeerComm(); err != nil {
		return nil, err
	}
	if err := r.provePlan(); err != nil {
		return nil, err
	}
	if r.Collective == Signal {
		r.MinBytes, r.MaxBytes, r.Types = signalBytes, signalBytes, []ibchan.DataType{ibchan.Uint64}
	}
	if r.Collective == Barrier {
		r.MinBytes, r.MaxBytes, r.Types = 0, 0, []ibchan.DataType{ibchan.Uint8}
	}
	if !r.collective().reduces {
		r.Ops = r.Ops[:1]
	}
	// A wait for a stream cannot be cancelled, but its kernels can.
	defer context.AfterFunc(ctx, func() { r.abort(context.Cause(ctx)) })()

	err := r.meet(ctx)
	if err == nil {
		err = r.open(ctx)
	}
	if errors.Is(err, ErrOptions) { // All ranks have it, and no kernel has run.
		return nil, cmp.Or(r.close(ctx, nil), err)
	}
	if err == nil {
		r.printHeader()
		err = r.sweep(ctx)
	}
	if err == nil && r.cLibrary == nil {
		err = r.count(ctx)
	}
	if err == nil && r.ShowMemory {
		r.free[1], err = r.freeBytes()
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
	} else if r.tooSlow() {
		err = fmt.Errorf("%w: the mean bus bandwidth, %.4g GB/s, is under 90%% of %g GB/s", ErrSlow, r.report.meanBusBW(), r.MinBusBW)
	}
	return r.report, err
}

func (r *runner) tooSlow() bool {
	return r.Collective != Barrier && r.report.meanBusBW() < 0.9*r.MinBusBW
}

// newWindow returns a window that close will free.
func (r *runner) newWindow(ctx context.Context, comm *ibchan.Comm, n int) (*channel.Window, error) {
	w, err := comm.NewWindow(ctx, n)
	if err == nil {
		r.closers = append(r.closers, w)
	}
	return w, err
}

func (r *runner) abort(cause error) {
	r.comm.Abort(cause)
	if r.PeerComm != nil {
		r.PeerComm.Abort(cause)
	}
}

// close frees everything once no rank can be using it, and returns the run's error.
func (r *runner) close(ctx context.Context, err error) error {
	if err == nil {
		err = r.barrier(ctx)
	}
	var libraries []peer
	if r.peer != nil {
		libraries = append(libraries, r.peer)
	}
	if r.cLibrary != nil {
		libraries = append(libraries, r.cLibrary)
	}
	for i := 0; i < len(libraries) && err == nil; i++ {
		err = libraries[i].close(ctx)
	}
	if err != nil {
		r.abort(err)
	}
	stuck := false
	for _, library := range libraries {
		stuck = library.abort() || stuck
	}
	if stuck {
		return err // Freeing would wait for the library's kernels, or pull the buffers from under it.
	}
	if r.endpoint != nil {
		err = cmp.Or(err, r.endpoint.Close())
	}
	if r.mem != nil {
		err = cmp.Or(err, r.mem.close())
	}
	for _, c := range r.closers {
		err = cmp.Or(err, c.Close())
	}
	return err
}

func (r *runner) barrier(ctx context.Context) error {
	_, err := r.comm.Exchange(ctx, nil)
	return err
}
