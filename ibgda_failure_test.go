package ibchan_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/mlx5"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

// A nicFault is a status, the syndrome that mlx5dv.h has for it, and its kind of error.
type nicFault struct {
	status ib.Status
	code   uint8
	kind   error
}

var (
	noAnswer   = nicFault{ib.RetriesExceeded, 0x15, ibchan.ErrPeerLost}
	refusedKey = nicFault{ib.RemoteAccessError, 0x13, ibchan.ErrAborted}

	putSignal   = step{Verb: ranktest.PutSignal, Bytes: slotBytes}
	awaitSignal = step{Verb: ranktest.Wait, Bytes: slotBytes}
)

// failingDuet has two lanes, and puts go by the second.
func failingDuet(t *testing.T, path ranktest.Path) duet {
	t.Helper()
	return newDuet(t, ranktest.Job{Path: path, Ranks: 3, Config: small}, sim.Config{NICs: 2}, slotBytes)
}

// requireFound fails unless err is f, on a NIC of the rank's, and returns who found it.
func (f nicFault) requireFound(t *testing.T, err error, rank int, nic string) (op string) {
	t.Helper()
	ranktest.RequireError(t, err, f.kind, "mlx5 model on "+nic)
	require.ErrorIs(t, err, f.status)
	var syndrome mlx5.Syndrome
	require.ErrorAs(t, err, &syndrome)
	require.Equal(t, f.code, syndrome.Code)
	require.NotZero(t, syndrome.Vendor)
	var e *ibchan.Error
	require.ErrorAs(t, err, &e)
	require.Equal(t, []int{rank, 2 - rank, 1}, []int{e.Rank, e.Peer, e.Channel}, "rank, peer and channel")
	return e.Op
}

// requireHeard fails unless err is another rank's report of f.
func (f nicFault) requireHeard(t *testing.T, err error, rank int) {
	t.Helper()
	ranktest.RequireError(t, err, f.kind, fmt.Sprintf("syndrome %#02x", f.code))
	require.ErrorContains(t, err, fmt.Sprintf("ibchan: rank %d: ", rank))
}

// requireEnded fails unless the kernels, if any, leave well before their deadline.
func (d duet) requireEnded(t *testing.T) {
	t.Helper()
	for _, p := range []*ranktest.Player{d.sender, d.receiver} {
		require.Eventually(t, func() bool {
			done, err := p.Stream.Done()
			return p.Device() == nil || done && err == nil
		}, 10*time.Second, time.Millisecond)
	}
}

func playing(p *ranktest.Player, steps ...step) ranktest.Calls {
	return ranktest.Go(func() error { return p.Play(steps...) })
}

func TestIBGDAOwnerFindsAnErrorCompletion(t *testing.T) {
	eachDoorbell(t, func(t *testing.T, path ranktest.Path) {
		owner := map[ibchan.Memory]string{ibchan.HostMemory: "flush", ibchan.GPUMemory: "kernel"}[path.Memory]
		// The write asks for no completion, and the signal does.
		for passed, f := range []nicFault{noAnswer, refusedKey} {
			// The host's watcher is as entitled to find it, and now and then does.
			for tries, op := 0, ""; op != owner; tries++ {
				require.Less(t, tries, 10, "it is always found by %q", op)
				d := failingDuet(t, path)
				waiting := playing(d.receiver, awaitSignal)
				waiting.RequireBlocked(t)
				for range passed {
					d.fabric.Fail(0, 2, ib.Success)
				}
				d.fabric.Fail(0, 2, f.status)
				op = f.requireFound(t, playing(d.sender, putSignal, step{Verb: ranktest.Flush}).Next(t), 0, "sim1")
				f.requireHeard(t, waiting.Next(t), 0)
				d.requireEnded(t)
				d.receiver.Seen.RequireSentinels(0, slotBytes)
			}
		}
	})
}

// A rank that waits for an answer has no reason to look at its completions.
func TestIBGDAWatcherFindsAnErrorCompletion(t *testing.T) {
	eachDoorbell(t, func(t *testing.T, path ranktest.Path) {
		d := failingDuet(t, path)
		d.fabric.Fail(0, 2, noAnswer.status)
		sender, receiver := playing(d.sender, putSignal, awaitSignal), playing(d.receiver, awaitSignal)
		require.Equal(t, "post", noAnswer.requireFound(t, sender.Next(t), 0, "sim1"))
		noAnswer.requireHeard(t, receiver.Next(t), 0)
		d.requireEnded(t)
		d.receiver.Window.RequireSentinels(0, slotBytes)

		// Credits are expendable only once their peer has closed.
		d = failingDuet(t, path)
		d.fabric.Fail(2, 0, refusedKey.status)
		sender = playing(d.sender, step{Verb: ranktest.Send, Bytes: 1}, awaitSignal)
		receiver = playing(d.receiver, step{Verb: ranktest.Recv, Bytes: 1}, awaitSignal)
		require.Equal(t, "post", refusedKey.requireFound(t, receiver.Next(t), 2, "sim0"))
		refusedKey.requireHeard(t, sender.Next(t), 2)
		d.requireEnded(t)
	})
}

func TestIBGDACloseDoesNotHideAnErrorCompletion(t *testing.T) {
	eachDoorbell(t, func(t *testing.T, path ranktest.Path) {
		d := failingDuet(t, path)
		d.fabric.Fail(0, 2, refusedKey.status)
		completions := d.model.Stats().CQEs
		_ = d.sender.Play(putSignal) // It fails only if the watcher was quick.
		// On a busy host the model may take longer than Close waits.
		require.Eventually(t, func() bool { return d.model.Stats().CQEs > completions }, 15*time.Second, time.Millisecond)
		require.NoError(t, d.sender.Close())
		refusedKey.requireFound(t, d.sender.Err(), 0, "sim1")
		refusedKey.requireHeard(t, d.receiver.Failure(t), 0)
	})
}

// To take the fifth slot the receiver needs a free queue entry, and so finds its failed credits.
func TestIBGDAFailedCreditsLoseNothing(t *testing.T) {
	const n = 5 * slotBytes
	slots := func(verb ranktest.Verb, first, count int) step {
		return step{Verb: verb, Offset: first * slotBytes, Bytes: count * slotBytes}
	}
	eachDoorbell(t, func(t *testing.T, path ranktest.Path) {
		cfg := small
		cfg.Geometry.QueueDepth = 4
		d := newDuet(t, ranktest.Job{Path: path, Ranks: 2, Config: cfg}, sim.Config{}, n)
		d.play(t, []step{slots(ranktest.Send, 0, 1), slots(ranktest.Send, 1, 3), slots(ranktest.Send, 4, 1)}, []step{slots(ranktest.Recv, 0, 1)})
		require.NoError(t, d.sender.Close())

		completions, arrived := d.model.Stats().CQEs, d.fabric.Stats().FetchAdds
		require.NoError(t, d.receiver.Play(slots(ranktest.Recv, 1, 3)))
		require.Eventually(t, func() bool { return d.model.Stats().CQEs >= completions+3 }, 15*time.Second, time.Millisecond)
		require.Equal(t, arrived, d.fabric.Stats().FetchAdds, "the credits must have failed")
		time.Sleep(600 * time.Millisecond) // until the watcher has seen them
		require.NoError(t, errors.Join(d.receiver.Play(slots(ranktest.Recv, 4, 1)), d.receiver.Err()))
		d.receiver.Window.RequirePattern(0, n, ranktest.PatternOf(1), 0)
	})
}
