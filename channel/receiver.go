package channel

import (
	"context"

	"github.com/ibchan/ibchan/internal/endpoint"
)

// A Receiver is the receiving end of a channel. One goroutine at a time may use it, and
// it is valid as long as its communicator. It keeps no slice that it is given.
type Receiver endpoint.Receiver

func (r *Receiver) impl() *endpoint.Receiver { return (*endpoint.Receiver)(r) }

// Recv fills p with the next message, which must have p's length. Another length fails the communicator
// with ibchan.ErrMismatch.
func (r *Receiver) Recv(ctx context.Context, p []byte) error { return r.impl().Recv(ctx, p) }

// Forward receives a message of n bytes and sends it on, slot by slot, with no
// copy in between. transform fills out from in, the part of the message that
// starts at offset, and keeps neither; if it is nil, the message goes unchanged.
// The length is checked as in Recv.
func (r *Receiver) Forward(ctx context.Context, to *Sender, n int, transform func(out, in []byte, offset int)) error {
	return r.impl().Forward(ctx, to.impl(), n, transform)
}

// Wait waits for n more signals. All that the peer put on this channel before
// the last of them is then visible.
func (r *Receiver) Wait(ctx context.Context, n int) error { return r.impl().Wait(ctx, n) }
