package collectives

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/collectives/plan"
)

// randomJob has up to 5 hosts of up to 5 ranks, in any order. Two in three have rails, which ranks may share.
func randomJob(random *rand.Rand) job {
	var hostOf []int
	for host := range 1 + random.IntN(5) {
		hostOf = append(hostOf, slices.Repeat([]int{host}, 1+random.IntN(5))...)
	}
	random.Shuffle(len(hostOf), func(a, b int) { hostOf[a], hostOf[b] = hostOf[b], hostOf[a] })
	j := newJob(hostOf, defaultGeometry, rdmaLink)
	if rails := random.IntN(3); rails > 0 {
		for range hostOf {
			j.rails = append(j.rails, random.IntN(rails+1))
		}
	}
	return j
}

// An abstractRing has one slot, for two units of any messages. Its reader sees only a slot that has been published.
type abstractRing struct {
	units          []relayedMessage
	published      bool
	writer, reader *abstractFlow
}

type abstractFlow struct {
	rank     uint32
	messages []relayedMessage
	passed   int // units of the first message
}

type abstractJob struct {
	t     *testing.T
	rings map[[2]uint32]*abstractRing
	// delivered counts units by source and target.
	delivered map[[2]uint32]int
}

func unitsOf(source, target uint32) int { return 1 + int(3*source+target)%7 }

func (a *abstractJob) ring(from, to uint32) *abstractRing {
	if a.rings[[2]uint32{from, to}] == nil {
		a.rings[[2]uint32{from, to}] = new(abstractRing)
	}
	return a.rings[[2]uint32{from, to}]
}

// step moves one unit of a flow, if it can.
func (a *abstractJob) step(f *abstractFlow) bool {
	if len(f.messages) == 0 {
		return false
	}
	m := f.messages[0]
	in, out, reads, writes := a.ring(m.from, f.rank), a.ring(f.rank, m.to), m.source != f.rank, m.target != f.rank
	if reads && !in.published || writes && out.published {
		return false
	}
	f.passed++
	ended := f.passed == unitsOf(m.source, m.target)
	if reads {
		if u := in.units[0]; u.source != m.source || u.target != m.target || in.reader != nil && in.reader != f {
			a.t.Fatalf("rank %d reads %+v for %+v, or has two flows on a connection", f.rank, u, m)
		}
		in.reader, in.units = f, in.units[1:]
		in.published = len(in.units) > 0 && (!ended || m.inShared)
	}
	if writes {
		if out.writer != nil && out.writer != f {
			a.t.Fatalf("two flows of rank %d write to rank %d", f.rank, m.to)
		}
		out.writer, out.units = f, append(out.units, m)
		out.published = len(out.units) == 2 || ended && !m.outShared
	} else {
		a.delivered[[2]uint32{m.source, m.target}]++
	}
	if ended {
		f.messages, f.passed = f.messages[1:], 0
	}
	return true
}

// Flows only ever wait for one thing, so if one order of their steps ends, all do.
func TestRelaySchedulesEndOnThePlansLinks(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 150 {
		j := randomJob(random)
		p, err := plan.Builtin("alltoall/two_level", j.forPlans(0))
		require.NoError(t, err)
		var flows []*abstractFlow
		want := make(map[[2]uint32]int)
		for rank := range uint32(j.ranks) {
			s, err := j.scheduleRelays(int(rank))
			require.NoError(t, err)
			require.ElementsMatch(t, j.peersOf(p, int(rank), true).To, s.peers, "hosts %v, rails %v", j.hostOf, j.rails)
			for _, messages := range s.flows {
				flows = append(flows, &abstractFlow{rank: rank, messages: messages})
			}
			for target := range uint32(j.ranks) {
				want[[2]uint32{rank, target}] = unitsOf(rank, target)
			}
		}
		a := abstractJob{t, make(map[[2]uint32]*abstractRing), make(map[[2]uint32]int)}
		for moved := true; moved; {
			moved = false
			for _, f := range flows {
				for a.step(f) {
					moved = true
				}
			}
		}
		require.Equal(t, want, a.delivered, "hosts %v, rails %v", j.hostOf, j.rails)
	}
}

func TestAutoRelaysAllToAllVOnlyToSaveLinks(t *testing.T) {
	onRails := hostsOf8(rdmaLink, 2)
	for rank := range onRails.ranks {
		onRails.rails = append(onRails.rails, rank%8)
	}
	smallSlots := hostsOf8(rdmaLink, 5)
	smallSlots.geometry.ChannelBytes = 64
	for name, c := range map[string]struct {
		job  job
		want Algorithm
	}{
		"one host":        {hostsOf8(tcpLink, 1), Direct},
		"32 ranks":        {hostsOf8(rdmaLink, 4), Direct},
		"32 ranks on tcp": {hostsOf8(tcpLink, 4), Direct},
		"a rank a host":   {jobOn(rdmaLink, slices.Repeat([]int{1}, 40)...), Direct},
		"40 ranks":        {hostsOf8(rdmaLink, 5), TwoLevel},
		"small slots":     {smallSlots, TwoLevel},
		"rails":           {onRails, TwoLevel},
	} {
		q := query{job: &c.job, entry: entryOf(plan.AllToAll, true)}
		require.Equal(t, c.want, shortlistsOf(&c.job, nil)[callKind{entry: q.entry}].choose(q).algorithm, name)
	}
}
