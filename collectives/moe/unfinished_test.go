package moe

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

func TestACommunicatorThatEndsBetweenHalvesIsForgotten(t *testing.T) {
	send := func() *ibchan.Comm {
		comm := ranktest.Start(t, ranktest.Job{Path: ranktest.HostNVL, Ranks: 1})[0].Comm
		d, err := New(t.Context(), comm, Config{Experts: 1, TopK: 1, Hidden: 8, MaxTokens: 1})
		require.NoError(t, err)
		require.NoError(t, d.DispatchSend(t.Context(), Tokens{}))
		return comm
	}
	ended, working := send(), send()
	require.NoError(t, ended.Close())
	send()
	require.NotContains(t, unfinished.calls, channelID{ended, 0})
	require.Contains(t, unfinished.calls, channelID{working, 0})
}
