package bench

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
)

func unchanged(*runner) {}

func assertRight(t *testing.T, report *Report, algorithm string, inPlace bool) {
	t.Helper()
	require.NotEmpty(t, report.Rows)
	for _, row := range report.Rows {
		assert.Equal(t, algorithm, row.Algo)
		assert.Equal(t, new(0), row.Wrong)
		if assert.Equal(t, inPlace, row.InPlace != nil) && inPlace {
			assert.Equal(t, new(0), row.InPlace.Wrong)
		}
	}
}

// everyAlgorithm has the narrowest float, in which a rounding between hops would
// show first, and a number of ranks that no average divides by exactly.
func everyAlgorithm(t *testing.T, memory ibchan.Memory) {
	for _, c := range catalogue {
		for _, a := range c.algorithms() {
			t.Run(string(c.name)+"/"+a.String(), func(t *testing.T) {
				o := small(c.name)
				o.MinBytes, o.MaxBytes, o.Iters, o.Warmup, o.Root, o.Algorithm = 40006, 40006, 1, None, 1, a
				o.Types, o.Ops = []ibchan.DataType{ibchan.BFloat16}, []collectives.Op{collectives.Sum, collectives.Prod, collectives.Avg}
				o.Registered = a.NeedsRegistered()
				cfg, ranks, transport := ibchan.Config{Memory: memory, Geometry: ibchan.Geometry{Channels: 2}}, 3, "nvl"
				if a == collectives.Hierarchical || a >= collectives.TwoLevel {
					cfg, ranks, transport = onSim("", memory), 4, "nvl+ibrc"
					cfg.HostOf = func(rank int) string { return fmt.Sprint(rank / 2) }
				}
				report, err := jobOn(t, connectRanks(t, ranks, cfg), o, unchanged)
				require.NoError(t, err)
				assertRight(t, report, a.String(), c.name != AllToAllV && c.name != Barrier)
				assert.Equal(t, transport, report.Transport)
				protocol := "simple"
				switch {
				case o.Registered:
					protocol = "zero_copy"
				case c.name == AllToAllV || c.name == SendRecv || c.ours == nil || c.name == Barrier && memory == ibchan.GPUMemory:
				case a == collectives.OneShot, a == collectives.Direct, a == collectives.TwoShot && memory == ibchan.GPUMemory:
					protocol = "ll"
				}
				assert.Equal(t, protocol, report.Rows[0].Protocol)
			})
		}
	}
}

func TestEveryAlgorithm(t *testing.T) { everyAlgorithm(t, ibchan.HostMemory) }

func TestGPUEveryAlgorithm(t *testing.T) {
	gputest.Require(t)
	everyAlgorithm(t, ibchan.GPUMemory)
}

// pushes is a broadcast from rank 0 of three, out of place only, to which last adds
// the step of rank 2.
func pushes(t *testing.T, channel int, last func(*plan.StepBuilder)) *plan.Plan {
	t.Helper()
	b := plan.NewBuilder(plan.Plan{Name: "pushes", Collective: plan.Broadcast, Channels: channel + 1}, 3)
	b.Group(0).Step().Channel(channel).Copy(plan.Out(0), plan.In(0)).Also(plan.Peer(1), plan.Peer(2))
	b.Group(1).Step().Channel(channel).Recv(plan.Out(0), 0)
	last(b.Group(2).Step().Channel(channel))
	p, err := b.Build()
	require.NoError(t, err)
	return p
}

func receive(s *plan.StepBuilder) { s.Recv(plan.Out(0), 0) }

func usersPlan(t *testing.T, memory ibchan.Memory) {
	o := small(Broadcast)
	o.Plan = pushes(t, 1, receive)
	report, err := job(t, memory, o, unchanged)
	require.NoError(t, err)
	assertRight(t, report, "plan pushes", false)
}

func TestUsersPlan(t *testing.T) { usersPlan(t, ibchan.HostMemory) }

func TestGPUUsersPlan(t *testing.T) {
	gputest.Require(t)
	usersPlan(t, ibchan.GPUMemory)
}

// Ranks 1 and 2 pass one chunk through the other's place, which works only if
// the two are of one size.
func TestSizesFitAPlanOfWholeChunks(t *testing.T) {
	b := plan.NewBuilder(plan.Plan{Name: "swaps", Collective: plan.Broadcast, Chunks: 2}, 3)
	b.Group(0).Step().Copy(plan.Out(0), plan.In(0)).Also(plan.Peer(1), plan.Peer(2)).Copy(plan.Out(1), plan.In(1)).Also(plan.Peer(1), plan.Peer(2))
	for rank := 1; rank < 3; rank++ {
		g := b.Group(rank)
		spare := b.Scratch(rank)
		g.Step().Recv(plan.Out(1), 0).Recv(spare, 0)
		g.Step().Copy(plan.Out(0), plan.Out(1))
		g.Step().Copy(plan.Out(1), spare)
	}
	o := small(Broadcast)
	var err error
	o.Plan, err = b.Build()
	require.NoError(t, err)
	o.MinBytes, o.MaxBytes = 1020, 1020
	report, err := job(t, ibchan.HostMemory, o, unchanged)
	require.NoError(t, err)
	assertRight(t, report, "plan swaps", false)
	assert.Equal(t, 992, report.Rows[0].Bytes)
}

func TestUnfitPlansAreRefused(t *testing.T) {
	zeroCopy, err := plan.Builtin("all_gather/zero_copy", plan.Job{Ranks: 3})
	require.NoError(t, err)
	for want, p := range map[string]*plan.Plan{
		"it takes 3 channels":      pushes(t, 2, receive),
		"rank 2":                   pushes(t, 0, func(s *plan.StepBuilder) { s.Recv(plan.Out(0), 1) }),
		"needs registered buffers": zeroCopy,
	} {
		o := small(Collective(p.Collective))
		o.Plan = p
		_, err := job(t, ibchan.HostMemory, o, unchanged)
		require.ErrorIs(t, err, ErrOptions, want)
		assert.ErrorContains(t, err, want)
	}
}
