package fault_test

import (
	"errors"
	"io"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/fault"
)

func TestErrorSaysOnlyWhatItKnows(t *testing.T) {
	for want, err := range map[string]*fault.Error{
		"ibchan: rank 0: recv (peer 2, channel 0): EOF": {Op: "recv", Peer: 2, Err: io.EOF},
		"ibchan: rank 1: recv (peer 0): EOF":            {Op: "recv", Rank: 1, Channel: fault.None, Err: io.EOF},
		"ibchan: rank 1: close: EOF":                    fault.At("close", 1, io.EOF),
		"ibchan: connect: EOF":                          fault.At("connect", fault.None, io.EOF),
		"ibchan: rank 3: EOF":                           fault.At("", 3, io.EOF),
		"ibchan: rank 0: <nil>":                         {},
	} {
		require.EqualError(t, err, want)
	}
}

func TestErrorMatchesItsKindAndItsCause(t *testing.T) {
	err := fault.At("post", 0, fault.New(fault.ErrPeerLost, "sim0: %w", io.EOF))
	require.EqualError(t, err, "ibchan: rank 0: post: sim0: EOF")
	require.ErrorIs(t, err, fault.ErrPeerLost)
	require.ErrorIs(t, err, io.EOF)
	require.NotErrorIs(t, err, fault.ErrAborted)
}

func TestMismatchListsWhatDiffersAndQuotesIt(t *testing.T) {
	mine := abi.Fingerprint{Sequence: 7, Count: 3, Root: 1, Op: [4]byte{'s', 'u', 'm'}}
	theirs := abi.Fingerprint{Sequence: 8, Count: 3, Root: 1, Op: [4]byte{'\n', 0, 0x1b}, Layout: 2}
	err := &fault.MismatchError{Rank: 4, Peer: 5, Mine: mine, Theirs: theirs}
	require.ErrorIs(t, err, fault.ErrMismatch)
	require.EqualError(t, err, "call 7 differs between ranks: sequence is 7 on rank 4 and 8 on rank 5; "+
		`operator is "sum" on rank 4 and "\n\x00\x1b" on rank 5; the digest of the plan, windows and uneven counts is 0x0 on rank 4 and 0x2 on rank 5`)
}

// An owner notes what it is told, and what callers could see at the time.
type owner struct {
	word     *fault.Word
	reported []*fault.Error
	visible  []bool
}

func (*owner) Examine(err *fault.Error) *fault.Error { return fault.At("examined", err.Rank, err.Err) }

func (o *owner) Announce(err *fault.Error) {
	o.reported, o.visible = append(o.reported, err), append(o.visible, o.word.Err() != nil)
}

func (o *owner) Halt() {
	time.Sleep(10 * time.Millisecond)
	o.visible = append(o.visible, o.word.Err() != nil)
}

func TestFirstErrorSticksAndIsReportedBeforeAnyFailReturns(t *testing.T) {
	o := new(owner)
	word := fault.NewWord(1, o)
	o.word = word
	require.NoError(t, word.Err())

	errs, seen := make([]error, 8), make([]int, 8)
	var fails sync.WaitGroup
	for i := range errs {
		fails.Go(func() {
			errs[i] = word.Fail(fault.At("op", i, errors.New("cause")))
			seen[i] = len(o.visible)
		})
	}
	fails.Wait()
	require.Equal(t, []int{2, 2, 2, 2, 2, 2, 2, 2}, seen)
	require.Equal(t, []bool{false, true}, o.visible)
	require.Equal(t, "examined", o.reported[0].Op)
	for _, err := range append(errs, word.Err()) {
		require.Same(t, o.reported[0], err)
	}
}

func TestPeerIsGoneSomeTimeAfterItFirstLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		word := fault.NewWord(2, nil)
		state := func() []bool { return []bool{word.Left(0), word.Gone(0), word.Left(1), word.Gone(1)} }
		word.Leave(1)
		time.Sleep(200 * time.Millisecond)
		require.Equal(t, []bool{false, false, true, false}, state())
		word.Leave(1)
		time.Sleep(200 * time.Millisecond)
		require.Equal(t, []bool{false, false, true, true}, state())
		require.NoError(t, word.Err())
	})
}
