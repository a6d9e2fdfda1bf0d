package ibchan_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

// setEnvironment sets the given variables, and clears the others that Connect reads. The home is an empty one.
func setEnvironment(t *testing.T, values map[string]string) {
	t.Setenv("HOME", t.TempDir())
	for _, name := range []string{"RANK", "SIZE", "LOCAL_RANK", "ADDR", "SECRET"} {
		t.Setenv("IBCHAN_"+name, values[name])
	}
}

func requireRefused(t *testing.T, cfg ibchan.Config, text string) {
	t.Helper()
	// A config that slips through would wait for ranks that never come.
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
	defer cancel()
	comm, err := ibchan.Connect(ctx, cfg)
	ranktest.RequireError(t, err, ibchan.ErrInvalid, text)
	require.Nil(t, comm)
}

func TestInvalidFieldsAreRefusedByName(t *testing.T) {
	setEnvironment(t, nil)
	addr, secret := ranktest.FreeAddr(t), []byte("secret")
	unused := func(context.Context, []byte) ([][]byte, error) { return nil, errors.New("it must not be called") }
	for text, cfg := range map[string]ibchan.Config{
		"Size is -1":                {Size: -1},
		"Size is 1073741824":        {Size: 1 << 30},
		"Size is 0":                 {Exchange: unused},
		"Rank is -1":                {Rank: -1, Size: 2},
		"Rank is 2":                 {Rank: 2, Size: 2},
		"set Addr or IBCHAN_ADDR":   {Size: 2, Secret: secret},
		`"no port" must be host`:    {Size: 2, Secret: secret, Addr: "no port"},
		"Addr and Exchange":         {Size: 2, Addr: addr, Exchange: unused},
		`Memory is "disk"`:          {Memory: "disk"},
		`Rings is "disk"`:           {Rings: "disk"},
		`Transport is "udp"`:        {Transport: "udp"},
		`Doorbell is "knocker"`:     {Doorbell: "knocker"},
		"GPU and Rings":             {GPU: "0"},
		`Memory must be "gpu"`:      {Rings: ibchan.GPUMemory},
		"Proxies is -1":             {Proxies: -1},
		"Proxies is 257":            {Proxies: 257},
		"Timeout is -1s":            {Timeout: -time.Second},
		"Geometry.Channels":         {Geometry: ibchan.Geometry{Channels: -1}},
		"Geometry.ChannelBytes":     {Geometry: ibchan.Geometry{ChannelBytes: 1000}},
		"Geometry.Depth":            {Geometry: ibchan.Geometry{Depth: 1}},
		"Geometry.QPsPerConnection": {Geometry: ibchan.Geometry{QPsPerConnection: 65}},
		"Geometry.QueueDepth":       {Geometry: ibchan.Geometry{QueueDepth: 3}},
	} {
		t.Run(text, func(t *testing.T) { requireRefused(t, cfg, text) })
	}
}

func TestLocalRefusesBadArguments(t *testing.T) {
	for _, c := range []struct {
		n    int
		cfg  ibchan.Config
		text string
	}{
		{0, small, "0 ranks"},
		{1025, small, "1025 ranks"},
		{2, ibchan.Config{Rank: 1}, "Local sets"},
		{2, ibchan.Config{Size: 2}, "Local sets"},
		{2, ibchan.Config{Addr: ranktest.FreeAddr(t)}, "Local sets"},
		{2, ibchan.Config{Geometry: ibchan.Geometry{Depth: 1}}, "Geometry.Depth"},
	} {
		comms, err := ibchan.Local(t.Context(), c.n, c.cfg)
		ranktest.RequireError(t, err, ibchan.ErrInvalid, c.text)
		require.Nil(t, comms)
	}
}

func TestBadEnvironmentIsRefusedByName(t *testing.T) {
	for text, values := range map[string]map[string]string{
		`IBCHAN_RANK is "one"`:      {"RANK": "one", "SIZE": "2"},
		`IBCHAN_SIZE is "-2"`:       {"RANK": "0", "SIZE": "-2"},
		`IBCHAN_LOCAL_RANK is "1x"`: {"RANK": "0", "SIZE": "1", "LOCAL_RANK": "1x"},
		"IBCHAN_SIZE is not":        {"RANK": "0"},
		"IBCHAN_RANK is not":        {"SIZE": "2"},
		"Rank is 2":                 {"RANK": "2", "SIZE": "2"},
		"IBCHAN_ADDR":               {"RANK": "0", "SIZE": "2", "SECRET": "s"},
	} {
		t.Run(text, func(t *testing.T) {
			setEnvironment(t, values)
			requireRefused(t, ibchan.Config{}, text)
		})
	}
}

func TestEnvironmentGivesRankAndSizeOnlyIfUnset(t *testing.T) {
	cfgs := byAddr(t, 3, small)
	setEnvironment(t, map[string]string{"RANK": "2", "SIZE": "3", "ADDR": cfgs[0].Addr, "SECRET": string(cfgs[0].Secret)})
	cfgs[1].Addr, cfgs[1].Secret = "", nil
	cfgs[2] = small
	ranks := mustConnect(t, cfgs)
	for i, r := range ranks {
		require.Equal(t, []int{i, 3}, []int{r.Rank(), r.Size()})
	}
	requireWorking(t, ranks)
}

func TestZeroConfigIsAJobOfOne(t *testing.T) {
	setEnvironment(t, nil)
	ranks := mustConnect(t, []ibchan.Config{{}})
	r := ranks[0]
	require.Equal(t, []int{0, 1}, []int{r.Rank(), r.Size()})
	require.Nil(t, r.Device())
	require.Empty(t, r.Paths())
	g := r.Geometry()
	require.Equal(t, ibchan.Geometry{Channels: 8, ChannelBytes: 4 * g.SlotBytes(), Depth: 4, QPsPerConnection: 1, QueueDepth: 64}, g)
	requireWorking(t, ranks)
}

func TestDifferingFieldsAreNamedOnEveryRank(t *testing.T) {
	for _, c := range []struct {
		field, common, odd string
		change             func(*ibchan.Config)
	}{
		// It is refused before any rank looks for a GPU.
		{"Memory", `"host"`, `"gpu"`, func(c *ibchan.Config) { c.Memory = ibchan.GPUMemory }},
		{"Transport", `""`, `"ibrc"`, func(c *ibchan.Config) { c.Transport = ibchan.IBRC }},
		{"NIC", `""`, `"sim"`, func(c *ibchan.Config) { c.NIC = sim.New(sim.Config{}) }},
		{"Geometry.Channels", "8", "4096", func(c *ibchan.Config) { c.Geometry.Channels = 4096 }},
		{"Geometry.Depth", "4", "128", func(c *ibchan.Config) { c.Geometry.Depth = 128 }},
		{"Geometry.ChannelBytes", `\d+`, "64", func(c *ibchan.Config) { c.Geometry.ChannelBytes = 64 }},
		{"Geometry.QPsPerConnection", "1", "2", func(c *ibchan.Config) { c.Geometry.QPsPerConnection = 2 }},
		{"Geometry.QueueDepth", "64", "5", func(c *ibchan.Config) { c.Geometry.QueueDepth = 5 }},
	} {
		requireNoLeaks(t, c.field, func(t *testing.T) {
			cfgs := byExchange(t, 4, ibchan.Config{})
			c.change(&cfgs[2])
			_, errs := connect(t, cfgs)
			for _, err := range errs {
				require.ErrorIs(t, err, ibchan.ErrMismatch)
				require.Regexp(t, fmt.Sprintf("%s is %s on rank 0 and %s on rank 2", c.field, c.common, c.odd), err.Error())
			}
		})
	}
}

func TestDefaultSlotsShrinkOnlyBetweenMappedPeers(t *testing.T) {
	for ranks, kib := range map[int]int{2: 128, 5: 128, 6: 64, 9: 64, 10: 32} {
		for path, want := range map[ranktest.Path]int{ranktest.HostNVL: kib << 10, ranktest.HostTCP: 128 << 10} {
			cfg := ibchan.Config{Geometry: ibchan.Geometry{Channels: 1}}
			require.Equal(t, want, ranktest.Start(t, ranktest.Job{Path: path, Ranks: ranks, Config: cfg})[0].Geometry().SlotBytes())
		}
	}
}

func TestDefaultsAgreeWithTheirValues(t *testing.T) {
	cfgs := byExchange(t, 2, small)
	cfgs[1].Geometry.Depth, cfgs[1].Memory, cfgs[1].Proxies = 4, ibchan.HostMemory, 2
	requireWorking(t, mustConnect(t, cfgs))
}

func TestRanksChooseTheirGPUs(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 3}) {
		return
	}
	base := small
	base.Memory = ibchan.GPUMemory
	ordinals := func(cfgs []ibchan.Config) (chosen []int) {
		for _, r := range mustConnect(t, cfgs) {
			ranktest.GPUNVL.Check(t, r.Comm)
			chosen = append(chosen, r.Device().Ordinal())
		}
		return chosen
	}
	require.Equal(t, []int{0, 1, 2, 0, 1}, ordinals(byExchange(t, 5, base)), "in turn")

	const uuidOfGPU1 = "GPU-a0a1a2a3-a4a5-a6a7-a8a9-aaabacadae01"
	cfgs := byExchange(t, 3, base)
	cfgs[0].GPU, cfgs[2].GPU = "2", uuidOfGPU1
	require.Equal(t, []int{2, 1, 1}, ordinals(cfgs), "by ordinal, in turn and by UUID")

	for localRank, want := range map[int]int{2: 2, 4: 1} {
		setEnvironment(t, map[string]string{"RANK": "0", "SIZE": "1", "LOCAL_RANK": strconv.Itoa(localRank)})
		require.Equal(t, []int{want}, ordinals([]ibchan.Config{base}), "by the launcher's local rank")
	}

	cfgs = byExchange(t, 2, base)
	cfgs[1].GPU = "3"
	_, errs := connect(t, cfgs)
	ranktest.RequireError(t, errs[1], ibchan.ErrInvalid, uuidOfGPU1)
	ranktest.RequireError(t, errs[0], ibchan.ErrAborted, `rank 1: connect: GPU: gpu: no device "3"`)
}

func TestTimeoutFromTheEnvironment(t *testing.T) {
	setEnvironment(t, nil)
	for _, text := range []string{"soon", "0", "0s", "-1h"} {
		t.Setenv("IBCHAN_TIMEOUT", text)
		requireRefused(t, ibchan.Config{}, fmt.Sprintf("IBCHAN_TIMEOUT is %q", text))
	}
	for _, c := range []struct {
		text    string
		timeout time.Duration
		want    string
	}{{" 70 ms ", 0, "70ms"}, {"0.04", 0, "40ms"}, {"600", 30 * time.Millisecond, "30ms"}} {
		t.Setenv("IBCHAN_TIMEOUT", c.text)
		_, err := ibchan.Connect(t.Context(), ibchan.Config{Size: 2, Addr: ranktest.FreeAddr(t), Secret: []byte("s"), Timeout: c.timeout})
		ranktest.RequireError(t, err, ibchan.ErrTimeout, "not done in "+c.want)
	}
}
