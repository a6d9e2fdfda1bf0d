// Package collectives runs collectives, and plans of your own, on a communicator
// in host or GPU memory. It uses only the public API of package ibchan.
//
// Every rank makes the same calls in the same order, one at a time. Ranks whose
// calls differ get [ibchan.ErrMismatch]. On host memory a call returns with the
// result. On GPU memory it returns once its kernel is enqueued, and the
// communicator's Wait and Err report how that went.
//
// A call is in place if its buffers overlap as it says. They may overlap in no
// other way. A buffer that only the root has is ignored on other ranks.
package collectives

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/gpu"
)

// A Group runs collectives on one communicator. It is a cheap value with
// nothing to close, and the methods that adjust it return a copy.
type Group struct {
	*engine
	// launch has the stream, and whether to start early.
	launch        gpu.Launch
	algorithm     Algorithm
	deterministic bool
	unchecked     bool
}

// An engine is what a group shares with its copies.
type engine struct {
	comm *ibchan.Comm
	topology
	// One of host and gpu is set.
	host *hostExecutor
	gpu  *gpuExecutor

	// running is held by a call, and guards the executors and the rest.
	running  sync.Mutex
	builtins map[builtinKey]*Program
	// recent spares a repeated call the hashing of its key.
	recent    *Program
	recentKey builtinKey
	transfers []Transfer
	peers     []int
}

// New returns a group on comm. For GPU memory it loads the kernels, which can
// wait for running ones: ranks that share a process should all call it before
// any of them starts a collective.
func New(comm *ibchan.Comm) (*Group, error) {
	if comm == nil {
		return nil, fmt.Errorf("%w: the communicator is nil", ibchan.ErrInvalid)
	}
	if err := comm.Err(); err != nil {
		return nil, err
	}
	g := &Group{engine: &engine{comm: comm, topology: topologyOf(comm), builtins: make(map[builtinKey]*Program)}}
	if comm.Device() == nil {
		g.host = &hostExecutor{comm: comm}
		return g, nil
	}
	g.launch = gpu.Launch{Stream: comm.Device().Stream(0), Prompt: true}
	var err error
	if g.gpu, err = newGPUExecutor(comm, defaultTuning); err != nil {
		return nil, g.errorIn("load kernels", err)
	}
	return g, nil
}

// On returns a group that enqueues its kernels on stream instead of the default
// stream. It makes no difference to host memory.
func (g Group) On(stream gpu.Stream) *Group {
	g.launch.Stream = stream
	return &g
}

// Early returns a group whose call may start early even as the communicator's first in a graph,
// as all others may. The kernel before it then waits for the communicator's earlier work too.
//
// On sm_90 and later, an early call starts while the kernel before it in the stream still runs,
// if that one calls cudaTriggerProgrammaticLaunchCompletion. It touches no buffer until that has
// ended, and what follows it stays behind it. It makes no difference to host memory.
func (g Group) Early() *Group {
	g.launch.Early = true
	return &g
}

// Using returns a group that runs the given algorithm, and refuses collectives
// that lack it.
func (g Group) Using(a Algorithm) *Group {
	g.algorithm = a
	return &g
}

// Deterministic returns a group whose reductions go in rank order and round once,
// however many ranks there are. It refuses to reduce by an algorithm that cannot.
func (g Group) Deterministic() *Group {
	g.deterministic = true
	return &g
}

// Unchecked returns a group that loads plans without proving them. A wrong plan, or a
// size that its proof would not have covered, then ends in wrong results or at the
// communicator's deadline.
func (g Group) Unchecked() *Group {
	g.unchecked = true
	return &g
}

// enter admits a call, which must then leave.
func (g Group) enter(ctx context.Context, op string) error {
	switch {
	case g.engine == nil:
		return errNoGroup
	case ctx == nil:
		return g.invalid(op, errors.New("the context is nil"))
	case g.gpu != nil:
		// Calls only enqueue, so none holds up the next for long.
		g.running.Lock()
	case !g.running.TryLock():
		if err := g.comm.Err(); err != nil {
			return err
		}
		return g.invalid(op, errors.New("another collective is running on this communicator"))
	}
	return nil
}

var errNoGroup = fmt.Errorf("%w: the group did not come from New", ibchan.ErrInvalid)

func (g Group) run(ctx context.Context, c *call) error {
	op := string(c.collective)
	if err := g.enter(ctx, op); err != nil {
		return err
	}
	defer g.running.Unlock()
	if err := c.check(g.comm); err != nil {
		return g.invalid(op, err)
	}
	if c.program == nil {
		if err := g.choose(c); err != nil {
			return g.invalid(op, err)
		}
		if g.goesExpress(c, c.algorithm) {
			return g.began(ctx, op, func() error { return g.gpu.runExpress(c, g.launch) })
		}
		if g.gpu != nil && c.exchangesShards(c.algorithm) && g.comm.Size() <= smallJob {
			return g.began(ctx, op, func() error { return g.gpu.runDirect(c, g.launch) })
		}
		if err := g.loadBuiltin(ctx, c); err != nil {
			return err
		}
	}
	if err := c.fit(g.engine); err != nil {
		return g.invalid(op, err)
	}
	return g.began(ctx, op, func() error {
		switch {
		case g.hasZeroCopyKernel(c):
			return g.gpu.runZeroCopy(c, g.launch)
		case g.gpu != nil:
			return g.gpu.runPlan(c, g.launch)
		}
		return g.host.runPlan(ctx, c)
	})
}

// began runs a call whose arguments are good. Peers will wait for it, so it must
// either go ahead or fail them all.
func (g Group) began(ctx context.Context, op string, run func() error) error {
	if g.gpu != nil && ctx.Err() != nil {
		g.comm.Abort(context.Cause(ctx))
		return g.comm.Err()
	}
	err := run()
	if err == nil || g.comm.Err() != nil {
		return err
	}
	// Only a refusal of the whole call leaves the caller free to make it again. A channel
	// refuses a step once the call is under way.
	switch e, ok := errors.AsType[*ibchan.Error](err); {
	case ok && e.Channel >= 0:
		g.comm.Abort(fmt.Errorf("%s: %s", op, e.Detail()))
	case !errors.Is(err, ibchan.ErrInvalid):
		g.comm.Abort(fmt.Errorf("%s: %w", op, err))
	default:
		return err
	}
	return g.comm.Err()
}

func (g Group) errorIn(op string, err error) error {
	return &ibchan.Error{Op: op, Rank: g.comm.Rank(), Peer: -1, Channel: -1, Err: err}
}

func (g Group) invalid(op string, err error) error {
	return g.errorIn(op, fmt.Errorf("%w: %w", ibchan.ErrInvalid, err))
}

// Run runs a program that this group or a copy of it has loaded. The buffers are
// as its collective wants them, and op matters only if it reduces.
func (g Group) Run(ctx context.Context, p *Program, dst, src ibchan.Buffer, op Op) error {
	if g.engine != nil && (p == nil || p.owner != g.engine) {
		return g.invalid(string(plan.Custom), errors.New("the program was not loaded by this group"))
	}
	if p == nil {
		return errNoGroup
	}
	return g.run(ctx, &call{collective: p.collective, program: p, dst: dst, src: src, op: op, root: p.root})
}
