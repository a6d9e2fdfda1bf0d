package trace_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/trace"
)

const us, ms = time.Microsecond, time.Millisecond

func at(d time.Duration) time.Time { return time.Unix(1_700_000_000, 0).Add(d) }

func channel(start, stop, waiting, copying, reducing time.Duration) trace.Channel {
	return trace.Channel{Start: at(start), Stop: at(stop), Waiting: waiting, Copying: copying, Reducing: reducing}
}

func call(comm string, rank int, start, stop time.Duration, channels ...trace.Channel) trace.Call {
	return trace.Call{Source: trace.Source{Comm: comm, Rank: rank}, Collective: "all_reduce", Start: at(start), Stop: at(stop), Channels: channels}
}

func record(calls ...trace.Call) trace.Recording {
	var r trace.Recorder
	for _, c := range calls {
		r.Call(c)
	}
	return r.Recording()
}

// summary has single spaces between columns.
func summary(t *testing.T, r trace.Recording) string {
	t.Helper()
	var text, plain strings.Builder
	require.NoError(t, r.WriteSummary(&text))
	for line := range strings.Lines(text.String()) {
		fmt.Fprintln(&plain, strings.Join(strings.Fields(line), " "))
	}
	return plain.String()
}

func TestLimitIsForEachRankAndSparesTheTotals(t *testing.T) {
	r := trace.Recorder{Limit: 10}
	var wg sync.WaitGroup
	for rank := range 4 {
		wg.Go(func() {
			for n := range 100 {
				c := call("a", rank, 0, 3*ms, channel(0, 3*ms, ms, 2*ms, 0), channel(0, ms, ms, 0, 0))
				c.Number = uint64(n + 1)
				r.Call(c)
				r.Post(trace.Post{Source: c.Source})
				assert.NotEmpty(t, r.Recording())
			}
		})
	}
	wg.Wait()
	require.Len(t, r.Recording(), 4)
	for i, rank := range r.Recording() {
		assert.Equal(t, i, rank.Rank)
		require.Len(t, rank.Calls, 3)
		assert.EqualValues(t, 3, rank.Calls[2].Number)
		assert.Len(t, rank.Posts, 10)
		assert.EqualValues(t, 97+90, rank.Omitted)
		assert.Equal(t, trace.Totals{Calls: 100, Posts: 100, Waiting: 100 * ms, Copying: 200 * ms}, rank.Totals)
	}
}

func TestSummary(t *testing.T) {
	failed := call("b\n", 0, 0, ms)
	failed.Failed = true
	r := append(record(
		// As on the host: one goroutine waits 2 ms, copies for 6 and reduces for 2.
		call("a", 2, 0, 10*ms, channel(0, 10*ms, 2*ms, 2*ms, ms), channel(0, 9*ms, ms, 4*ms, ms)),
		failed,
	), record(
		// As on a GPU: channels run side by side. These ranks' clock is an hour ahead.
		call("a", 0, time.Hour, time.Hour+10*ms, channel(time.Hour, time.Hour+5*ms, ms, 4*ms, 0), channel(time.Hour, time.Hour+10*ms, 7*ms, 3*ms, 0)),
		call("a", 1, time.Hour, time.Hour+9*ms, channel(time.Hour, time.Hour+9*ms, 9*ms, 0, 0)),
	)...)
	r[0].Dropped, r[1].Omitted = 5, 6
	assert.Equal(t, `Communicator "a", with times in ms
rank calls failed waiting copying reducing posts dropped omitted
0 1 0 7.000 3.000 0.000 0 0 0
1 1 0 9.000 0.000 0.000 0 0 0
2 1 0 2.000 6.000 2.000 0 5 0
The slowest is rank 2: it waited 2.000 ms, and every other at least 7.000 ms.
Dropped events are in neither these sums nor the timeline, so a rank may have waited longer.
Communicator "b\n", with times in ms
rank calls failed waiting copying reducing posts dropped omitted
0 1 1 0.000 0.000 0.000 0 0 6
No slowest rank: that takes the calls of two ranks or more.
Omitted events are in these sums, but came too late for the timeline.
`, summary(t, r))
	assert.Equal(t, "No events were recorded.\n", summary(t, nil))
}

// onRanks runs a job of three.
func onRanks(t *testing.T, cfg ibchan.Config, run func(context.Context, *ibchan.Comm) error) {
	t.Helper()
	cfg.Timeout = 30 * time.Second
	comms, err := ibchan.Local(t.Context(), 3, cfg)
	require.NoError(t, err)
	ranks, ctx := errgroup.WithContext(t.Context())
	for _, comm := range comms {
		t.Cleanup(func() { assert.NoError(t, comm.Close()) })
		ranks.Go(func() error { return run(ctx, comm) })
	}
	require.NoError(t, ranks.Wait())
}

func TestLateRankIsNamed(t *testing.T) {
	const calls = 5
	for late, transport := range []ibchan.Transport{ibchan.NVL, ibchan.IBRC, ibchan.NVL} {
		var recorder trace.Recorder
		onRanks(t, ibchan.Config{Transport: transport, Profiler: &recorder}, func(ctx context.Context, comm *ibchan.Comm) error {
			group, err := collectives.New(comm)
			data := ibchan.Host(make([]float32, 4096))
			for i := 0; i < calls && err == nil; i++ {
				if comm.Rank() == late {
					time.Sleep(60 * ms)
				}
				err = group.AllReduce(ctx, data, data, collectives.Sum)
			}
			return errors.Join(err, comm.FlushEvents(ctx))
		})
		recording := recorder.Recording()
		require.Len(t, recording, 3)
		for _, rank := range recording {
			assert.Len(t, rank.Calls, calls)
			assert.Equal(t, transport == ibchan.IBRC, len(rank.Posts) > 0)
		}
		assert.Contains(t, summary(t, recording), fmt.Sprintf("The slowest is rank %d:", late))
		assert.NotEmpty(t, draw(t, recording))
	}
}

func TestGather(t *testing.T) {
	// Rank 1's is more than one Exchange takes, and rank 2 has none.
	large := call("a", 1, ms, 2*ms, channel(ms, 2*ms, 1, 2, 3))
	large.Algorithm = strings.Repeat("0123456", 9<<20/7)
	mine := []trace.Recording{record(call("b", 0, 0, ms)), record(large), nil}
	got := make([]trace.Recording, 3)
	onRanks(t, ibchan.Config{}, func(ctx context.Context, comm *ibchan.Comm) (err error) {
		got[comm.Rank()], err = mine[comm.Rank()].Gather(ctx, comm)
		return err
	})
	assert.True(t, assert.ObjectsAreEqual([]trace.Recording{{mine[1][0], mine[0][0]}, nil, nil}, got))
}

func TestGatherNamesARankThatIsElsewhere(t *testing.T) {
	errs := make([]error, 3)
	onRanks(t, ibchan.Config{}, func(ctx context.Context, comm *ibchan.Comm) (err error) {
		if comm.Rank() == 2 {
			_, err = comm.Exchange(ctx, []byte("hello"))
		} else {
			_, errs[comm.Rank()] = trace.Recording{}.Gather(ctx, comm)
		}
		return err
	})
	assert.ErrorContains(t, errs[0], "rank 2 sent no recording")
}

func TestGatherNeedsAContextAndACommunicator(t *testing.T) {
	_, err := trace.Recording{}.Gather(t.Context(), nil)
	require.ErrorIs(t, err, ibchan.ErrInvalid)
	var noContext context.Context
	_, err = trace.Recording{}.Gather(noContext, new(ibchan.Comm))
	require.ErrorIs(t, err, ibchan.ErrInvalid)
}
