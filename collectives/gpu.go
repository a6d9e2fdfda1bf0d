package collectives

import (
	_ "embed"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/internal/custom"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/dtype"
	"github.com/ibchan/ibchan/internal/private"
)

//go:generate go run ../internal/cmd/cubingen kernels/direct.cu kernels/executor.cu kernels/ll.cu kernels/transfer.cu kernels/zero_copy.cu

var (
	//go:embed kernels/direct.cubins
	directImage []byte
	//go:embed kernels/executor.cubins
	executorImage []byte
	//go:embed kernels/ll.cubins
	llImage []byte
	//go:embed kernels/transfer.cubins
	transferImage []byte
	//go:embed kernels/zero_copy.cubins
	zeroCopyImage []byte
)

//abigen:export
const (
	warpThreads  = 32
	controlWarps = 2           // in each group, beside its workers
	pieceBytes   = 4 << 10     // what a warp copies at once
	stagingBytes = 6 * 2 << 10 // of shared memory, for a worker that stages there
)

// fixedSharedBytes bounds the shared memory that a kernel declares statically.
const fixedSharedBytes = 1 << 10

// byType has a kernel for each data type, and at zero one that reduces nothing.
type byType [dtype.Limit]*gpu.Kernel

func (k *byType) of(c *call) *gpu.Kernel {
	if c.reduces() {
		return k[c.typ]
	}
	return k[0]
}

// A gpuExecutor launches the kernels.
type gpuExecutor struct {
	comm *ibchan.Comm
	// sharers counts the job's ranks on this GPU.
	sharers                                              int
	direct, scaledDirect, execute, ll, llBatch, zeroCopy byType
	transfer, transferMapped, relay                      *gpu.Kernel
	storeTable, offerBuffers, empty                      *gpu.Kernel

	// Launches run one after another, so all programs share these, once one needs them.
	scratch, gates, table, offers gpu.Span

	// A call builds its table in these, which are kept so that it allocates nothing.
	offsets   []int
	flows     []gpuFlow
	weights   []int // by flow
	transfers []gpuTransfer
	entries   []byte
	offer     offer
}

func newGPUExecutor(comm *ibchan.Comm) (*gpuExecutor, error) {
	l := loader{comm: comm}
	e := &gpuExecutor{comm: comm, sharers: private.Of(comm).Sharers}
	e.transfer, e.transferMapped = l.load(transferImage, "transfer"), l.load(transferImage, "transfer_mapped")
	e.relay, e.offerBuffers = l.load(transferImage, "relay"), l.load(zeroCopyImage, "offer")
	e.storeTable, e.empty = l.load(executorImage, "store_table"), l.load(executorImage, "empty")
	for typ := range ibchan.DataType(len(byType{})) {
		l.loadType(e, typ, directImage, executorImage, llImage)
		e.zeroCopy[typ] = l.load(zeroCopyImage, "zero_copy_"+elementName(typ))
		e.llBatch[typ] = l.load(llImage, "ll_batch_"+elementName(typ))
	}
	return e, l.err
}

func (e *gpuExecutor) handle() abi.Comm { return private.Of(e.comm).Handle(abi.VCCollective) }

// roomy reports whether a launch leaves room for the peers that share the GPU, even if all other ranks' next
// collectives have started early. The call may then let the next kernel start before it ends.
func (e *gpuExecutor) roomy(blocks int) bool {
	return blocks+(e.sharers-1)*(blocks+e.comm.Geometry().Channels) <= e.comm.Device().Multiprocessors()
}

// A loader loads kernels until one fails.
type loader struct {
	comm *ibchan.Comm
	err  error
}

func (l *loader) load(image []byte, name string) (kernel *gpu.Kernel) {
	if l.err == nil {
		kernel, l.err = custom.LoadKernel(l.comm, image, name)
	}
	return kernel
}

func (l *loader) loadType(e *gpuExecutor, typ ibchan.DataType, direct, executor, ll []byte) {
	name := "all_gather_direct"
	if typ != 0 {
		name = "reduce_scatter_" + typ.String()
		e.scaledDirect[typ] = l.load(direct, "reduce_scatter_scaled_"+typ.String())
	}
	e.direct[typ] = l.load(direct, name)
	e.execute[typ] = l.load(executor, "execute_"+elementName(typ))
	e.ll[typ] = l.load(ll, "ll_"+elementName(typ))
}

func elementName(typ ibchan.DataType) string {
	if typ == 0 {
		return "bytes"
	}
	return typ.String()
}
