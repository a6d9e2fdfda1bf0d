package ibchan_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/fabrictest"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
	"github.com/ibchan/ibchan/internal/transport"
)

// requireRings checks that all pairs use nvl, and that those for which onHost holds go through host memory for the reason.
func requireRings(t *testing.T, ranks []ranktest.Rank, onHost func(rank, peer int) bool, reason string) {
	t.Helper()
	mapped := true
	for _, r := range ranks {
		require.Len(t, r.Paths(), len(ranks)-1)
		for _, got := range r.Paths() {
			want := ibchan.Path{Peer: got.Peer, Transport: ibchan.NVL, Rings: ibchan.GPUMemory}
			if onHost(r.Rank(), got.Peer) {
				require.Len(t, got.Refused, 1, "%+v", got)
				require.Contains(t, got.Refused[0].Reason, reason)
				want.Rings, want.Refused, mapped = ibchan.HostMemory, []ibchan.Refusal{{What: "peer access", Reason: got.Refused[0].Reason}}, false
			}
			require.Equal(t, want, got)
		}
	}
	for _, r := range ranks {
		require.Equal(t, mapped, r.Topology().Mapped)
		require.Equal(t, make([]int, len(ranks)), r.Topology().Hosts)
	}
}

func allPairs(_, _ int) bool { return true }
func noPair(_, _ int) bool   { return false }

// requireSharedParts writes to each rank's part, and reads it where every other rank's kernels would.
func requireSharedParts(t *testing.T, windows []*channel.Window) {
	t.Helper()
	text := func(rank int) string { return fmt.Sprintf("%*d", windows[0].Len(), rank) }
	for rank, w := range windows {
		require.Nil(t, w.Bytes())
		require.NoError(t, w.Span().Device.Check(w.Span().Ptr, w.Len()))
		require.NoError(t, w.Span().Write([]byte(text(rank))))
	}
	for _, w := range windows {
		for peer := range windows {
			require.Equal(t, text(peer), mappedPart(t, w, peer))
		}
	}
}

func countPinned() int {
	host, _ := gputest.Registrations()
	return host
}

func register(t *testing.T, ranks []ranktest.Rank, n int) []*channel.Window {
	t.Helper()
	memory, windows := make([]*gpu.Memory, len(ranks)), make([]*channel.Window, len(ranks))
	for i, r := range ranks {
		memory[i] = allocated(t, r.Device().AllocShared, n)
	}
	require.Equal(t, make([]error, len(ranks)), ranktest.All(ranks, func(r ranktest.Rank) (err error) {
		windows[r.Rank()], err = r.Register(t.Context(), memory[r.Rank()])
		return err
	}))
	return windows
}

// algorithmIn returns what an allgather of 4 MiB from each rank takes, if its buffers are in w.
func algorithmIn(t *testing.T, r ranktest.Rank, w *channel.Window) collectives.Algorithm {
	t.Helper()
	group, err := collectives.New(r.Comm)
	require.NoError(t, err)
	dst := ibchan.Registered(w, 0, r.Size()<<22, ibchan.Uint8)
	algorithm, err := group.AlgorithmFor(plan.AllGather, dst, dst.Slice(r.Rank()<<22, 1<<22))
	require.NoError(t, err)
	return algorithm
}

func hostWindows(t *testing.T, ranks []ranktest.Rank, n int) []*channel.Window {
	t.Helper()
	windows := make([]*channel.Window, len(ranks))
	require.Equal(t, make([]error, len(ranks)), ranktest.All(ranks, func(r ranktest.Rank) (err error) {
		windows[r.Rank()], err = r.NewHostWindow(t.Context(), n)
		return err
	}))
	return windows
}

func TestHostWindowOfGPUs(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 3, Multicast: []int{0, 1, 2}}) {
		return
	}
	fabrictest.ClearEnvironment(t)
	ranks := mustConnect(t, byExchange(t, 3, onGPUs))
	before := countPinned()
	windows := hostWindows(t, ranks, 100)
	// Each rank has pinned all three parts.
	require.Equal(t, before+9, countPinned())
	require.False(t, windows[0].HasMulticast())
	requireSharedParts(t, windows)
}

func TestGPUsWithoutPeerAccessShareHostMemory(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 4, Islands: [][]int{{0, 1}, {2, 3}}, Multicast: []int{0, 1, 2, 3}}) {
		return
	}
	fabrictest.ClearEnvironment(t)
	t.Run("job", func(t *testing.T) {
		ranks := mustConnect(t, byExchange(t, 4, onGPUs))
		requireRings(t, ranks, apart, "has no peer access")
		require.Equal(t, "some GPUs do not use peer access", ranks[0].Topology().NoMulticast)
		// Each end of four pairs has pinned its own rings and its peer's.
		require.Equal(t, 16, countPinned())
		group, err := collectives.New(ranks[0].Comm)
		require.NoError(t, err)
		short := ibchan.GPUBytes(allocated(t, ranks[0].Device().Alloc, 64).Ptr, 64, ibchan.Float32)
		protocol, err := group.ProtocolFor(plan.AllReduce, short, short)
		require.NoError(t, err)
		require.NotEqual(t, channel.LL, protocol)

		requireSharedParts(t, ranktest.Windows(t, ranks, 100))
		require.Equal(t, 32, countPinned())
		require.False(t, algorithmIn(t, ranks[0], register(t, ranks, 16<<20)[0]).NeedsRegistered())

		// An island by itself has all that it had.
		island := requireGroup(t, mustSplit(t, ranks, []int{0, 0, -1, -1}, nil), 0, 1)
		requireRings(t, island, noPair, "")
		require.True(t, algorithmIn(t, island[0], register(t, island, 16<<20)[0]).NeedsRegistered())
	})
	require.Eventually(t, func() bool { return countPinned() == 0 }, 10*time.Second, time.Millisecond)
	requireTidy(t, "again", func(t *testing.T) { ranktest.Windows(t, mustConnect(t, byExchange(t, 4, onGPUs)), 100) })
}

// Ranks take the GPUs in turn, and only those with one number modulo 3 share one.
func TestLateLinksThroughHostMemory(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 3, Islands: [][]int{}}) {
		return
	}
	fabrictest.ClearEnvironment(t)
	cfg := single
	cfg.Memory, cfg.NIC = ibchan.GPUMemory, sim.New(sim.Config{})
	ranks := mustConnect(t, byExchange(t, 33, cfg))
	windows := ranktest.Windows(t, ranks, 4)
	require.NoError(t, ranks[0].Prepare(t.Context(), 3, 4))
	for i, rings := range []ibchan.Memory{ibchan.GPUMemory, ibchan.HostMemory} {
		path := ranks[0].Paths()[1+i]
		require.Equal(t, []any{3 + i, ibchan.NVL, rings}, []any{path.Peer, path.Transport, path.Rings})
		require.NoError(t, windows[path.Peer].Span().Write([]byte("late")))
		require.Equal(t, "late", mappedPart(t, windows[0], path.Peer))
	}
}

// onTwoSwitches puts the stand-in's GPUs 0 and 1 under one PCIe switch, and 2 and 3 under one of another NUMA node.
// The first switch has a NIC.
func onTwoSwitches(t *testing.T) {
	fabrictest.ClearEnvironment(t)
	h := fabrictest.New(t)
	switches := []string{"pci0000:00/0000:00:01.0/0000:01:00.0/", "pci0000:30/0000:30:01.0/0000:31:00.0/"}
	for device := range 4 {
		h.GPU(fmt.Sprintf("%s0000:%x2:0%d.0/0000:%x:00.0", switches[device/2], device/2*3, device, 0x3b+device), device/2)
	}
	h.Add(fabrictest.NIC{Name: "mlx5_0", Route: switches[0] + "0000:02:08.0/0000:08:00.0"})
	ibchan.ChangeLinks(t, func(cfg *transport.Config) { cfg.Sysfs = h.Sysfs })
}

func TestPeerAccessKeepsToItsLevel(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 4, NoNVLink: true}) {
		return
	}
	onTwoSwitches(t)
	for _, c := range []struct {
		level         string
		onHost        func(rank, peer int) bool
		reason        string
		pinnedWindows bool
	}{
		{"SYS", noPair, "", false},
		{"", apart, "the path is SYS, and the default allows up to PXB", false},
		{"PHB", apart, "the path is SYS, and NCCL_P2P_LEVEL=PHB allows up to PHB", true},
		{"NVL", allPairs, "NCCL_P2P_LEVEL=NVL allows up to NVL", true},
	} {
		t.Run("level "+c.level, func(t *testing.T) {
			t.Setenv("NCCL_P2P_LEVEL", c.level)
			ranks := mustConnect(t, byExchange(t, 4, onGPUs))
			requireRings(t, ranks, c.onHost, c.reason)
			before := countPinned()
			requireSharedParts(t, ranktest.Windows(t, ranks, 100))
			require.Equal(t, c.pinnedWindows, countPinned() > before)
		})
		require.Eventually(t, func() bool { return countPinned() == 0 }, 10*time.Second, time.Millisecond)
	}
}

func TestNVLinkAndOneGPUAreNearAtAnyLevel(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 4}) {
		return
	}
	onTwoSwitches(t)
	for _, level := range []string{"", "NVL"} {
		t.Setenv("NCCL_P2P_LEVEL", level)
		requireRings(t, mustConnect(t, byExchange(t, 5, onGPUs)), noPair, "")
	}
	t.Setenv("NCCL_P2P_DISABLE", "1")
	requireRings(t, mustConnect(t, byExchange(t, 5, onGPUs)), allPairs, "NCCL_P2P_DISABLE=1 turns it off")

	t.Setenv("IBCHAN_P2P_LEVEL", "far")
	_, err := ibchan.Local(t.Context(), 2, onGPUs)
	ranktest.RequireError(t, err, ibchan.ErrInvalid, `IBCHAN_P2P_LEVEL is "far"`)
}

func TestOneEndCanRefusePeerAccess(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 3}) {
		return
	}
	fabrictest.ClearEnvironment(t)
	ibchan.ChangeLinks(t, func(cfg *transport.Config) {
		if cfg.Placement.WorldRank == 1 {
			cfg.GPUSettings.Peer.Setting = "NCCL_P2P_DISABLE=1"
		}
	})
	ranks := mustConnect(t, byExchange(t, 3, onGPUs))
	requireRings(t, ranks, func(rank, peer int) bool { return rank == 1 || peer == 1 }, "turns it off on rank 1")
	requireSharedParts(t, ranktest.Windows(t, ranks, 100))
}

// A namedNIC poses as the port mlx5_0:1.
type namedNIC struct{ ib.NIC }

func (n namedNIC) Info() ib.Info {
	info := n.NIC.Info()
	info.Port = "mlx5_0:1"
	return info
}

func TestGPUDirectKeepsToItsLevel(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 4}) {
		return
	}
	onTwoSwitches(t)
	for _, c := range []struct {
		level string
		rings ibchan.Memory
		// far is how many of the last ranks are too far from the NIC.
		far    int
		reason string
	}{
		{"", "", 2, "the path is SYS, and the default allows"},
		{"SYS", "", 0, ""},
		{"0", "", 4, "NCCL_NET_GDR_LEVEL=0 allows up to LOC"},
		{"0", ibchan.GPUMemory, 0, ""},
	} {
		t.Setenv("NCCL_NET_GDR_LEVEL", c.level)
		cfg := overBus(small)
		cfg.Rings, cfg.NIC = c.rings, hookedFabric{cfg.NIC, func(_ ib.Member, nics []ib.NIC) ([]ib.NIC, error) { return []ib.NIC{namedNIC{nics[0]}}, nil }}
		ranks := mustConnect(t, byExchange(t, 4, cfg))
		for rank, r := range ranks {
			path := r.Paths()[0]
			if rank < 4-c.far {
				require.Equal(t, ibchan.GPUMemory, path.Rings, "%+v", c)
				require.Empty(t, path.Refused)
			} else {
				require.Equal(t, ibchan.HostMemory, path.Rings, "%+v", c)
				require.Contains(t, path.Refused[0].Reason, c.reason)
			}
		}
		ranktest.Windows(t, ranks, 100)
	}
}

// With peer access turned off, even ranks that share a GPU go through host memory.
func TestCollectivesThroughHostMemoryOnAGPU(t *testing.T) {
	gputest.Require(t)
	t.Setenv("NCCL_P2P_DISABLE", "1")
	const count = 50_001 // It goes round the rings several times.
	for name, job := range map[string]ranktest.Job{
		"one process": {Ranks: 3, Path: ranktest.Path{Memory: ibchan.GPUMemory}},
		"processes":   {Ranks: 2, Path: ranktest.Path{Memory: ibchan.GPUMemory}, Processes: true},
		"two hosts":   {Ranks: 4, Path: ranktest.GPUTCP.Mixed()},
	} {
		job.Config.Geometry = ibchan.Geometry{Channels: 2, ChannelBytes: 64 << 10}
		t.Run(name, func(t *testing.T) {
			ranktest.Run(t, job, func(t *testing.T, r ranktest.Rank) {
				require.False(t, r.Topology().Mapped)
				for _, path := range r.Paths() {
					require.Equal(t, ibchan.HostMemory, path.Rings)
					require.Equal(t, r.Topology().Hosts[path.Peer] == r.Topology().Hosts[r.Rank()], path.Transport == ibchan.NVL)
				}
				b := r.NewBench(t, 4*count)
				require.NoError(t, b.Register())
				r.Barrier(t)
				for _, trial := range []ranktest.Trial{
					{Collective: plan.AllReduce, Op: oracle.Sum, Type: oracle.Int32, Count: 3},
					{Collective: plan.AllReduce, Op: oracle.Sum, Type: oracle.Int32, Count: count},
					{Op: oracle.Sum, Type: oracle.Int32, Count: count, Algorithm: collectives.Direct},
					{Op: oracle.Sum, Type: oracle.Int32, Count: count, Algorithm: collectives.Ring},
					{Collective: plan.AllToAll, Count: count},
					{Collective: plan.Broadcast, Count: count, Root: 1},
					{Count: count, Registered: true},
					{Count: count, Registered: true, Algorithm: collectives.ZeroCopy},
				} {
					b.Run(trial)
				}
			})
		})
	}
}
