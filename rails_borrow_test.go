package ibchan_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/mlx5"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

var borrowingPaths = []ranktest.Path{ranktest.HostSim, ranktest.HostGDASim, ranktest.HostGDADirect, ranktest.GPUSim, ranktest.GPUGDASim}

// railJob has two hosts with a rank on each rail, and could fall back on tcp. borrowed, if set, may change or refuse
// the ports that a rank borrows.
func railJob(path ranktest.Path, network sim.Config, borrowed func(ib.Member, []ib.NIC) ([]ib.NIC, error)) ranktest.Job {
	cfg := ranktest.WithFallback(onHosts(small, network.Rails))
	cfg.NIC = hookedFabric{sim.New(network), func(member ib.Member, nics []ib.NIC) ([]ib.NIC, error) {
		if member.Ports == nil || borrowed == nil {
			return nics, nil
		}
		return borrowed(member, nics)
	}}
	if path.Transport == ibchan.IBGDA {
		cfg.NIC = mlx5.NewModel(cfg.NIC)
	}
	return ranktest.Job{Path: path.Mixed(), Ranks: 2 * network.Rails, Config: cfg}
}

// requireSendRecv has all ranks send each other a message of several rings, in one call.
func requireSendRecv(t *testing.T, ranks []ranktest.Rank) {
	t.Helper()
	const n = 20*slotBytes + 3
	size := len(ranks)
	benches := ranktest.Benches(t, ranks, n)
	for rank, b := range benches {
		b.Arena.WriteSentinels(0, size*n)
		for peer := range size {
			b.Arena.WritePattern((size+peer)*n, n, ranktest.PatternOf(rank*size+peer), 0)
		}
	}
	require.NoError(t, errors.Join(ranktest.All(ranks, func(r ranktest.Rank) error {
		b := benches[r.Rank()]
		var transfers []collectives.Transfer
		for peer := range size {
			transfers = append(transfers,
				collectives.Send(peer, b.Arena.Buffer((size+peer)*n, n, ibchan.Uint8)), collectives.Recv(peer, b.Arena.Buffer(peer*n, n, ibchan.Uint8)))
		}
		return errors.Join(b.Group.SendRecv(t.Context(), transfers...), r.Wait(t.Context()))
	})...))
	for rank, b := range benches {
		for peer := range size {
			b.Arena.RequirePattern(peer*n, n, ranktest.PatternOf(peer*size+rank), 0)
		}
	}
}

// portsBetween returns the NICs at both ends of the link between the first rank and the last.
func portsBetween(ranks []ranktest.Rank) []string {
	last := len(ranks) - 1
	return slices.Concat(pathTo(ranks[0], last).NICs, pathTo(ranks[last], 0).NICs)
}

func TestSendRecvBetweenRailsKeepsRDMA(t *testing.T) {
	ranktest.Each(t, borrowingPaths, func(t *testing.T, path ranktest.Path) {
		var opened atomic.Int64
		job := railJob(path, sim.Config{Seed: 1, Rails: 3, NICs: 2, Reorder: true}, func(_ ib.Member, nics []ib.NIC) ([]ib.NIC, error) {
			opened.Add(1)
			return nics, nil
		})
		job.Ranks = 9
		if path.Memory == ibchan.GPUMemory {
			job.Ranks = 6
		}
		ranks := ranktest.Start(t, job)
		require.Zero(t, opened.Load(), "Connect borrows nothing")
		requireSendRecv(t, ranks)
		require.EqualValues(t, job.Ranks, opened.Load(), "each rank borrows on the next rail, once for all hosts")

		prefix := map[bool]string{true: "mlx5 model on "}[path.Transport == ibchan.IBGDA]
		for rank, r := range ranks {
			job.Path.Check(t, r.Comm)
			job.Path.CheckCounters(t, r.Comm)
			for peer := range ranks {
				if peer/3 == rank/3 {
					continue
				}
				got, ports, borrows := pathTo(r, peer), prefix, peer%3 == (rank+1)%3
				if borrows {
					ports += fmt.Sprintf("rail%d/", peer%3)
				}
				require.Equal(t, []string{ports + "sim0", ports + "sim1"}, got.NICs)
				require.Equal(t, borrows, got.Refused[len(got.Refused)-1].What == prefix+"sim0, "+prefix+"sim1")
			}
		}
	})
}

func TestBorrowedPortsAreClosed(t *testing.T) {
	for _, path := range []ranktest.Path{ranktest.HostSim, ranktest.HostGDASim} {
		requireNoLeaks(t, path.Name, func(t *testing.T) {
			var borrowed []ib.NIC
			ranks := ranktest.Start(t, railJob(path, sim.Config{Rails: 2}, func(_ ib.Member, nics []ib.NIC) ([]ib.NIC, error) {
				borrowed = slices.Clone(nics)
				return nics, nil
			}))
			require.NoError(t, ranks[3].Prepare(t.Context(), 0))
			require.NoError(t, ranks[0].Close())
			_, err := borrowed[0].NewCQ()
			require.ErrorContains(t, err, "closed")
		})
	}
}

// Rank 0 borrows for rank 3, and uses its own ports for rank 2. One window is older than the borrowing and one newer.
func TestPutsThroughBorrowedPorts(t *testing.T) {
	const n = 1000
	ranktest.Each(t, borrowingPaths, func(t *testing.T, path ranktest.Path) {
		ranks := ranktest.Start(t, railJob(path, sim.Config{Seed: 1, Rails: 2, NICs: 2, Reorder: true}, nil))
		var duets []duet
		for range 2 {
			for _, ends := range [][3]int{{0, 3, 0}, {3, 0, 1}, {0, 2, 1}} {
				var d duet
				d.sender, d.receiver = ranktest.Players(t, ranks, ends[0], ends[1], ends[2], n)
				duets = append(duets, d)
			}
			require.NoError(t, errors.Join(ranks[0].Prepare(t.Context(), 3), ranks[3].Prepare(t.Context(), 0)))
		}
		require.Contains(t, pathTo(ranks[0], 3).NICs[0], "rail1/sim0")
		for _, d := range duets {
			put := step{Verb: ranktest.PutSignal, Offset: 1, Bytes: n - 2}
			d.play(t, []step{put, {Verb: ranktest.Flush}}, []step{{Verb: ranktest.Wait, Bytes: n}})
			ranktest.RequireBytes(t, delivered(n, put), d.receiver.Seen.Read(0, n), "the window as the signal came")
		}
	})
}

// A window's keys travel with the window or with the link, whichever is made later.
func TestWindowsThatOpenWhilePortsAreBorrowed(t *testing.T) {
	const n = slotBytes
	ranks := ranktest.Start(t, railJob(ranktest.HostSim, sim.Config{Rails: 4}, nil))
	linking := ranktest.Go(func() error {
		return errors.Join(ranktest.All(ranks[:4], func(r ranktest.Rank) error {
			return errors.Join(r.Prepare(t.Context(), 5), r.Prepare(t.Context(), 6), r.Prepare(t.Context(), 7))
		})...)
	})
	var windows [][]*channel.Window
	for range 8 {
		windows = append(windows, ranktest.Windows(t, ranks, n))
	}
	require.NoError(t, linking.Next(t))
	for _, parts := range windows {
		for pair := range 8 * 8 {
			from, to := pair/8, pair%8
			if from/4 == to/4 {
				continue
			}
			want, all := ranktest.PatternOf(pair).Bytes(n), parts[from].Slice(0, n)
			copy(parts[from].Bytes(), want)
			copy(parts[to].Bytes(), ranktest.Sentinels(n))
			sender, _ := ranks[from].Ends(t, to, 0)
			_, receiver := ranks[to].Ends(t, from, 0)
			posted := ranktest.Sentinels(n)
			require.NoError(t, errors.Join(sender.Put(t.Context(), all, all), sender.Post(t.Context(), all), sender.Flush(t.Context())))
			require.NoError(t, receiver.Recv(t.Context(), posted))
			require.Equal(t, [][]byte{want, want}, [][]byte{parts[to].Bytes(), posted})
		}
	}
}

func TestWhoBorrows(t *testing.T) {
	for name, c := range map[string]struct {
		refused []int
		want    []string
	}{
		"the first choice":   {nil, []string{"rail1/sim0", "sim0"}},
		"then the other end": {[]int{0}, []string{"sim0", "rail0/sim0"}},
		"then neither":       {[]int{0, 3}, nil},
	} {
		requireNoLeaks(t, name, func(t *testing.T) {
			ranks := ranktest.Start(t, railJob(ranktest.HostSim, sim.Config{Rails: 2}, func(member ib.Member, nics []ib.NIC) ([]ib.NIC, error) {
				if slices.Contains(c.refused, member.Rank) {
					return nil, errors.Join(errors.New("the port is down"), nics[0].Close())
				}
				return nics, nil
			}))
			requireSendRecv(t, ranks)
			require.Equal(t, "sim", nicTo(ranks[1], 2))
			if c.want != nil {
				require.Equal(t, c.want, portsBetween(ranks))
				return
			}
			path := pathTo(ranks[0], 3)
			require.Equal(t, "tcp", path.NIC)
			require.Regexp(t, "rank 0 cannot open rail1/sim0: the port is down; rank 3 cannot open rail0/sim0: .*the port is down", path.Refused[1].Reason)
		})
	}
}

// A renamedNIC has a name for its port that only its own host knows.
type renamedNIC struct {
	ib.NIC
	port string
}

func (n renamedNIC) Info() ib.Info {
	info := n.NIC.Info()
	info.Port = n.port
	return info
}

// A miswiredFabric has rail 1 at port "b" on the first host, and at "a" on the second.
type miswiredFabric struct{ *sim.Fabric }

func (f miswiredFabric) Open(ctx context.Context, member ib.Member) ([]ib.NIC, error) {
	names := [][]string{{"a", "b"}, {"b", "a"}}[member.Rank/2]
	rail := member.Rank % 2
	if member.Ports != nil {
		rail = slices.Index(names, member.Ports[0])
	}
	member.Ports = []string{fmt.Sprintf("rail%d/sim0", rail)}
	nics, err := f.Fabric.Open(ctx, member)
	if err != nil {
		return nil, err
	}
	return []ib.NIC{renamedNIC{nics[0], names[rail]}}, nil
}

func TestBorrowedPortIsTheNeighbours(t *testing.T) {
	job := railJob(ranktest.HostSim, sim.Config{Rails: 2}, nil)
	job.Config.NIC = miswiredFabric{sim.New(sim.Config{Rails: 2})}
	ranks := ranktest.Start(t, job)
	requireSendRecv(t, ranks)
	require.Equal(t, []string{"rail1/sim0", "sim0"}, portsBetween(ranks))
}

// PyTorch makes a communicator of two ranks for a pair that sends and receives.
func TestPairOfTwoRailsKeepsRDMAWithoutNeighbours(t *testing.T) {
	check := func(t *testing.T, pair []ranktest.Rank) {
		requireSendRecv(t, pair)
		requireWorking(t, pair)
		require.Equal(t, []string{"rail1/sim0", "sim0"}, portsBetween(pair))
	}
	requireNoLeaks(t, "by Connect", func(t *testing.T) {
		job := railJob(ranktest.HostSim, sim.Config{Rails: 2}, nil)
		job.Ranks, job.Config = 2, onHosts(job.Config, 1)
		check(t, ranktest.Start(t, job))
	})
	requireNoLeaks(t, "by Split", func(t *testing.T) {
		ranks := ranktest.Start(t, railJob(ranktest.HostSim, sim.Config{Rails: 2}, nil))
		parts := make([]ranktest.Rank, len(ranks))
		require.NoError(t, errors.Join(ranktest.All(ranks, func(r ranktest.Rank) (err error) {
			parts[r.Rank()].Comm, err = r.Split(t.Context(), min(r.Rank(), 3-r.Rank()), 0)
			return err
		})...))
		check(t, []ranktest.Rank{parts[0], parts[3]})
		for _, part := range parts {
			require.NoError(t, part.Close())
		}
	})
}

func TestCollectivesOnHostsWithNoRailInCommon(t *testing.T) {
	job := railJob(ranktest.HostSim, sim.Config{Rails: 4}, nil)
	job.Ranks, job.Config = 4, onHosts(job.Config, 2)
	ranktest.Run(t, job, func(t *testing.T, r ranktest.Rank) {
		require.Equal(t, []int{0, 1, 2, 3}, r.Rails())
		b := r.NewBench(t, 8000)
		for _, count := range []int{1, 2000} {
			b.Run(ranktest.Trial{Collective: plan.AllReduce, Op: oracle.Sum, Type: oracle.Float32, Count: count})
			b.Run(ranktest.Trial{Collective: plan.Broadcast, Root: 1, Type: oracle.Float32, Count: count})
			b.Run(ranktest.Trial{Collective: plan.AllToAll, Type: oracle.Float32, Count: count})
		}
		job.Path.Check(t, r.Comm)
	})
}

// A hostOnlyNIC has no GPUDirect.
type hostOnlyNIC struct{ ib.NIC }

func (n hostOnlyNIC) Info() ib.Info {
	info := n.NIC.Info()
	info.GPUDirect, info.Refused = false, []ib.Refusal{{What: "dma-buf", Reason: "the port is too far"}}
	return info
}

func (n hostOnlyNIC) Register(mem ib.Buffer, access ib.Access) (ib.Region, error) {
	if mem.Host == nil {
		return nil, errors.New("cannot reach GPU memory")
	}
	return n.NIC.Register(mem, access)
}

func TestBorrowedPortWithoutGPUDirectGetsHostRings(t *testing.T) {
	link := func(t *testing.T) []ranktest.Rank {
		ranks := ranktest.Start(t, railJob(ranktest.GPUSim, sim.Config{Rails: 2}, func(_ ib.Member, nics []ib.NIC) ([]ib.NIC, error) {
			return []ib.NIC{hostOnlyNIC{nics[0]}}, nil
		}))
		// Windows that the port cannot reach stop neither the link nor each other.
		ranktest.Windows(t, ranks, 100)
		require.NoError(t, errors.Join(ranks[0].Prepare(t.Context(), 3), ranks[3].Prepare(t.Context(), 0)))
		ranktest.Windows(t, ranks, 100)

		require.Equal(t, []string{"rail1/sim0", "sim0"}, portsBetween(ranks))
		require.Equal(t, []ibchan.Memory{ibchan.HostMemory, ibchan.GPUMemory, ibchan.GPUMemory},
			[]ibchan.Memory{pathTo(ranks[0], 3).Rings, pathTo(ranks[3], 0).Rings, pathTo(ranks[0], 2).Rings})
		require.Contains(t, pathTo(ranks[0], 3).Refused, ib.Refusal{What: "dma-buf", Reason: "the port is too far"})
		return ranks
	}
	t.Run("gpu", func(t *testing.T) { requireSendRecv(t, link(t)) })
	t.Run("stand-in", func(t *testing.T) {
		if gputest.StandIn(t, gputest.Topology{Devices: 1}) {
			link(t)
		}
	})
}

// A windowlessNIC refuses to register windows, which alone have 100 bytes.
type windowlessNIC struct{ ib.NIC }

func (n windowlessNIC) Register(mem ib.Buffer, access ib.Access) (ib.Region, error) {
	if len(mem.Host) == 100 {
		return nil, errors.New("too much memory is locked")
	}
	return n.NIC.Register(mem, access)
}

func TestPutToWindowThatBorrowedPortLacksIsRefused(t *testing.T) {
	ranks := ranktest.Start(t, railJob(ranktest.HostSim, sim.Config{Rails: 2}, func(_ ib.Member, nics []ib.NIC) ([]ib.NIC, error) {
		return []ib.NIC{windowlessNIC{nics[0]}}, nil
	}))
	older := ranktest.Windows(t, ranks, 100)
	requireSendRecv(t, ranks)
	for _, parts := range [][]*channel.Window{older, ranktest.Windows(t, ranks, 100)} {
		for _, rank := range []int{0, 3} {
			to, _ := ranks[rank].Ends(t, 3-rank, 0)
			all := parts[rank].Slice(0, 100)
			ranktest.RequireError(t, to.Put(t.Context(), all, all), ibchan.ErrInvalid, "could not register the window")
		}
	}
	requireWorking(t, ranks)
}
