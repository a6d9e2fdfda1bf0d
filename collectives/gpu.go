package collectives

import (
	_ "embed"
	"fmt"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/gpu"
)

//go:generate go run ../internal/fatbin/gen kernels/direct.cu kernels/executor.cu kernels/transfer.cu

var (
	//go:embed kernels/direct.fatbin
	directImage []byte
	//go:embed kernels/executor.fatbin
	executorImage []byte
	//go:embed kernels/transfer.fatbin
	transferImage []byte
)

// These mirror the kernels.
const (
	warpThreads  = 32
	controlWarps = 2           // in each group, beside its workers
	pieceBytes   = 4 << 10     // what a warp copies at once
	stagingBytes = 6 * 2 << 10 // of shared memory, for a worker that stages there
)

// byType has a kernel for each data type, and at zero one that reduces nothing.
type byType [ibchan.Float64 + 1]*gpu.Kernel

// A gpuExecutor launches the kernels.
type gpuExecutor struct {
	comm *ibchan.Comm
	tuning
	direct, execute      byType
	storeTable, transfer *gpu.Kernel

	// Launches run one after another, so all programs share these, once one needs them.
	scratch, gates, table gpu.Span
	offsets               []int
	ordered               []gpuTransfer
}

func newGPUExecutor(comm *ibchan.Comm, t tuning) (_ *gpuExecutor, err error) {
	load := func(image []byte, name string) (kernel *gpu.Kernel) {
		var module *gpu.Module
		if err == nil {
			module, err = comm.Device().Load(image)
		}
		if err == nil {
			kernel, err = module.Kernel(name)
		}
		return kernel
	}
	e := &gpuExecutor{comm: comm, tuning: t, storeTable: load(executorImage, "store_table"), transfer: load(transferImage, "transfer")}
	e.direct[0], e.execute[0] = load(directImage, "all_gather_direct"), load(executorImage, "execute_bytes")
	for typ := ibchan.Int8; typ <= ibchan.Float64; typ++ {
		e.direct[typ] = load(directImage, fmt.Sprintf("reduce_scatter_%s_%v", t.staging, typ))
		e.execute[typ] = load(executorImage, fmt.Sprint("execute_", typ))
	}
	return e, err
}
