package channel_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

func TestLabelsGoAheadOfMessages(t *testing.T) {
	eachPath(t, 2, func(t *testing.T, r ranktest.Rank) {
		ctx := t.Context()
		to, from := r.Ends(t, 1-r.Rank(), 0)
		for n := range 2 * depth {
			want := ranktest.PatternOf(n).Bytes(n * 30)
			if r.Rank() == 0 {
				require.NoError(t, errors.Join(to.Announce(ctx, channel.Label{Count: n, Type: "bfloat16 here"}), to.Send(ctx, want)))
			} else {
				require.NoError(t, from.Expect(ctx, channel.Label{Count: n, Type: "bfloat16 there"}))
				requireMessage(t, from, want)
			}
		}
		require.NoError(t, makeCall(ctx, r, channel.Call{}))
	})
}

func TestWrongLabelFailsBothRanks(t *testing.T) {
	for text, expected := range map[string]channel.Label{
		"count is 4294967301 on rank 1 and 5 on rank 0":    {Count: 5 + 1<<32, Type: "int8"},
		`type is "uint8" on rank 1 and "int8" on rank 0`:   {Count: 5, Type: "uint8"},
		`count is 0 on rank 1 and 5 on rank 0; type is ""`: {},
	} {
		ranks := ranktest.Start(t, ranktest.Job{Path: ranktest.HostNVL, Ranks: 2, Config: small})
		to, _ := ranks[0].Ends(t, 1, 0)
		_, from := ranks[1].Ends(t, 0, 0)
		require.NoError(t, to.Announce(t.Context(), channel.Label{Count: 5, Type: "int8"}))
		for _, err := range []error{from.Expect(t.Context(), expected), ranks[0].Failure(t)} {
			ranktest.RequireError(t, err, ibchan.ErrMismatch, "a message differs between ranks: "+text)
		}
	}
}

func TestCallFindsAMessageThatNobodyReceived(t *testing.T) {
	ranktest.Each(t, ranktest.HostPaths, func(t *testing.T, path ranktest.Path) {
		ranks := ranktest.Start(t, ranktest.Job{Path: path, Ranks: 2, Config: small})
		to, _ := ranks[0].Ends(t, 1, 1)
		require.NoError(t, to.Send(t.Context(), []byte{1}))
		ranktest.RequireError(t, agree(t.Context(), ranks, nil)[1], ibchan.ErrMismatch, "rank 1 has not received all messages that rank 0 sent")
	})
}
