package collectives_test

import (
	"fmt"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

// onHosts puts each rank on the host that it lists.
func onHosts(hosts ...int) func(rank int) string {
	return func(rank int) string { return strconv.Itoa(hosts[rank]) }
}

// leastOut is the fewest bytes that the busiest of some hosts can send, and that all can send together,
// for a call whose larger buffer has size bytes.
func leastOut(c plan.Collective, sizes []int, ranks, size int) (busiest, total int) {
	hosts, shard := len(sizes), size/ranks
	switch c {
	case plan.ReduceScatter: // A host sends one partial result for each shard of the others.
		return (ranks - slices.Min(sizes)) * shard, (hosts - 1) * size
	case plan.AllGather: // Each shard must reach each other host.
		return max(slices.Max(sizes)*shard, (hosts-1)*size/hosts), (hosts - 1) * size
	case plan.AllReduce:
		return 2 * (hosts - 1) * size / hosts, 2 * (hosts - 1) * size
	case plan.ReduceToRoot:
		// The root's host could send nothing, but would then receive a buffer from every other.
		if hosts > 2 {
			return size, hosts * size
		}
		fallthrough
	case plan.Broadcast:
		return size, (hosts - 1) * size
	}
	for host, n := range sizes {
		out := 0
		switch {
		case c == plan.AllToAll:
			out = n * (ranks - n) * shard
		case c == plan.Gather && host > 0:
			out = n * shard
		case c == plan.Scatter && host == 0:
			out = (ranks - n) * shard
		}
		busiest, total = max(busiest, out), total+out
	}
	return busiest, total
}

// The fabric counts all that its NICs carry, and the links say whose it is.
func TestHostsSendTheFewestBytes(t *testing.T) {
	layouts := [][]int{{4, 4}, {2, 2, 2, 2}, {4, 3}, {8, 8}, {8, 8, 8, 8}}
	if ranktest.Brief() {
		layouts = layouts[2:3]
	}
	for _, sizes := range layouts {
		t.Run(fmt.Sprint(sizes), func(t *testing.T) {
			var hostOf []int
			for host, n := range sizes {
				hostOf = append(hostOf, slices.Repeat([]int{host}, n)...)
			}
			ranks, fabric := len(hostOf), sim.New(sim.Config{Seed: 1})
			cfg := ibchan.Config{NIC: fabric, HostOf: onHosts(hostOf...)}
			size := (1<<20 + 4*ranks - 1) / (4 * ranks) * 4 * ranks
			j := start(t, ranktest.Job{Path: ranktest.HostSim.Mixed(), Ranks: ranks, Config: cfg}, size/ranks)
			sent := func() (byHost []int, all int) {
				byHost = make([]int, len(sizes))
				for rank, r := range j.ranks {
					counters, err := r.Counters()
					require.NoError(t, err)
					for _, c := range counters.Channels {
						if hostOf[c.Peer] != hostOf[rank] {
							byHost[hostOf[rank]] += int(c.Bytes)
						}
					}
				}
				return byHost, int(fabric.Stats().Bytes)
			}
			calls := builtins[:len(builtins)-1]
			if ranks > 8 {
				calls = builtins[:5] // The others send each message straight to its rank, and would link all pairs.
			}
			for _, c := range calls {
				shape := c.Shape(0, ranks, 0)
				trial := ranktest.Trial{Collective: c, Type: oracle.Float32, Count: size / 4 / max(shape.Inputs, shape.Outputs)}
				before, allBefore := sent()
				j.must(t, func(b *ranktest.Bench) error { return b.Call(trial) })
				after, allAfter := sent()
				for host := range after {
					after[host] -= before[host]
				}
				busiest, total := leastOut(c, sizes, ranks, size)
				require.InEpsilon(t, busiest, slices.Max(after), 0.05, "%s: by host %v", c, after)
				require.InEpsilon(t, total, allAfter-allBefore, 0.05, c)
			}
		})
	}
}

// railJobs returns a job on a fabric with rails, and a part of it, for shards of n bytes.
func railJobs(t *testing.T, n int) []*job {
	const perHost = 3
	cfg, _ := ranktest.OnRails(shallow, perHost)
	whole := start(t, ranktest.Job{Path: ranktest.HostSim.Mixed(), Ranks: 3 * perHost, Config: cfg}, n)
	// Only the first rail is left on all hosts, and the ranks are no longer numbered host by host.
	part, kept := &job{}, []int{3, 8, 0, 1, 6, 2, 4}
	part.ranks = make([]ranktest.Rank, len(kept))
	whole.must(t, func(b *ranktest.Bench) error {
		key := slices.Index(kept, b.Comm.Rank())
		comm, err := b.Split(t.Context(), min(key, 0), key)
		if key >= 0 && err == nil {
			t.Cleanup(func() { _ = comm.Close() })
			part.ranks[key] = ranktest.Rank{Comm: comm}
		}
		return err
	})
	part.benches = ranktest.Benches(t, part.ranks, n)
	part.must(t, (*ranktest.Bench).Register)
	return []*job{whole, part}
}

// sim fails a link between rails, and the job has no other NIC to fall back on.
func TestEveryCollectiveKeepsToRails(t *testing.T) {
	const n = 700
	for _, j := range railJobs(t, n) {
		d := dealer{ranks: len(j.ranks)}
		for _, m := range methods(collectives.Auto, collectives.TwoLevel, collectives.Leader, collectives.RegisteredTwoLevel) {
			for _, bytes := range []int{24, n, n, n} {
				if j.serves(m) {
					j.run(t, d.deal(m, bytesOf(bytes)))
				}
			}
		}
		for _, r := range j.ranks {
			ranktest.HostSim.Mixed().Check(t, r.Comm)
		}
	}
}

func TestAutoAddsEachHostAndThenTheHosts(t *testing.T) {
	for _, c := range []struct {
		name          string
		typ           oracle.Type
		hosts         []int
		inputs        []float64
		auto, inOrder float64
	}{
		// The first host's sum is 0 and the second's 2. In rank order, 1e8 swallows the first 1.
		{"order", oracle.Float32, []int{0, 1, 0, 1}, []float64{1e8, 1, -1e8, 1}, 2, 1},
		// The first host's 257 rounds to 256, and 256 + 2 + 3 to 260.
		{"rounding", oracle.BFloat16, []int{0, 0, 1, 1, 2, 2}, []float64{256, 1, 1, 1, 1, 2}, 260, 262},
	} {
		t.Run(c.name, func(t *testing.T) {
			ranktest.Each(t, mixed(ranktest.HostSim, ranktest.GPUSim), func(t *testing.T, path ranktest.Path) {
				cfg := ibchan.Config{Geometry: ibchan.Geometry{ChannelBytes: 16 << 10}, HostOf: onHosts(c.hosts...)}
				ranktest.Run(t, patient(t, ranktest.Job{Path: path, Ranks: len(c.inputs), Config: cfg}), func(t *testing.T, r ranktest.Rank) {
					typ, err := ibchan.ParseDataType(string(c.typ))
					require.NoError(t, err)
					b, ran := r.NewBench(t, 4*400_000), make(map[collectives.Algorithm]bool)
					for _, count := range []int{1, 4099, 400_000} {
						for g, want := range slices.All([]float64{c.auto, c.inOrder}) {
							group, n := []*collectives.Group{b.Group, b.Group.Deterministic()}[g], count*typ.Size()
							b.Arena.Write(0, slices.Repeat(oracle.Encode(c.typ, c.inputs[r.Rank()]), count))
							b.Arena.Write(n, ranktest.Sentinels(n))
							dst, src := b.Arena.Buffer(n, n, typ), b.Arena.Buffer(0, n, typ)
							algorithm, err := group.AlgorithmFor(plan.AllReduce, dst, src)
							require.NoError(t, err)
							ran[algorithm] = true
							require.NoError(t, group.AllReduce(t.Context(), dst, src, collectives.Sum))
							require.NoError(t, r.Wait(t.Context()))
							ranktest.RequireBytes(t, slices.Repeat(oracle.Encode(c.typ, want), count), b.Arena.Read(n, n), fmt.Sprint(algorithm, " of ", count))
						}
					}
					require.True(t, ran[collectives.Leader] && ran[collectives.TwoLevel], "%v", ran)
				})
			})
		})
	}
}

func TestShortBroadcastLinksOnlyLeaders(t *testing.T) {
	const hosts, perHost = 4, 3
	cfg := ibchan.Config{Geometry: ibchan.Geometry{Channels: 1}, HostOf: ranktest.HostsOf(perHost)}
	j := start(t, ranktest.Job{Path: ranktest.HostSim.Mixed(), Ranks: hosts * perHost, Config: cfg}, 64)
	j.run(t, ranktest.Trial{Collective: plan.Broadcast, Count: 64})
	for rank, r := range j.ranks {
		for _, p := range r.Paths() {
			require.True(t, p.Transport == ibchan.NVL || p.Peer%perHost == rank%perHost, "rank %d has linked rank %d", rank, p.Peer)
		}
	}
}

// The stand-in runs no kernel, so a call that gets as far as its launch has linked its peers and encoded its plan.
func TestTwoLevelPlansLoadOnGPUs(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 1}) {
		return
	}
	cfg := shallow
	cfg.HostOf = onHosts(0, 0, 0, 1, 1, 2)
	working, d := restarts(t, ranktest.Job{Path: ranktest.GPUSim.Mixed(), Ranks: 6, Config: cfg}, 400), dealer{ranks: 6}
	for _, m := range methods(collectives.TwoLevel, collectives.Leader, collectives.RegisteredTwoLevel, collectives.Chain) {
		require.ErrorContains(t, working().benches[0].Try(d.deal(m, bytesOf(400))), "cuLaunchKernelEx", m)
	}
}
