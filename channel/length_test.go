package channel_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

// requireMismatch checks the error of rank 1, which receives, and that rank 0 gets it too.
func requireMismatch(t *testing.T, ranks []ranktest.Rank, err error, sent, expected int) {
	t.Helper()
	text := fmt.Sprintf("a message differs between ranks: count is %d bytes on rank 1 and %d bytes on rank 0", expected, sent)
	ranktest.RequireError(t, err, ibchan.ErrMismatch, text)
	ranktest.RequireError(t, ranks[0].Failure(t), ibchan.ErrMismatch, text)
}

// fillSlots sends p a slot at a time, in place.
func fillSlots(t *testing.T, to *channel.Sender, p []byte) (err error) {
	step := channel.Step{To: []*channel.Sender{to}}
	for ; len(p) > 0 && err == nil; p = p[min(len(p), slotBytes):] {
		err = step.Run(t.Context(), min(len(p), slotBytes), func(out, _ [][]byte) { copy(out[0], p) })
	}
	return err
}

func TestWrongLengthFailsBothRanks(t *testing.T) {
	ranktest.Each(t, ranktest.HostPaths, func(t *testing.T, path ranktest.Path) {
		for i, c := range [][2]int{{8, 9}, {9, 8}, {slotBytes - 1, slotBytes}, {slotBytes, 1}, {slotBytes, 2 * slotBytes}, {2 * slotBytes, slotBytes}} {
			sent, expected := c[0], c[1]
			ranks := ranktest.Start(t, ranktest.Job{Path: path, Ranks: 2, Config: small})
			to, _ := ranks[0].Ends(t, 1, 1)
			back, from := ranks[1].Ends(t, 0, 1)
			// Each case takes another slot of the ring, and another lane.
			for range i {
				require.NoError(t, errors.Join(to.Send(t.Context(), make([]byte, expected)), from.Recv(t.Context(), make([]byte, expected))))
			}
			require.NoError(t, to.Send(t.Context(), make([]byte, sent)))
			if i%3 == 2 {
				requireMismatch(t, ranks, from.Forward(t.Context(), back, expected, nil), sent, expected)
				continue
			}
			got := ranktest.Sentinels(expected)
			requireMismatch(t, ranks, from.Recv(t.Context(), got), sent, expected)
			ranktest.RequireBytes(t, ranktest.Sentinels(expected), got, "the buffer")
		}
	})
}

func TestRecvChecksEveryKindOfSender(t *testing.T) {
	const sent, expected = slotBytes + 5, slotBytes + 6
	for name, send := range map[string]func(t *testing.T, ranks []ranktest.Rank, to *channel.Sender) error{
		"Step": func(t *testing.T, _ []ranktest.Rank, to *channel.Sender) error {
			return fillSlots(t, to, make([]byte, sent))
		},
		"Post": func(t *testing.T, ranks []ranktest.Rank, to *channel.Sender) error {
			w := ranktest.Windows(t, ranks, sent)[0]
			return errors.Join(to.Post(t.Context(), w.Slice(0, slotBytes)), to.Post(t.Context(), w.Slice(slotBytes, sent-slotBytes)))
		},
		"Forward": func(t *testing.T, ranks []ranktest.Rank, to *channel.Sender) error {
			_, from := ranks[0].Ends(t, 1, 0)
			back, _ := ranks[1].Ends(t, 0, 0)
			return errors.Join(back.Send(t.Context(), make([]byte, sent)), from.Forward(t.Context(), to, sent, nil))
		},
	} {
		t.Run(name, func(t *testing.T) {
			ranktest.Each(t, []ranktest.Path{ranktest.HostNVL, ranktest.HostSim}, func(t *testing.T, path ranktest.Path) {
				ranks := ranktest.Start(t, ranktest.Job{Path: path, Ranks: 2, Config: small})
				to, _ := ranks[0].Ends(t, 1, 0)
				_, from := ranks[1].Ends(t, 0, 0)
				require.NoError(t, send(t, ranks, to))
				requireMismatch(t, ranks, from.Recv(t.Context(), make([]byte, expected)), sent, expected)
			})
		})
	}
}

func TestFullDeepRingKeepsEveryLength(t *testing.T) {
	const deep = 70
	cfg := ibchan.Config{Geometry: ibchan.Geometry{Channels: 1, ChannelBytes: deep * 16, Depth: deep, QueueDepth: deep}}
	ranktest.Each(t, []ranktest.Path{ranktest.HostNVL, ranktest.HostSim, ranktest.HostGDASim}, func(t *testing.T, path ranktest.Path) {
		ranks := ranktest.Start(t, ranktest.Job{Path: path, Ranks: 2, Config: cfg})
		to, _ := ranks[0].Ends(t, 1, 0)
		_, from := ranks[1].Ends(t, 0, 0)
		for i := range deep {
			require.NoError(t, to.Send(t.Context(), ranktest.PatternOf(i).Bytes(1+i%16)))
		}
		requireMessage(t, from, ranktest.PatternOf(0).Bytes(1))
		requireMismatch(t, ranks, from.Recv(t.Context(), make([]byte, 3)), 2, 3)
	})
}

// Full slots come without a length, so the receiver finds those of earlier messages.
func TestMessagesMeetSlotsInPlace(t *testing.T) {
	eachPath(t, 2, func(t *testing.T, r ranktest.Rank) {
		to, from := r.Ends(t, 1-r.Rank(), 0)
		step := channel.Step{From: []*channel.Receiver{from}}
		for i, n := range lengths {
			want := ranktest.PatternOf(i).Bytes(n)
			if r.Rank() == 0 {
				require.NoError(t, errors.Join(fillSlots(t, to, want), to.Send(t.Context(), want)))
				continue
			}
			requireMessage(t, from, want)
			got := []byte{}
			for len(got) < n {
				require.NoError(t, step.Run(t.Context(), min(n-len(got), slotBytes), func(_, in [][]byte) { got = append(got, in[0]...) }))
			}
			ranktest.RequireBytes(t, want, got, "the slots")
		}
	})
}

func TestLengthsTakeFewWrites(t *testing.T) {
	job, fabric := onSim(2, ibchan.Geometry{Channels: 1, ChannelBytes: 16 * slotBytes, Depth: 16}, sim.Config{})
	to, _ := ranktest.Start(t, job)[0].Ends(t, 1, 0)
	for n, want := range map[int]uint64{1: 1 + 1, 5 * slotBytes: 5 + 1, 5*slotBytes + 1: 6 + 2} {
		before := fabric.Stats().Writes
		require.NoError(t, errors.Join(to.Send(t.Context(), make([]byte, n)), to.Flush(t.Context())))
		require.Equal(t, want, fabric.Stats().Writes-before, "%d bytes", n)
	}
}

// The link fails after the length, the data or the signal of a message has arrived, and the sender does not learn which.
func TestLengthOutlivesAFailover(t *testing.T) {
	for arrived := 1; arrived <= 3; arrived++ {
		job, fabric := onSim(2, small.Geometry, sim.Config{})
		ranks := ranktest.Start(t, job)
		to, _ := ranks[0].Ends(t, 1, 0)
		_, from := ranks[1].Ends(t, 0, 0)
		fabric.LoseAcks(0, 1, arrived)
		want := ranktest.PatternOf(arrived).Bytes(7)
		require.NoError(t, errors.Join(to.Send(t.Context(), want), to.Send(t.Context(), want), to.Flush(t.Context())))
		counters, err := ranks[0].Counters()
		require.NoError(t, err)
		require.Positive(t, counters.Failovers)
		requireMessage(t, from, want)
		requireMismatch(t, ranks, from.Recv(t.Context(), make([]byte, 8)), 7, 8)
	}
}
