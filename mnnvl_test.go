package ibchan_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
	"github.com/ibchan/ibchan/internal/transport"
)

// onMachinesOf puts each n ranks in a row on a machine of their own, whose Unix sockets the others cannot reach.
func onMachinesOf(t *testing.T, n int) ibchan.Config {
	hideFromNVL(t, func(rank, peer int) bool { return rank/n != peer/n })
	ibchan.ChangeLinks(t, func(cfg *transport.Config) {
		cfg.Roster = slices.Clone(cfg.Roster)
		for rank := range cfg.Roster {
			name := fmt.Sprint("tray", rank/n)
			cfg.Roster[rank].Host, cfg.Roster[rank].Machine = name, name
		}
	})
	cfg := onGPUs
	cfg.NIC = sim.New(sim.Config{})
	return cfg
}

func TestNVLinkDomainIsOneHost(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 4, Fabric: true, Multicast: []int{0, 1, 2, 3}}) {
		return
	}
	// Contexts and modules stay.
	t.Run("warm up", func(t *testing.T) {
		_, err := collectives.New(requireMulticast(t, onGPUs, 4, "")[0].Comm)
		require.NoError(t, err)
	})
	requireTidy(t, "job", func(t *testing.T) {
		ranks := requireMulticast(t, onMachinesOf(t, 2), 4, "")
		requireRings(t, ranks, noPair, "")
		requireSharedParts(t, ranktest.Windows(t, ranks, 100))
		requireSharedParts(t, hostWindows(t, ranks, 100))
		requireReach(t, requireWindows(t, ranks, 10_000, true))
		registered := register(t, ranks, 16<<20)
		requireReach(t, registered)
		require.Equal(t, collectives.NVLS, algorithmIn(t, ranks[0], registered[0]))
	})
}

func TestNVLinkDomainsMeetByNIC(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 4, Fabric: true, Islands: [][]int{{0, 1}, {2, 3}}}) {
		return
	}
	t.Run("warm up", func(t *testing.T) { mustConnect(t, byExchange(t, 4, onMachinesOf(t, 1))) })
	requireTidy(t, "job", func(t *testing.T) {
		ranks := mustConnect(t, byExchange(t, 4, onMachinesOf(t, 1)))
		require.Equal(t, []int{0, 0, 1, 1}, ranks[0].Topology().Hosts)
		paths := ranks[0].Paths()
		require.Equal(t, []ibchan.Transport{ibchan.NVL, ibchan.IBRC}, []ibchan.Transport{paths[0].Transport, paths[1].Transport})
		require.Contains(t, paths[1].Refused[0].Reason, "by NVLink between hosts: gpu: importing")
	})
}

// Connect links only neighbours, and those are enough to find the domain.
func TestLateLinksInAnNVLinkDomain(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 36, Fabric: true}) {
		return
	}
	cfg := onMachinesOf(t, 4)
	cfg.Geometry = single.Geometry
	ranks := mustConnect(t, byExchange(t, 36, cfg))
	require.Equal(t, make([]int, 36), ranks[0].Topology().Hosts)
	windows := ranktest.Windows(t, ranks, 4)
	require.NoError(t, ranks[0].Prepare(t.Context(), 20))
	require.Equal(t, ibchan.Path{Peer: 20, Transport: ibchan.NVL, Rings: ibchan.GPUMemory}, ranks[0].Paths()[1])
	require.NoError(t, windows[20].Span().Write([]byte("late")))
	require.Equal(t, "late", mappedPart(t, windows[0], 20))
}

func TestMachinesWithoutFabricHandlesStayApart(t *testing.T) {
	for name, c := range map[string]struct {
		topology gputest.Topology
		variable string
		value    string
	}{
		"an old driver":   {topology: gputest.Topology{Devices: 2}},
		"no IMEX channel": {topology: gputest.Topology{Devices: 2, Fabric: true, NoIMEX: true}},
		"turned off":      {gputest.Topology{Devices: 2, Fabric: true}, "NCCL_MNNVL_ENABLE", "0"},
		"no peer access":  {gputest.Topology{Devices: 2, Fabric: true}, "NCCL_P2P_DISABLE", "1"},
	} {
		t.Run(name, func(t *testing.T) {
			if !gputest.StandIn(t, c.topology) {
				return
			}
			if c.variable != "" {
				t.Setenv(c.variable, c.value)
			}
			ranks := mustConnect(t, byExchange(t, 2, onMachinesOf(t, 1)))
			require.Equal(t, []int{0, 1}, ranks[0].Topology().Hosts)
			require.Equal(t, ibchan.IBRC, ranks[0].Paths()[0].Transport)
			ranktest.Windows(t, ranks, 100)
		})
	}
}

// The stand-in's multicast takes units of 4 MiB, and its memory comes in units of 2 MiB.
func TestRegisteredMemoryHasMulticastIfItFillsItsUnits(t *testing.T) {
	if !gputest.StandIn(t, switched) {
		return
	}
	warmUp(t)
	requireTidy(t, "job", func(t *testing.T) {
		ranks := requireMulticast(t, onGPUs, 3, "")
		for n, want := range map[int]bool{5000: false, 3 << 20: true, 4 << 20: true, 5 << 20: false} {
			windows := register(t, ranks, n)
			require.Equal(t, want, windows[0].HasMulticast(), n)
			if want {
				requireReach(t, windows)
			}
		}
	})
}
