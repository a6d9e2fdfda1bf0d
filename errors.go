package ibchan

import "github.com/ibchan/ibchan/internal/fault"

// An Error says what failed, on which rank, with which peer and channel, and
// why. Test its kind with [errors.Is].
type Error = fault.Error

var (
	// ErrInvalid is a bad argument or setting. Nothing was sent.
	ErrInvalid = fault.ErrInvalid
	// ErrMismatch is a setting or a call on which ranks differ.
	ErrMismatch = fault.ErrMismatch
	// ErrPeerLost is a rank that died, cannot be reached, or closed while it was
	// still needed.
	ErrPeerLost = fault.ErrPeerLost
	// ErrAborted is a call of [Comm.Abort], or another rank's failure that is of
	// no other kind.
	ErrAborted = fault.ErrAborted
	// ErrTimeout is a wait that outlasted [Config.Timeout]. It is
	// [os.ErrDeadlineExceeded].
	ErrTimeout = fault.ErrTimeout
	// ErrClosed is a call on a closed communicator. It is [os.ErrClosed].
	ErrClosed = fault.ErrClosed
)

var errNotConnected = fault.Invalid("", fault.None, "the communicator did not come from Connect or Local")

func (c *Comm) invalid(op, format string, args ...any) error {
	return fault.Invalid(op, c.Rank(), format, args...)
}
