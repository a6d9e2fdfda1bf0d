package bench

import (
	"context"

	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/benchutil/nccl"
)

func (o Options) validateCLibrary(c *collective) error {
	switch {
	case o.CLibrary == "":
	case c.ours == nil || o.Collective == Barrier:
		return badOptions("NCCL's interface (--c-library) has no %s", o.Collective)
	case o.Algorithm != collectives.Auto || o.Plan != nil || o.Wire != 0:
		return badOptions("NCCL's interface (--c-library) takes no algorithm, no plan and no wire")
	case o.Peer != "" && o.Peer != NCCL:
		return badOptions("the C library (--c-library) can be compared only with %s, not %s", NCCL, o.Peer)
	}
	return nil
}

// enterCLibrary makes ibchan's side of the very calls that NCCL's side makes.
func (r *runner) enterCLibrary(ctx context.Context, stream gpu.Stream) (*entrant, error) {
	if r.Peer == NCCL {
		// Both libraries have NCCL's soname, and the loader gives that name to the first one loaded.
		if _, err := nccl.Open(); err != nil {
			return nil, err
		}
	}
	lib, err := nccl.OpenIbchan(r.CLibrary)
	if err := r.agree(ctx, err); err != nil {
		return nil, err
	}
	r.cLibrary = r.newNCCLPeer("the C library", lib)
	if err := r.cLibrary.connect(ctx, blockLimit{}); err != nil {
		return nil, err
	}
	b, err := r.workload(func(n int) (store, error) {
		s, registered, err := r.cLibrary.newWindow(ctx, n)
		r.report.Registered = r.report.Registered && registered
		return s, err
	})
	if err != nil {
		return nil, err
	}
	run := ncclSide(r.cLibrary.connected()[0], b, stream.Handle(), nccl.Default)
	// The library does not say what it chooses.
	return &entrant{work: b, timed: run, checked: run, inPlace: r.inPlaceInNCCL(b), method: always(method{algorithm: r.algorithmName()})}, nil
}
