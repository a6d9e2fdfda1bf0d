package norm

import (
	"cmp"
	"context"
	_ "embed"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/internal/custom"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/quick"
)

//go:generate go run ../../internal/cmd/cubingen kernels/norm.cu

//go:embed kernels/norm.cubins
var image []byte

//abigen:export
type gpuArgs struct {
	comm             ibchan.Handle
	call             channel.Fingerprint
	window           channel.WindowHandle
	dst, residualOut gpu.Ptr
	src              gpu.Ptr `cuda:"const char*"`
	residual         gpu.Ptr `cuda:"const char*"`
	weight           gpu.Ptr `cuda:"const char*"`
	// Each block has blockTokens, but the last may have fewer.
	tokens, blockTokens         uint32
	tokenBytes, pieces, workers uint32
	// paddedBytes are those of all a token's pieces.
	pieceBytes, paddedBytes uint32
	blockWindowBytes        uint32
	hidden, epsilon         float32
	// roomy says that the next kernel may start early before the peers' blocks have started.
	roomy bool
}

// These describe a block's part of the window. See kernels/ll.cuh.
//
//abigen:export
const (
	llRanks        = 8 // the most that exchange packets
	countsBytes    = 128
	displacedBytes = 128 // in a ring, behind its words
	oneShotDepth   = 4
	twoShotDepth   = 2
)

// mostBlocks fill the largest GPUs well enough, and bound the window.
const mostBlocks = 128

type gpuExecutor struct {
	comm   *ibchan.Comm
	kernel *gpu.Kernel
	window *channel.Window // nil unless the protocol is LL
	// launch has the most blocks, and args all that is the same in every call.
	launch gpu.Launch
	args   gpuArgs
	// sharers is how many times a rank's share fits into its GPU.
	sharers int
}

// newGPUExecutor adds to call what it has chosen.
func newGPUExecutor(ctx context.Context, comm *ibchan.Comm, cfg Config, s shape, call *channel.Call) (_ *gpuExecutor, err error) {
	share := max(comm.Multiprocessors(), 1)
	e := &gpuExecutor{comm: comm, sharers: custom.Sharers(comm)}
	e.args = gpuArgs{
		comm: comm.Handle(), hidden: float32(cfg.Hidden),
		tokenBytes: uint32(s.tokenBytes), pieces: uint32(s.pieces), workers: uint32(s.workers),
		pieceBytes: uint32(s.workers * warpBytes), paddedBytes: uint32(s.pieces * s.workers * warpBytes),
	}
	e.launch = gpu.Launch{
		Blocks: min(cmp.Or(cfg.Blocks, mostBlocks), mostBlocks, share), SharedBytes: int(e.args.paddedBytes),
		Prompt: true, Independent: true, Remote: true,
	}
	ranks, columns := comm.Size(), s.workers*rows
	var rings, depth, warps int
	switch {
	case ranks < 2 || ranks > llRanks || !comm.Topology().Mapped:
		call.Algorithm, warps = "simple", mostWorkers
		e.launch.Blocks = min(e.launch.Blocks, comm.Geometry().Channels)
	case ranks == 2:
		call.Algorithm, warps, rings, depth = "one_shot", s.workers+1, columns, oneShotDepth
	default:
		reducers := quick.CeilDiv(columns, ranks)
		call.Algorithm, warps, rings, depth = "two_shot", s.workers+reducers+1, columns+reducers*ranks, twoShotDepth
	}
	e.launch.Threads = warps * warpThreads
	if e.kernel, err = custom.LoadKernel(comm, image, call.Algorithm+"_"+cfg.Type.String()); err != nil {
		return nil, custom.Fail(comm, err)
	}

	// Loading can wait for running kernels, so either branch makes sure that no rank goes on until all have loaded.
	if rings == 0 {
		_, err = comm.Exchange(ctx, nil)
		return e, err
	}
	blockBytes := countsBytes + rings*(depth*warpThreads*wordBytes+displacedBytes)
	if e.window, err = comm.NewWindow(ctx, e.launch.Blocks*blockBytes); err != nil {
		return nil, err
	}
	e.args.window, e.args.blockWindowBytes = e.window.Handle(), uint32(blockBytes)
	call.Protocol, call.Digest = channel.LL, uint32(e.window.ID())
	return e, nil
}

func (e *gpuExecutor) run(call *channel.Call, a *Args, stream gpu.Stream) error {
	tokens := a.Src.Len() / int(e.args.tokenBytes)
	blockTokens := max(quick.CeilDiv(tokens, e.launch.Blocks), 1)
	launch := e.launch
	launch.Stream, launch.Blocks = stream, max(quick.CeilDiv(tokens, blockTokens), 1)
	call.Channels = launch.Blocks

	k := &e.args
	k.call, k.tokens, k.blockTokens, k.epsilon = call.Fingerprint(), uint32(tokens), uint32(blockTokens), a.Epsilon
	k.dst, k.residualOut, k.src, k.residual, k.weight = a.Dst.Ptr(), a.ResidualOut.Ptr(), a.Src.Ptr(), a.Residual.Ptr(), a.Weight.Ptr()
	// The blocks of all ranks must fit beside next kernels that take the whole share of every rank but one.
	k.roomy = e.sharers*launch.Blocks <= e.comm.Multiprocessors()
	return custom.FailUnlessRefused(e.comm, e.comm.Launch(e.kernel, launch, gpu.Arg(k)))
}
