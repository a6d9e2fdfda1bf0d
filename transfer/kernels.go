package transfer

import (
	_ "embed"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/cuda"
)

//go:generate go run ../internal/cmd/cubingen kernels/pages.cu

//go:embed kernels/pages.cubins
var image []byte

// The kernels find these in pinned host memory.
//
//abigen:export
type (
	// A gpuRun is padded so that it never lies across two of the GPU's sectors.
	gpuRun struct {
		dst        uint64 `align:"32"`
		src, bytes uint64
		_          [8]byte
	}
	// A gpuHold keeps a kernel running until the host sets released.
	gpuHold struct{ released uint64 }
)

type kernels struct{ copyRuns, holdStream *cuda.Kernel }

// load is called ahead of any request, since loading a module may wait for the kernels that are running.
func (k *kernels) load(device *gpu.Device) error {
	module, err := (*cuda.Device)(device).Load(image)
	if err == nil {
		k.copyRuns, err = module.Kernel("copy_runs")
	}
	if err == nil {
		k.holdStream, err = module.Kernel("hold_stream")
	}
	return err
}
