package collectives

import (
	"fmt"
	"sync"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/internal/custom"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/private"
)

// A Group runs collectives on one communicator, which stays the caller's to close. The
// methods that adjust it return a cheap copy. Calls on a nil or zero Group return
// [ibchan.ErrInvalid].
//
// A group and its copies make one call at a time. On host memory a call that overlaps another
// is refused. On GPU memory they take turns, but in an order that ranks would not agree on.
// A call owns the communicator's channels, so other groups from [New] and the caller's own
// senders and receivers must rest meanwhile: for calls side by side, split the communicator.
// For calls beside your own work, see [Group.Start].
// Adjusting a group, AlgorithmFor and ProtocolFor are safe at any time.
//
// Buffers are the caller's. Until a call has ended, src must not be written and dst must not
// be touched. On host memory it has ended when it returns. On GPU memory it has ended when its
// kernel has: for later work in the group's stream, and for all else once [ibchan.Comm.Wait]
// has returned nil or that stream has been synchronised. A call that was captured in a graph uses
// its buffers at each replay. Slices of counts and of transfers are free once a call returns.
// If the communicator fails during a call, dst may hold anything, and peers may go on writing
// one that is registered, or captured in a graph.
type Group struct {
	*engine
	groupHolder //nolint:unused // Package private reaches it.
	// running is held by a call. It is the engine's turn, unless the group is that of a request, whose queue holds the turn.
	running *sync.Mutex
	// launch has the stream, and says whether to use programmatic dependent launch.
	launch        gpu.Launch
	algorithm     Algorithm
	rules         *loadedRule
	deterministic bool
	unchecked     bool
	// batched says that the group is one that Batch has passed on, or a copy of that.
	batched bool
}

type groupHolder = private.GroupHolder //nolint:unused // See Group.

// An engine is what a group shares with its copies.
type engine struct {
	comm *ibchan.Comm
	job
	shortlists map[callKind]shortlist
	// One of host and gpu is set.
	host *hostExecutor
	gpu  *gpuExecutor

	requests requestQueue

	// turn guards the executors and the rest.
	turn     sync.Mutex
	held     holder
	builtins map[builtinKey]*Program
	// recent spares a repeated call the hashing of its key.
	recent    *Program
	recentKey builtinKey
	transfers []Transfer
	schedule  schedule
	// relays is made by the first two-level AllToAllV.
	relays *relaySchedule
	batch  llBatch
	known  knownCalls
}

// New returns a group on comm. For GPU memory it loads the kernels, which can
// wait for running ones: ranks that share a process should all call it before
// any of them starts a collective.
//
// Where Auto would choose, the group prefers the algorithms that $IBCHAN_ALGO names, and then the rules
// that the file in $IBCHAN_TUNING has for the communicator's [Layout].
func New(comm *ibchan.Comm) (*Group, error) {
	if comm == nil {
		return nil, fmt.Errorf("%w: the communicator is nil", ibchan.ErrInvalid)
	}
	if err := comm.Err(); err != nil {
		return nil, err
	}
	g := &Group{engine: &engine{comm: comm, job: jobOf(comm), builtins: make(map[builtinKey]*Program)}}
	g.running = &g.turn
	preferences, err := readPreferences(g.ranks)
	if err != nil {
		return nil, err
	}
	g.shortlists = shortlistsOf(&g.job, preferences)
	if comm.Device() == nil {
		g.host = &hostExecutor{comm: comm, channels: private.Of(comm).Channels, job: &g.job, slotBytes: g.geometry.SlotBytes()}
		return g.tuned(preferences)
	}
	g.launch = gpu.Launch{Stream: comm.Device().Stream(0), Prompt: true, Independent: true, Remote: true}
	if g.gpu, err = newGPUExecutor(comm); err != nil {
		return nil, custom.Error(g.comm, "load kernels", err)
	}
	private.GroupOf(g).Empty = g.gpu.empty
	return g.tuned(preferences)
}

// On returns a group that enqueues its kernels on stream instead of the default
// stream. It makes no difference to host memory.
func (g *Group) On(stream gpu.Stream) *Group {
	c := g.clone()
	c.launch.Stream = stream
	return &c
}

// Early returns a group whose call may start early even as the communicator's first in a graph,
// as all others may. The kernel before it then waits for the communicator's earlier work too.
//
// This is CUDA's programmatic dependent launch. On sm_90 and later, an early call starts while the
// kernel before it in the stream still runs, if that kernel calls cudaTriggerProgrammaticLaunchCompletion.
// The call touches no buffer until that kernel has ended, and later work still waits for the call.
// It makes no difference to host memory.
func (g *Group) Early() *Group {
	c := g.clone()
	c.launch.Early = true
	return &c
}

// Using returns a group that runs the given algorithm, and refuses collectives
// that lack it.
func (g *Group) Using(a Algorithm) *Group {
	c := g.clone()
	c.algorithm = a
	return &c
}

// Deterministic returns a group whose reductions go in rank order and round once,
// however many ranks there are. It refuses to reduce by an algorithm that cannot.
func (g *Group) Deterministic() *Group {
	c := g.clone()
	c.deterministic = true
	return &c
}

// Unchecked returns a group that loads plans without proving them. A wrong plan, or a
// size that its proof would not have covered, then ends in wrong results or at the
// communicator's deadline. It also lets the buffers of a SendRecv overlap, which leaves the
// bytes that they share undefined.
func (g *Group) Unchecked() *Group {
	c := g.clone()
	c.unchecked = true
	return &c
}

// clone returns a value, so that an adjusted group can stay on its caller's stack.
func (g *Group) clone() Group {
	if g == nil {
		return Group{}
	}
	return *g
}

func (g *Group) made() bool { return g != nil && g.engine != nil }

var errNoGroup = fmt.Errorf("%w: the group did not come from New", ibchan.ErrInvalid)

func (g *Group) invalid(op string, err error) error { return custom.Invalid(g.comm, op, err) }
