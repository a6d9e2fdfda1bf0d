// Package verbs is the NIC for InfiniBand, RoCE v2 and Soft-RoCE.
//
// It opens libibverbs.so.1 at run time, or the library that IBCHAN_LIBIBVERBS
// names, so building it takes cgo but none of rdma-core's files.
//
// Its NICs implement [ib.DirectNIC], which works on mlx5 devices. That opens
// libmlx5.so.1 on first use, or the library that IBCHAN_LIBMLX5 names, which must
// be the one that libibverbs has as its provider.
//
// Small writes from host memory travel inside their work requests. The NIC
// copies such a source when it is posted, so it must be ready by then.
package verbs

import (
	"context"
	"errors"

	"github.com/ibchan/ibchan/ib"
)

// ErrUnavailable reports that this process cannot use RDMA. The error that
// wraps it gives the reason and the remedy.
var ErrUnavailable = errors.New("verbs is unavailable")

// A Fabric is the host's RDMA devices. The zero value is ready to use.
type Fabric struct{ Settings }

var _ ib.Fabric = Fabric{}

// Name returns "verbs".
func (Fabric) Name() string { return "verbs" }

// Open returns a NIC for each port that the settings choose for member, from the
// ports' tables as they are now. The settings also limit [ib.Member.Ports].
// If there is none, the error wraps [ErrUnavailable].
func (f Fabric) Open(ctx context.Context, member ib.Member) ([]ib.NIC, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	return open(f.Settings, member)
}

// Probe returns nil if the library loads and lists a device, and otherwise an
// error that wraps [ErrUnavailable].
func Probe() error { return probe() }
