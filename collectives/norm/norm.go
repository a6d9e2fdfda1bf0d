// Package norm does what ends a tensor-parallel layer in one call: an allreduce, a residual add and an RMSNorm.
// On a GPU that is one kernel.
//
// For each token of Hidden elements it computes
//
//	sum         = round(src of rank 0 + src of rank 1 + ...)
//	residualOut = round(sum + residual)
//	dst         = round(residualOut × (1 / sqrt(mean(residualOut²) + epsilon)) × weight)
//
// in float32, where round is to the elements' type. The order of every addition is fixed. So a token's bits do not
// depend on the other tokens or their number, on the transport or on the hosts, and are the same on CPU and GPU.
package norm

import (
	"context"
	"fmt"
	"math"
	"slices"
	"sync"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/internal/custom"
	"github.com/ibchan/ibchan/gpu"
)

const (
	// MaxRanks is the most ranks that a [Norm] serves.
	MaxRanks = 32
	// MaxTokenBytes is the size of the longest token.
	MaxTokenBytes = 64 << 10
)

// A Config describes the tokens. All ranks give the same.
type Config struct {
	// Hidden is the elements in a token, whose size must be a multiple of 16 bytes.
	Hidden int
	// Type is BFloat16, Float16 or Float32.
	Type ibchan.DataType
	// Blocks, if above 0, limits those of a kernel. By default a long call fills the rank's share of its GPU.
	Blocks int
}

func (c Config) validate(ranks int) error {
	switch {
	case !slices.Contains([]ibchan.DataType{ibchan.BFloat16, ibchan.Float16, ibchan.Float32}, c.Type):
		return fmt.Errorf("the type is %v; it must be bfloat16, float16 or float32", c.Type)
	case c.Hidden < 1 || c.Hidden > MaxTokenBytes/c.Type.Size() || c.Hidden*c.Type.Size()%wordBytes != 0:
		return fmt.Errorf("a token has %d elements; of %v it must have a multiple of %d, up to %d",
			c.Hidden, c.Type, wordBytes/c.Type.Size(), MaxTokenBytes/c.Type.Size())
	case c.Blocks < 0:
		return fmt.Errorf("the limit on blocks is %d; it must be 0 or more", c.Blocks)
	case ranks > MaxRanks:
		return fmt.Errorf("the communicator has %d ranks; it may have up to %d", ranks, MaxRanks)
	}
	return nil
}

// A Norm makes calls on one communicator, which stays the caller's to close. Its calls are collectives: all ranks make
// them in the same order among the communicator's others, and ranks whose calls differ get [ibchan.ErrMismatch].
// They use the caller's own channels, on which no message may be unread. Buffers are the caller's, and are in
// use for as long as those of a collectives.Group.
type Norm struct {
	*engine
	stream gpu.Stream
}

// An engine is what a Norm shares with its copies.
type engine struct {
	comm *ibchan.Comm
	cfg  Config

	mu   sync.Mutex
	held ibchan.Hold
	// Until Close, one of host and gpu is set.
	host *hostExecutor
	gpu  *gpuExecutor
	// call lacks the count and the digest.
	call channel.Call
}

const op = "allreduce_norm"

// New is a collective call. On GPU memory it loads the kernels and may make a window, of up to 21 MiB.
func New(ctx context.Context, comm *ibchan.Comm, cfg Config) (*Norm, error) {
	if err := custom.Usable(ctx, comm, op); err != nil {
		return nil, err
	}
	e := &engine{comm: comm, cfg: cfg}
	e.call = channel.Call{Collective: op, Type: cfg.Type.String(), Op: "sum", Protocol: channel.Simple}
	if err := cfg.validate(comm.Size()); err != nil {
		return nil, custom.Invalid(comm, op, err)
	}
	if err := custom.CompareConfigs(ctx, comm, op, cfg); err != nil {
		return nil, err
	}
	n, s := &Norm{e, custom.DefaultStream(comm)}, shapeOf(cfg.Hidden*cfg.Type.Size())
	var err error
	if comm.Device() == nil {
		e.host, err = newHostExecutor(comm, cfg, s)
	} else {
		e.gpu, err = newGPUExecutor(ctx, comm, cfg, s, &e.call)
	}
	if err != nil {
		return nil, err
	}
	return n, nil
}

// On returns a cheap copy that enqueues its kernels on stream instead of the default stream.
// It makes no difference to host memory.
func (n *Norm) On(stream gpu.Stream) *Norm {
	c := Norm{stream: stream}
	if n != nil {
		c.engine = n.engine
	}
	return &c
}

// Protocol returns [channel.LL] for 2 to 8 GPUs that all map each other, and otherwise [channel.Simple].
func (n *Norm) Protocol() channel.Protocol {
	if n == nil || n.engine == nil {
		return 0
	}
	return n.call.Protocol
}

// Args are those of a call. All buffers have the Config's type, and on a GPU are aligned to 16 bytes.
type Args struct {
	// These four have the same number of whole tokens, on all ranks. In place, Dst is Src, or ResidualOut is
	// Residual, or both. An output may overlap nothing else.
	Dst, ResidualOut, Src, Residual ibchan.Buffer
	// Weight has one token.
	Weight ibchan.Buffer
	// Epsilon is finite and not negative, and the same on all ranks.
	Epsilon float32
}

var errClosed = fmt.Errorf("%w: Close was called on the Norm", ibchan.ErrClosed)

// AllReduce sums all ranks' Src, writes that plus this rank's Residual to ResidualOut, and the RMSNorm of that to Dst.
// On host memory it returns with the result. On GPU memory it returns once its kernel is enqueued, or captured in a graph,
// and the communicator's Wait and Err report how that went. After [ibchan.ErrInvalid] the call may be made again.
func (n *Norm) AllReduce(ctx context.Context, a Args) error {
	if n == nil || n.engine == nil {
		return fmt.Errorf("%w: the Norm did not come from New", ibchan.ErrInvalid)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	defer n.held.Release()
	if err := custom.Usable(ctx, n.comm, op); err != nil {
		return err
	}
	if n.host == nil && n.gpu == nil {
		return custom.Error(n.comm, op, errClosed)
	}
	if err := n.check(&a); err != nil {
		return custom.Invalid(n.comm, op, err)
	}
	call := n.call
	call.Count = a.Src.Len() / n.cfg.Type.Size()
	// The factor is odd, so that no two values of Hidden give the same digest.
	call.Digest += math.Float32bits(a.Epsilon) ^ uint32(n.cfg.Hidden)*0x9e3779b1
	if n.gpu != nil {
		return n.gpu.run(&call, &a, n.stream)
	}
	return n.host.run(ctx, &call, &a)
}

// Close frees the window once the kernels and graphs that use it are done. It involves no other rank, and may be repeated.
func (n *Norm) Close() (err error) {
	if n == nil || n.engine == nil {
		return nil
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.gpu != nil && n.gpu.window != nil {
		err = n.gpu.window.Close()
	}
	n.host, n.gpu = nil, nil
	return err
}
