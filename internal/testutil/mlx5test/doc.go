// Package mlx5test runs rdma-core's unmodified libibverbs and libmlx5 on fake
// devices, with no root and no RDMA in the kernel.
//
// It binds the few system calls by which those two libraries reach the kernel to a
// driver in this process. The driver answers the uverbs commands, checks them as
// Linux would, and attaches the queues that the provider has allocated to the
// model of package mlx5. All else in the process, CUDA too, is left alone.
//
// The devices reach only each other, so a job's ranks must share the process. The
// package needs cgo.
//
// The model still writes the completions, so tests on these devices judge formats and calls, and say nothing of
// firmware.
package mlx5test
