// Package custom has what the collectives of models share. The standard collectives use its errors too.
package custom

import (
	"context"
	"errors"
	"fmt"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/private"
)

// Error returns the error of an operation on comm.
func Error(comm *ibchan.Comm, op string, err error) error {
	return &ibchan.Error{Op: op, Rank: comm.Rank(), Peer: -1, Channel: -1, Err: err}
}

// Invalid is [Error] for a call that is refused, and has done nothing.
func Invalid(comm *ibchan.Comm, op string, cause error) error {
	return Error(comm, op, fmt.Errorf("%w: %w", ibchan.ErrInvalid, cause))
}

// Usable says why no call can begin on comm. A context that has ended fails the communicator, since
// peers would wait for this rank, and a call on a GPU has no wait that would notice.
func Usable(ctx context.Context, comm *ibchan.Comm, op string) error {
	switch {
	case comm == nil:
		return fmt.Errorf("%w: the communicator is nil", ibchan.ErrInvalid)
	case ctx == nil:
		return Invalid(comm, op, errors.New("the context is nil"))
	case ctx.Err() != nil:
		comm.Abort(context.Cause(ctx))
	}
	return comm.Err()
}

// Fail ends the communicator for a call that cannot be finished, since peers would wait for the rest of it.
func Fail(comm *ibchan.Comm, cause error) error {
	if errors.Is(cause, ibchan.ErrInvalid) {
		cause = errors.New(cause.Error()) // That kind would tell the caller that no harm was done.
	}
	comm.Abort(private.CallFailed(cause)) // Otherwise peers under the C library would take this rank to have left.
	return comm.Err()
}

// FailUnlessRefused takes the result of a call's first step. A refusal leaves the caller free to make the call again.
func FailUnlessRefused(comm *ibchan.Comm, err error) error {
	if err == nil || errors.Is(err, ibchan.ErrInvalid) {
		return err
	}
	return Fail(comm, err)
}

// CompareConfigs is a collective call, which returns [ibchan.ErrMismatch] unless all ranks give the same.
func CompareConfigs(ctx context.Context, comm *ibchan.Comm, op string, config any) error {
	all, err := comm.Exchange(ctx, fmt.Appendf(nil, "%+v", config))
	for rank, theirs := range all {
		if string(theirs) != string(all[0]) {
			return Error(comm, op, fmt.Errorf("%w: rank 0 has %.200q, and rank %d has %.200q", ibchan.ErrMismatch, all[0], rank, theirs))
		}
	}
	return err
}

// DefaultStream returns that of the rank's GPU, or the zero stream on host memory.
func DefaultStream(comm *ibchan.Comm) gpu.Stream {
	if comm.Device() == nil {
		return gpu.Stream{}
	}
	return comm.Device().Stream(0)
}

// Sharers returns how many times a rank's share of multiprocessors fits into its GPU.
func Sharers(comm *ibchan.Comm) int {
	return comm.Device().Multiprocessors() / max(comm.Multiprocessors(), 1)
}

// LoadKernel loads one kernel of an image on the rank's GPU.
func LoadKernel(comm *ibchan.Comm, image []byte, name string) (*gpu.Kernel, error) {
	module, err := comm.Device().Load(image)
	if err != nil {
		return nil, err
	}
	return module.Kernel(name)
}
