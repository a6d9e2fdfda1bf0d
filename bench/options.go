package bench

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/bytesize"
)

// None asks for zero in a field of [Options] whose zero means a default.
const None = math.MinInt

// Forever is the value of [Options.Cycles] that repeats a sweep until its context ends or a result is wrong.
const Forever = -1

// Options describe a sweep. Only Collective is required: the defaults are nccl-tests',
// with three rounds. All ranks must give the same ones, apart from PeerComm, Parent, Timeout and
// those of the table. [Run] only reads the slices and the plan, so ranks may share them.
type Options struct {
	Collective Collective

	// The sizes run from MinBytes to MaxBytes. A size is that of a call's larger buffer,
	// at the root if there is one. Without MaxBytes there is one size: MinBytes, or else 32 MiB.
	// None is the size of the empty call.
	MinBytes, MaxBytes int
	// Each size is StepFactor times the last if that is above 1, and otherwise StepBytes
	// more: 1 MiB by default.
	StepBytes, StepFactor int

	Warmup int // untimed calls at each size, or None; 1 by default
	Iters  int // calls in a round, queued back to back; 20 by default
	Rounds int // timed rounds at each size, of which the median counts; 3 by default
	Checks int // checked calls at each size, or None; 1 by default
	// AggIters, if above 1, makes each of those calls so many in a group, on different parts
	// of the buffers. Times are still those of one call.
	AggIters int
	Unalign  int // elements by which the buffers are shifted
	// RoundBytes, if above 0, gives a round fewer calls than Iters where their sizes
	// would add up to more than this, but at least one.
	RoundBytes int
	// Replays, if above 0, has a round capture its calls in a CUDA graph and replay that
	// so many times. Checked calls then run from a graph too. It needs GPU memory.
	Replays int
	// Cycles, if above 1, repeats the sizes so many times for each type and operator. With
	// [Forever], the report keeps only the latest cycles.
	Cycles int

	Average  Average  // of the ranks' times; the mean by default
	Blocking Blocking // what follows each iteration; nothing by default
	// CPUTime also measures how long the calls take to queue, which the table then shows in place of their time.
	CPUTime bool
	// PerIteration also measures how the times of iterations vary, leaving out the first SkipIters of each round.
	// Where calls are queued, as on a GPU, it needs Blocking.
	PerIteration bool
	SkipIters    int
	// NullStream makes the calls on CUDA's legacy default stream. It needs GPU memory.
	NullStream bool
	// MinBusBW, in GB/s, makes it [ErrSlow] if the mean bus bandwidth is under 90% of this.
	MinBusBW float64

	Types []ibchan.DataType // Float32 by default, or what a model's collective usually has
	Ops   []collectives.Op  // for collectives that reduce; Sum by default
	Root  int               // for those that have one
	// Registered puts the buffers in windows. A peer then has its own. Pages in host memory are
	// then allocated by their endpoint, so that peers on the host map them.
	Registered bool
	// Pages is those in a request of [WritePages] or [ReadPages], 64 by default. A size, and a time, is that of one page.
	Pages int
	// Hidden is the elements in a token, for a model's collective. Each has its own default.
	Hidden int
	// Wire, if set, is the type in which [ReduceScatter] or [AllReduce] sends float32 buffers, by package mixed. It must
	// be BFloat16. Another library still sends float32.
	Wire ibchan.DataType
	// Experts counts those of all ranks in [DispatchCombine], 256 by default. TopK is how many a token names, 8 by default.
	Experts, TopK int

	Algorithm collectives.Algorithm
	// Plan, if set, runs in place of a built-in algorithm.
	Plan *plan.Plan

	// CLibrary, if set, is the path of libibchan_nccl.so. ibchan is then called through it, just as NCCL is called, on a
	// communicator that only variables configure. It needs GPU memory.
	CLibrary string

	// Peer, if set, runs in turns with ibchan.
	Peer Peer
	// PeerAlgorithm is for [NCCL]. The default is [PeerBest].
	PeerAlgorithm PeerAlgorithm
	// PeerBlocks is the blocks in a kernel of [NCCL]: from 1 to 64, or [BestBlocks]. By default
	// it has as many as the communicator has channels, as far as they fit on the GPU.
	PeerBlocks int
	// PeerComm is for [IBRC]: this rank's second communicator, connected like the first
	// but with that transport. The caller closes it.
	PeerComm *ibchan.Comm
	// Parent, if set, was split into communicators that all run this sweep. They then begin each round
	// together, so that they compete for the links throughout. A caller whose sweep fails must abort it.
	Parent *ibchan.Comm
	// Timeout bounds another library's start and each of its rounds. Zero means 10 minutes.
	Timeout time.Duration

	// Rank 0 writes rows to Table as they finish, and a line to Progress every
	// few seconds from another goroutine. Either may be nil.
	Table, Progress io.Writer
	// These add to the table each row's algorithm and protocol, the time of day at which it ended, and a last line on memory.
	ShowAlgorithms, ShowTimestamps, ShowMemory bool
}

// Defaults returns the options that Options{Collective: c} stands for, for a caller
// that shows them.
func Defaults(c Collective) Options { return Options{Collective: c}.withDefaults() }

// withDefaults returns options in which zero means zero.
func (o Options) withDefaults() Options {
	if o.MaxBytes == 0 {
		o.MinBytes = cmp.Or(o.MinBytes, 32<<20)
	}
	for field, usual := range map[*int]int{
		&o.MaxBytes: o.MinBytes, &o.StepBytes: 1 << 20, &o.StepFactor: 1, &o.Warmup: 1, &o.Iters: 20, &o.Rounds: 3, &o.Checks: 1,
	} {
		if *field = cmp.Or(*field, usual); *field == None {
			*field = 0
		}
	}
	if o.MinBytes == None {
		o.MinBytes = 0
	}
	if len(o.Types) == 0 {
		o.Types = []ibchan.DataType{o.usualType()}
	}
	if len(o.Ops) == 0 {
		o.Ops = []collectives.Op{collectives.Sum}
	}
	return o
}

const (
	maxBytes = bytesize.Max
	maxSizes = 1 << 20
	// maxAggIters is below the period of the inputs, so that a group's calls all have different ones.
	maxAggIters = 4096
)

func badOptions(format string, args ...any) error {
	return fmt.Errorf("%w: %w", ErrOptions, fmt.Errorf(format, args...))
}

var errEndless = badOptions("cycles without end (-N 0) would never get past the first collective, root, algorithm, type and operator: name one of each")

func joined[T Collective | collectives.Algorithm](items []T) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(items), "[]"), " ", ", ")
}

// Validate returns an error that wraps [ErrOptions] if o cannot run on the
// given number of ranks. [Run] calls it too.
func (o Options) Validate(ranks int) error { return o.withDefaults().validate(ranks) }

func (o Options) validate(ranks int) error {
	c := o.collective()
	if c == nil {
		return badOptions("unknown collective %q: use %s", o.Collective, joined(Collectives()))
	}
	for _, field := range []struct {
		name            string
		value, min, max int
	}{
		{"first size", o.MinBytes, 0, maxBytes},
		{"last size", o.MaxBytes, 0, maxBytes},
		{"step", o.StepBytes, 0, maxBytes},
		{"step factor", o.StepFactor, 1, 1 << 16},
		{"number of warm-up iterations", o.Warmup, 0, math.MaxInt32},
		{"number of iterations", o.Iters, 1, math.MaxInt32},
		{"number of calls in a group", o.AggIters, 0, maxAggIters},
		{"size of a round", o.RoundBytes, 0, maxBytes},
		{"number of rounds", o.Rounds, 1, 1000},
		{"number of checks", o.Checks, 0, math.MaxInt32},
		{"number of graph replays", o.Replays, 0, math.MaxInt32},
		{"number of cycles", o.Cycles, Forever, math.MaxInt32},
		{"shift of the buffers", o.Unalign, 0, 1 << 20},
		{"root", o.Root, 0, ranks - 1},
	} {
		if field.value < field.min || field.value > field.max {
			return badOptions("the %s is %d: it must be from %d to %d", field.name, field.value, field.min, field.max)
		}
	}
	switch {
	case o.MinBytes > o.MaxBytes:
		return badOptions("the first size, %s, is above the last, %s", bytesize.Format(o.MinBytes), bytesize.Format(o.MaxBytes))
	case o.MaxBytes > maxBytes/o.group():
		return badOptions("%d calls of %s in a group need buffers of over %s", o.AggIters, bytesize.Format(o.MaxBytes), bytesize.Format(maxBytes))
	case c.oneSided() && o.group() > 1:
		return badOptions("%s makes no calls that could be grouped (-m)", o.Collective)
	case len(o.sizes()) > maxSizes:
		return badOptions("the sweep has over %d sizes: take larger steps", maxSizes)
	case slices.ContainsFunc(o.Types, func(t ibchan.DataType) bool { return t.Size() == 0 }):
		return badOptions("the data types %v include an unknown one", o.Types)
	case slices.ContainsFunc(o.Ops, func(op collectives.Op) bool { return opNames[op] == "" }):
		return badOptions("the operators %v include an unknown one", o.Ops)
	case o.Cycles == Forever && (len(o.Types) > 1 || c.reduces && len(o.Ops) > 1):
		return errEndless
	case !(o.MinBusBW >= 0):
		return badOptions("the least bus bandwidth is %v: it must be 0 or more", o.MinBusBW)
	case o.Collective == Barrier && o.Peer == NCCL:
		return badOptions("NCCL has no barrier: compare the call that stands in for one, %s -e 4", AllReduce)
	case o.Timeout < 0:
		return badOptions("the timeout, %v, is negative", o.Timeout)
	case !slices.Contains([]Peer{"", NCCL, MPI, IBRC}, o.Peer):
		return badOptions("unknown peer %q: use %s, %s or %s", o.Peer, NCCL, MPI, IBRC)
	case c.oneSided() && o.Peer == NCCL:
		return badOptions("%s has no peer in NCCL: use %s, or the peer %s", o.Collective, SendRecv, IBRC)
	case o.Peer == IBRC && ranks < 2:
		return badOptions("the peer %s needs two ranks or more, not %d", IBRC, ranks)
	case c.oneSided() && ranks < 2:
		return badOptions("%s needs two ranks or more, not %d", o.Collective, ranks)
	}
	if err := o.validateTiming(); err != nil {
		return err
	}
	if err := o.validatePages(); err != nil {
		return err
	}
	if err := o.validateModel(ranks); err != nil {
		return err
	}
	if err := o.validateWire(); err != nil {
		return err
	}
	if err := o.validateCLibrary(c); err != nil {
		return err
	}
	if err := o.validatePeerAlgorithm(c); err != nil {
		return err
	}
	if err := o.validatePeerBlocks(); err != nil {
		return err
	}
	if o.Peer == MPI {
		if err := o.validateMPI(c, ranks); err != nil {
			return err
		}
	}
	return o.validateAlgorithm(ranks)
}

// group returns the calls in an iteration.
func (o Options) group() int { return max(o.AggIters, 1) }

// iters returns the iterations in a round at a size.
func (o Options) iters(bytes int) int {
	if o.RoundBytes == 0 || bytes == 0 {
		return o.Iters
	}
	return min(o.Iters, max(o.RoundBytes/bytes/o.group(), 1))
}

// sizes lists the sweep, and stops just past maxSizes.
func (o Options) sizes() []int {
	var sizes []int
	for size := o.MinBytes; size <= o.MaxBytes && len(sizes) <= maxSizes; {
		sizes = append(sizes, size)
		switch {
		case size == o.MaxBytes:
			return sizes
		case o.StepFactor > 1:
			size = max(size*o.StepFactor, 1)
		default:
			size += o.StepBytes
		}
	}
	return sizes
}
