package ranktest

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
)

// Start connects a job within this process, for a test that drives all of its
// ranks itself. They are closed when the test ends.
func Start(t testing.TB, job Job) []Rank {
	t.Helper()
	comms, err := ibchan.Local(t.Context(), job.Ranks, job.config(t))
	require.NoError(t, err)
	ranks := make([]Rank, len(comms))
	for i, comm := range comms {
		ranks[i].Comm = comm
	}
	t.Cleanup(func() {
		// A mismatch that the test has seen on one rank may reach another during its Close.
		differed := slices.ContainsFunc(ranks, func(r Rank) bool { return errors.Is(r.Err(), ibchan.ErrMismatch) })
		for _, r := range ranks {
			// The test has judged Close already if it ended the rank itself.
			ended := r.Err() != nil
			if err := r.Close(); err != nil && !ended && (!differed || !errors.Is(err, ibchan.ErrMismatch)) {
				t.Errorf("closing rank %d: %v", r.Rank(), err)
			}
			require.NoError(t, r.Stream.Close())
		}
	})
	for i, comm := range comms {
		job.Path.Check(t, comm)
		if device := comm.Device(); device != nil {
			ranks[i].Stream, err = device.NewStream()
			require.NoError(t, err)
		}
	}
	return ranks
}

// All calls f on all ranks at once, and returns the errors by rank.
func All(ranks []Rank, f func(r Rank) error) []error {
	errs := make([]error, len(ranks))
	var calls sync.WaitGroup
	for i, r := range ranks {
		calls.Go(func() { errs[i] = f(r) })
	}
	calls.Wait()
	return errs
}

// Finish is [All], and then waits for the kernels that f has enqueued.
func Finish(ctx context.Context, ranks []Rank, f func(r Rank) error) []error {
	return All(ranks, func(r Rank) error {
		if err := f(r); err != nil {
			return err
		}
		return r.Wait(ctx)
	})
}

// Windows returns each rank's part of a new window.
func Windows(t testing.TB, ranks []Rank, n int) []*channel.Window {
	t.Helper()
	windows := make([]*channel.Window, len(ranks))
	require.NoError(t, errors.Join(All(ranks, func(r Rank) (err error) {
		windows[r.Rank()], err = r.NewWindow(t.Context(), n)
		return err
	})...))
	return windows
}

// Ends returns this rank's ends of one channel to a peer and of the one back.
func (r Rank) Ends(t testing.TB, peer, ch int) (*channel.Sender, *channel.Receiver) {
	t.Helper()
	to, err := r.Sender(peer, ch)
	require.NoError(t, err)
	from, err := r.Receiver(peer, ch)
	require.NoError(t, err)
	return to, from
}

// patience is shorter than a job's own timeout, which must not be what ends a wait.
const patience = 15 * time.Second

// Failure waits until the communicator has failed, and returns its error.
func (r Rank) Failure(t testing.TB) error {
	t.Helper()
	require.Eventually(t, func() bool { return r.Err() != nil }, patience, time.Millisecond, "rank %d did not fail", r.Rank())
	return r.Err()
}

// Calls are running on goroutines of their own.
type Calls chan error

// Go starts calls.
func Go(calls ...func() error) Calls {
	results := make(Calls, len(calls))
	for _, call := range calls {
		go func() { results <- call() }()
	}
	return results
}

// Next returns the result of the next call to return.
func (c Calls) Next(t testing.TB) error {
	t.Helper()
	select {
	case err := <-c:
		return err
	case <-time.After(patience):
		t.Fatalf("no call returned in %v", patience)
		return nil
	}
}

// RequireBlocked fails the test if a call returns within a short time.
func (c Calls) RequireBlocked(t testing.TB) {
	t.Helper()
	select {
	case err := <-c:
		t.Fatalf("a call that should be waiting returned %v", err)
	case <-time.After(30 * time.Millisecond):
	}
}

// RequireError fails the test unless err is of the kind and says text.
func RequireError(t testing.TB, err, kind error, text string) {
	t.Helper()
	require.ErrorContains(t, err, text)
	require.ErrorIs(t, err, kind)
}
