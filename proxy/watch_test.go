package proxy_test

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/proxy"
)

// A chore has work whenever it has been asked for some.
type chore struct{ asked, done, calls atomic.Int64 }

func (c *chore) do() bool {
	c.calls.Add(1)
	asked := c.asked.Load()
	return c.done.Swap(asked) != asked
}

func TestEveryPassDoesTheChores(t *testing.T) {
	r := newRank(t, sim.New(sim.Config{}), 0, proxy.Config{})
	var first, second chore
	r.Watch(0, nil)
	r.Watch(0, first.do)
	r.Watch(-7, second.do)
	for round := range int64(100) {
		first.asked.Add(1)
		second.asked.Add(1)
		r.Pass()
		require.Equal(t, []int64{round + 1, round + 1}, []int64{first.done.Load(), second.done.Load()})
	}
}

func TestHelpServesAPoolThatHasOnlyChores(t *testing.T) {
	r := newRank(t, sim.New(sim.Config{}), 0, proxy.Config{})
	var c chore
	r.Watch(0, c.do)
	polls := r.settle().Polls
	// The slow poller does chores too, but makes no pass.
	await(t, "a pass", func() bool { r.Help(); return r.Stats().Polls > polls })
}

func TestSlowPollerWakesTheWorkersForAChore(t *testing.T) {
	r := newRank(t, sim.New(sim.Config{}), 0, proxy.Config{Workers: 2})
	var idle, wanted chore
	r.Watch(0, idle.do)
	r.Watch(1, wanted.do)
	for round := range int64(3) {
		parks := r.settle().Parks
		wanted.asked.Add(1) // as a kernel does, with no call of Wake
		await(t, "the chore", func() bool { return wanted.done.Load() == round+1 })
		await(t, "both workers to wake and park again", func() bool { return r.Stats().Parks >= parks+2 })
	}
}

func TestChoresStopAtClose(t *testing.T) {
	r := newRank(t, sim.New(sim.Config{}), 0, proxy.Config{})
	var before, after chore
	r.Watch(0, before.do)
	await(t, "a call", func() bool { return before.calls.Load() > 0 })
	require.NoError(t, r.Close())
	calls := before.calls.Load()

	r.Watch(0, after.do)
	r.Wake()
	r.Help()
	time.Sleep(3 * proxy.WakeTime)
	assert.Equal(t, calls, before.calls.Load())
	assert.Zero(t, after.calls.Load())
	await(t, "the goroutines to end", func() bool { return goroutines("(*worker).start")+goroutines("(*slowPoller).add") == 0 })
}
