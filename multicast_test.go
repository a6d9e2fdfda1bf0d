package ibchan_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/cuda"
	"github.com/ibchan/ibchan/internal/nvls"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

var (
	switched = gputest.Topology{Devices: 3, Multicast: []int{0, 1, 2}}
	onGPUs   = ibchan.Config{Geometry: small.Geometry, Memory: ibchan.GPUMemory}
)

// requireMulticast connects ranks, and checks that all have multicast, or lack it
// for one reason that holds the text.
func requireMulticast(t *testing.T, cfg ibchan.Config, size int, reason string) []ranktest.Rank {
	t.Helper()
	ranks := mustConnect(t, byExchange(t, size, cfg))
	for _, r := range ranks {
		got := r.Topology()
		require.Equal(t, ranks[0].Topology(), got)
		require.Contains(t, got.NoMulticast, reason)
		require.Equal(t, []bool{reason == "", reason == ""}, []bool{got.Multicast, got.NoMulticast == ""}, got.NoMulticast)
	}
	return ranks
}

func requireWindows(t *testing.T, ranks []ranktest.Rank, n int, multicast bool) []*channel.Window {
	t.Helper()
	windows := ranktest.Windows(t, ranks, n)
	for _, w := range windows {
		require.Equal(t, multicast, w.HasMulticast())
		require.Equal(t, []int{n, n}, []int{w.Len(), w.Span().Len})
	}
	return windows
}

// requireTidy runs f as a subtest that must use the stand-in rightly, and leave
// nothing in it.
func requireTidy(t *testing.T, name string, f func(t *testing.T)) {
	t.Helper()
	before := gputest.Objects()
	requireNoLeaks(t, name, f)
	gputest.FailMulticast("", 0)
	require.Zero(t, gputest.Misuses(), name)
	require.Equal(t, before, gputest.Objects(), name)
}

// warmUp makes the contexts and loads the module, which stay.
func warmUp(t *testing.T) {
	t.Run("warm up", func(t *testing.T) { requireMulticast(t, onGPUs, 3, "") })
}

// requireReach stores through each rank's multicast address, with the one kernel
// that the stand-in plays, and looks for that in every part.
func requireReach(t *testing.T, windows []*channel.Window) {
	t.Helper()
	var probes []*nvls.Probe
	for rank, w := range windows {
		probe, err := nvls.NewProbe(w.Span(), rank, len(windows))
		require.NoError(t, err)
		require.Error(t, probe.Check())
		probes = append(probes, probe)
	}
	for rank, w := range windows {
		address := binary.NativeEndian.Uint64(gpu.Arg(new(w.Handle()))[24:])
		require.NoError(t, probes[rank].Store(t.Context(), gpu.Ptr(address)))
	}
	for _, probe := range probes {
		require.NoError(t, errors.Join(probe.Check(), probe.Close()))
	}
}

func TestMulticastOnStandIn(t *testing.T) {
	if !gputest.StandIn(t, switched) {
		return
	}
	warmUp(t)
	requireTidy(t, "windows", func(t *testing.T) {
		ranks := requireMulticast(t, onGPUs, 3, "")
		phases := ranks[0].Phases()
		require.Equal(t, "nvls", phases[len(phases)-1].Name)
		// The stand-in's unit is 4 MiB, and that of its memory 2 MiB.
		for _, n := range []int{5000, 4 << 20, 4<<20 + 1} {
			windows := requireWindows(t, ranks, n, true)
			requireReach(t, windows)
			require.NoError(t, windows[n%3].Close())
			require.False(t, windows[n%3].HasMulticast())
		}
		pair := requireGroup(t, mustSplit(t, ranks, []int{-1, 0, 0}, nil), 1, 2)
		requireReach(t, requireWindows(t, pair, 5000, true))
	})
}

// setUpCalls lists what can fail while an object is set up, each on a rank that makes the call.
var setUpCalls = []struct {
	call string
	rank int
}{
	{"cuMulticastGetGranularity", 1}, {"cuMulticastCreate", 0}, {"cuMemExportToShareableHandle", 0},
	{"cuMemImportFromShareableHandle", 2}, {"cuMulticastAddDevice", 0}, {"cuMulticastAddDevice", 2},
	{"cuMulticastBindMem", 1}, {"cuMemMap", 2}, {"cuMemSetAccess", 0},
}

func TestMulticastFailureTurnsItOffEverywhere(t *testing.T) {
	if !gputest.StandIn(t, switched) {
		return
	}
	warmUp(t)
	try := func(call string, rank int, reason string) {
		requireTidy(t, fmt.Sprint(call, rank), func(t *testing.T) {
			gputest.FailMulticast(call, rank)
			ranks := requireMulticast(t, onGPUs, 3, reason)
			gputest.FailMulticast("", 0)
			requireWindows(t, ranks, 100, false)
		})
	}
	for _, c := range setUpCalls {
		try(c.call, c.rank, c.call)
	}
	try("cuLaunchKernel", 1, "the self-test failed: rank 1 reports")
	try("multimem.st", 2, `the self-test failed: rank 0 reports "word 254 from rank 2 is 0x0`)
}

func TestMulticastFailureLeavesOneWindowWithout(t *testing.T) {
	if !gputest.StandIn(t, switched) {
		return
	}
	warmUp(t)
	requireTidy(t, "job", func(t *testing.T) {
		var log bytes.Buffer
		cfg := onGPUs
		cfg.Logger = slog.New(slog.NewTextHandler(&log, nil))
		ranks := requireMulticast(t, cfg, 3, "")
		held := -1
		for _, c := range setUpCalls {
			log.Reset()
			before := gputest.Objects()
			gputest.FailMulticast(c.call, c.rank)
			requireWindows(t, ranks, 5000, false)
			require.Equal(t, 3, bytes.Count(log.Bytes(), []byte(c.call)), log.String())
			// The first fails before there is an object. Others may keep no more.
			if held < 0 {
				held = gputest.Objects() - before
			}
			require.LessOrEqual(t, gputest.Objects()-before, held, c.call)

			gputest.FailMulticast("", 0)
			requireReach(t, requireWindows(t, ranks, 5000, true))
		}
	})
}

func TestMulticastSaysWhyItIsOff(t *testing.T) {
	for _, c := range []struct {
		name     string
		topology gputest.Topology
		cfg      ibchan.Config
		size     int
		reason   string
	}{
		{"one rank", switched, onGPUs, 1, "only one rank"},
		{"shared", switched, onGPUs, 4, "ranks 0 and 3 share a GPU"},
		{"two hosts", switched, onHosts(onGPUs, 2), 3, "not all ranks reach each other by nvl"},
		{"one lacks it", gputest.Topology{Devices: 3, Multicast: []int{0, 2}}, onGPUs, 3, "no multicast on GPU 1"},
		{"old GPUs", gputest.Topology{Devices: 2, Multicast: []int{0, 1}, Ampere: true}, onGPUs, 2, "compute capability 8.0"},
	} {
		t.Run(c.name, func(t *testing.T) {
			if gputest.StandIn(t, c.topology) {
				requireWindows(t, requireMulticast(t, c.cfg, c.size, c.reason), 100, false)
				require.Zero(t, gputest.Misuses())
			}
		})
	}
}

func TestMulticastVariables(t *testing.T) {
	if !gputest.StandIn(t, switched) {
		return
	}
	for _, c := range [][3]string{{"0", "1", "IBCHAN_NVLS_ENABLE is 0"}, {"", "0", "NCCL_NVLS_ENABLE is 0"}, {"1", "0", ""}, {"", "2", ""}} {
		t.Setenv("IBCHAN_NVLS_ENABLE", c[0])
		t.Setenv("NCCL_NVLS_ENABLE", c[1])
		requireWindows(t, requireMulticast(t, onGPUs, 2, c[2]), 100, c[2] == "")
	}
}

func TestMulticastOnGPUs(t *testing.T) {
	first := gputest.Require(t)
	t.Setenv("IBCHAN_NVLS_ENABLE", "1")
	shared := onGPUs
	shared.GPU = first.UUID().String()
	requireWindows(t, requireMulticast(t, shared, 2, "ranks 0 and 1 share a GPU"), 100, false)
	if !(*cuda.Device)(first).Properties().Multicast {
		require.ErrorContains(t, nvls.Check(first), "multicast")
		require.ErrorIs(t, errOf((*cuda.Device)(first).NewMulticast(cuda.Team{Devices: 2, Bytes: 2 << 20})), errors.ErrUnsupported)
	}

	t.Run("two GPUs", func(t *testing.T) {
		second, err := gpu.Select("", 1)
		require.NoError(t, err)
		if can, _ := first.CanAccess(second); first == second || !can {
			t.Skip("needs two GPUs with peer access")
		}
		if err := nvls.Check(first); err != nil {
			requireWindows(t, requireMulticast(t, onGPUs, 2, err.Error()), 100, false)
		} else {
			requireReach(t, requireWindows(t, requireMulticast(t, onGPUs, 2, ""), 5000, true))
		}
	})
}
