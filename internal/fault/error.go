// Package fault holds ibchan's errors and the sticky word that ends every wait.
package fault

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/ibchan/ibchan/internal/abi"
)

// The kinds of error. Package ibchan exports and explains them.
var (
	ErrInvalid  = errors.New("invalid argument")
	ErrMismatch = errors.New("ranks disagree")
	ErrPeerLost = errors.New("peer lost")
	ErrAborted  = errors.New("aborted")
	ErrTimeout  = os.ErrDeadlineExceeded
	ErrClosed   = os.ErrClosed
)

// None is the rank, peer or channel of an error that has none.
const None = -1

// An Error says what failed, where and why.
type Error struct {
	// Op is the operation, such as "connect" or "recv". It is empty if the error
	// is another rank's.
	Op string
	// Rank is where the error arose. Rank, Peer and Channel are -1 if unknown or
	// of no concern.
	Rank    int
	Peer    int
	Channel int
	Err     error
}

func (e *Error) Error() string {
	if e.Rank == None {
		return "ibchan: " + e.Detail()
	}
	return fmt.Sprintf("ibchan: rank %d: %s", e.Rank, e.Detail())
}

// Detail is the message without the library's name and the rank.
func (e *Error) Detail() string {
	if e.Op == "" {
		return fmt.Sprint(e.Err)
	}
	where := ""
	switch {
	case e.Peer != None && e.Channel != None:
		where = fmt.Sprintf(" (peer %d, channel %d)", e.Peer, e.Channel)
	case e.Peer != None:
		where = fmt.Sprintf(" (peer %d)", e.Peer)
	}
	return fmt.Sprintf("%s%s: %v", e.Op, where, e.Err)
}

func (e *Error) Unwrap() error { return e.Err }

// At returns an Error that concerns no one peer.
func At(op string, rank int, err error) *Error {
	return &Error{Op: op, Rank: rank, Peer: None, Channel: None, Err: err}
}

// New is like fmt.Errorf, and the result also matches kind without saying so.
func New(kind error, format string, args ...any) error {
	return &kindError{kind, fmt.Errorf(format, args...)}
}

type kindError struct{ kind, err error }

func (e *kindError) Error() string   { return e.err.Error() }
func (e *kindError) Unwrap() []error { return []error{e.kind, e.err} }

// Invalid returns the error for a bad argument to op.
func Invalid(op string, rank int, format string, args ...any) *Error {
	return At(op, rank, New(ErrInvalid, format, args...))
}

// NilContext returns the error for an op that was given no context.
func NilContext(op string, rank int) *Error { return Invalid(op, rank, "the context is nil") }

// A MismatchError is an [ErrMismatch] that says how the calls of two ranks differ.
type MismatchError struct {
	Rank, Peer   int
	Mine, Theirs abi.Fingerprint
}

func (e *MismatchError) Unwrap() error { return ErrMismatch }

func (e *MismatchError) Error() string {
	rank, peer, mine, theirs := e.Rank, e.Peer, &e.Mine, &e.Theirs
	a, b := describe(mine), describe(theirs)
	var differences []string
	for i := range a {
		if a[i].value != b[i].value {
			differences = append(differences,
				fmt.Sprintf("%s is %s on rank %d and %s on rank %d", a[i].name, a[i].value, rank, b[i].value, peer))
		}
	}
	// Only a user's own collectives count messages, so this means nothing between calls that differ.
	switch unread := int16(theirs.Count>>abi.CountBits - mine.Count>>abi.CountBits); {
	case len(differences) > 0:
	case unread > 0:
		differences = append(differences, fmt.Sprintf("rank %d has not received all messages that rank %d sent before it", rank, peer))
	default:
		differences = append(differences, fmt.Sprintf("rank %d received messages of rank %d's call before it began its own", rank, peer))
	}
	what := "a message"
	if mine.Sequence != 0 {
		what = fmt.Sprint("call ", mine.Sequence)
	}
	return fmt.Sprintf("%s differs between ranks: %s", what, strings.Join(differences, "; "))
}

// PeerAhead is the cause of a wait for a message that cannot come, since the peer has begun a collective
// that this rank has not.
func PeerAhead(awaited abi.Awaited, peer int, call *abi.Fingerprint) error {
	return New(ErrMismatch, "%v: rank %d has gone on to %s without sending or receiving what this rank waits for", awaited, peer, NameCall(call))
}

// NameCall returns a call's number and collective, for a message.
func NameCall(f *abi.Fingerprint) string {
	return fmt.Sprintf("call %d (%s)", f.Sequence, name(f.Collective[:]))
}

// name quotes a field of a fingerprint, which may be a peer's.
func name(b []byte) string { return strconv.Quote(string(bytes.TrimRight(b, "\x00"))) }

type field struct{ name, value string }

func describe(f *abi.Fingerprint) []field {
	count, typ := fmt.Sprint(f.Count&(1<<abi.CountBits-1)), name(f.Type[:])
	if typ == strconv.Quote(abi.BytesType) {
		count += " bytes"
	}
	digest := "the digest of the plan, windows and uneven counts"
	if name(f.Collective[:]) == strconv.Quote(abi.BatchName) {
		digest = "the digest of the batch's calls"
	}
	return []field{
		{"sequence", fmt.Sprint(f.Sequence)},
		{"collective", name(f.Collective[:])},
		{"count", count},
		{"type", typ},
		{"operator", name(f.Op[:])},
		{"root", fmt.Sprint(f.Root)},
		{"plan", name(f.Plan[:])},
		{"channels", fmt.Sprint(f.Channels)},
		{digest, fmt.Sprintf("%#x", f.Layout)},
	}
}
