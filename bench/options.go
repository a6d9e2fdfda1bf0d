// Package bench measures ibchan over a sweep of sizes and checks every element
// of its results: alone, beside NCCL or MPI, or one transport beside another. Its
// options, table and bandwidths are those of nccl-tests.
package bench

import (
	"errors"
	"fmt"
	"io"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/bytesize"
)

var (
	// ErrOptions reports options that cannot run. All ranks of a job return it.
	ErrOptions = errors.New("bad options")
	// ErrWrong reports that a sweep ran to its end but gave wrong elements. All
	// ranks of a job return it.
	ErrWrong = errors.New("wrong results")
)

const (
	peerNCCL = "nccl"
	peerMPI  = "mpi"
	peerIBRC = "ibrc"
)

// Options describe a sweep. Start from [Defaults]. All ranks must give the same
// ones, apart from PeerComm, Timeout and the writers.
type Options struct {
	Collective string

	// The sizes run from MinBytes to MaxBytes. Each is StepFactor times the last
	// if that is above 1, and otherwise StepBytes more. A size is that of a
	// call's larger buffer, at the root if there is one.
	MinBytes, MaxBytes, StepBytes, StepFactor int

	Warmup  int // untimed calls at each size
	Iters   int // calls in a round, queued back to back
	Rounds  int // timed rounds at each size, of which the median counts
	Checks  int // checked calls at each size
	Unalign int // elements by which the buffers are shifted
	// RoundBytes, if above 0, gives a round fewer calls than Iters where their sizes
	// would add up to more than this, but at least one.
	RoundBytes int
	// Replays, if above 0, has a round capture its calls in a CUDA graph and replay that
	// so many times. Checked calls then run from a graph too. It needs GPU memory.
	Replays int

	Types []ibchan.DataType
	Ops   []collectives.Op // for collectives that reduce
	Root  int              // for those that have one
	// Registered puts the buffers in windows. A peer then has its own.
	Registered bool

	Algorithm collectives.Algorithm
	// Plan, if set, runs in place of a built-in algorithm.
	Plan *plan.Plan

	// Peer is "nccl" or "mpi" to run that library beside ibchan, "ibrc" to run that
	// transport beside IBGDA, or empty. For "mpi", Open MPI's mpirun must have started
	// the ranks in the same order, and a process can run only one such sweep.
	Peer string
	// PeerAlgorithm is for the peer "nccl": "default" for its own choice, "ring" or "pat" for
	// that algorithm with the Simple protocol, or "best" or empty for the fastest at each size.
	PeerAlgorithm string
	// PeerComm is for the peer "ibrc": this rank's second communicator, connected like
	// the first but with Transport set to IBRC. The caller closes it.
	PeerComm *ibchan.Comm
	// Timeout bounds that library's start and each of its rounds. Zero means 10 minutes.
	Timeout time.Duration

	// Rank 0 writes rows to Table as they finish, and a line to Progress every
	// few seconds. Either may be nil.
	Table, Progress io.Writer
}

// Defaults returns nccl-tests' defaults, with three rounds.
func Defaults(collective string) Options {
	return Options{
		Collective: collective,
		MinBytes:   32 << 20, MaxBytes: 32 << 20, StepBytes: 1 << 20, StepFactor: 1,
		Warmup: 1, Iters: 20, Rounds: 3, Checks: 1,
		Types: []ibchan.DataType{ibchan.Float32},
		Ops:   []collectives.Op{collectives.Sum},
	}
}

const (
	maxBytes = 1 << 46
	maxSizes = 1 << 20
)

func badOptions(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrOptions, fmt.Sprintf(format, args...))
}

// Validate returns an error that wraps [ErrOptions] if o cannot run on the
// given number of ranks. [Run] calls it too.
func (o Options) Validate(ranks int) error {
	c := o.collective()
	if c == nil {
		return badOptions("unknown collective %q: use %s", o.Collective, strings.Join(Collectives(), ", "))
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
		{"size of a round", o.RoundBytes, 0, maxBytes},
		{"number of rounds", o.Rounds, 1, 1000},
		{"number of checks", o.Checks, 0, math.MaxInt32},
		{"number of graph replays", o.Replays, 0, math.MaxInt32},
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
	case len(o.sizes()) > maxSizes:
		return badOptions("the sweep has over %d sizes: take larger steps", maxSizes)
	case len(o.Types) == 0 || slices.ContainsFunc(o.Types, func(t ibchan.DataType) bool { return typeNames[t] == "" }):
		return badOptions("the data types %v are none or unknown", o.Types)
	case len(o.Ops) == 0 || slices.ContainsFunc(o.Ops, func(op collectives.Op) bool { return opNames[op] == "" }):
		return badOptions("the operators %v are none or unknown", o.Ops)
	case o.Timeout < 0:
		return badOptions("the timeout, %v, is negative", o.Timeout)
	case !slices.Contains([]string{"", peerNCCL, peerMPI, peerIBRC}, o.Peer):
		return badOptions("unknown peer %q: use %s, %s or %s", o.Peer, peerNCCL, peerMPI, peerIBRC)
	case c.oneSided() && o.Peer == peerNCCL:
		return badOptions("%s has no peer in NCCL: use %s, or the peer %s", o.Collective, sendRecv, peerIBRC)
	case o.Peer == peerIBRC && ranks < 2:
		return badOptions("the peer %s needs two ranks or more, not %d", peerIBRC, ranks)
	case c.oneSided() && ranks < 2:
		return badOptions("%s needs two ranks or more, not %d", o.Collective, ranks)
	}
	if err := o.validatePeerAlgorithm(c); err != nil {
		return err
	}
	if o.Peer == peerMPI {
		if err := o.validateMPI(c, ranks); err != nil {
			return err
		}
	}
	return o.validateAlgorithm(ranks)
}

// iters returns the calls in a round at a size.
func (o Options) iters(bytes int) int {
	if o.RoundBytes == 0 || bytes == 0 {
		return o.Iters
	}
	return min(o.Iters, max(o.RoundBytes/bytes, 1))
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

var sizeSyntax = regexp.MustCompile(`^(\d+\.?\d*|\.\d+)(?:([kmg])(?:i?b)?|b)?$`)

// ParseSize reads a number of bytes, such as 8, 1k, 32MB, 1.5G or 4MiB. The
// suffixes are powers of 1024.
func ParseSize(text string) (int, error) {
	m := sizeSyntax.FindStringSubmatch(strings.ToLower(text))
	if m == nil {
		return 0, fmt.Errorf("%q is not a size: use a number with an optional K, M or G, such as 8, 64K or 1.5G", text)
	}
	n, err := strconv.ParseFloat(m[1], 64)
	n *= map[string]float64{"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}[m[2]]
	if err != nil || n > maxBytes {
		return 0, fmt.Errorf("%q is above the largest size, %s", text, bytesize.Format(maxBytes))
	}
	return int(n), nil
}
