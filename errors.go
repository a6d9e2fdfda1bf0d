package ibchan

import "github.com/ibchan/ibchan/internal/fault"

// An Error says what failed, where and why. Communicators, channels and collectives
// return a *Error: find it with [errors.As], and test its kind with [errors.Is]. It may be
// shared between goroutines, and must not be changed. Its fields are
//
//	Op      string // such as "connect" or "recv"; empty if the error is another rank's
//	Rank    int    // where it arose
//	Peer    int    // Rank, Peer and Channel are -1 if unknown or of no concern
//	Channel int
//	Err     error  // the cause, which Unwrap returns
//
// and its method Detail returns the message without the library's name and the rank.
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
