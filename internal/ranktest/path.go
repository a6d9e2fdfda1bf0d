package ranktest

import (
	"cmp"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/ib/mlx5"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/ib/tcp"
	"github.com/ibchan/ibchan/ib/verbs"
	"github.com/ibchan/ibchan/internal/gputest"
	"github.com/ibchan/ibchan/internal/ibgda"
)

// A Path is a way for a job's bytes to travel.
type Path struct {
	Name          string
	Memory, Rings ibchan.Memory
	Transport     ibchan.Transport
	NIC           string
	Doorbell      ibchan.Doorbell
}

// The paths. Unless the job brings its own fabric, sim has two NICs with two
// queue pairs each, and reorders between them. IBGDA runs on the mlx5 model.
var (
	HostNVL    = Path{"host-nvl", host, host, ibchan.NVL, "", ""}
	HostTCP    = Path{"host-tcp", host, host, ibchan.IBRC, "tcp", ""}
	HostSim    = Path{"host-sim", host, host, ibchan.IBRC, "sim", ""}
	HostGDATCP = Path{"host-ibgda-tcp", host, host, ibchan.IBGDA, "tcp", ibchan.DirectDoorbell}
	HostGDASim = Path{"host-ibgda-sim-assisted", host, host, ibchan.IBGDA, "sim", ibchan.AssistedDoorbell}
	// HostGDADirect is for tests of IBGDA alone, and is in none of the lists.
	HostGDADirect = Path{"host-ibgda-sim", host, host, ibchan.IBGDA, "sim", ibchan.DirectDoorbell}
	// These need RDMA devices, and so are in none of the lists.
	HostVerbs    = Path{"host-verbs", host, host, ibchan.IBRC, "verbs", ""}
	HostGDAVerbs = Path{"host-ibgda-verbs", host, host, ibchan.IBGDA, "verbs", ibchan.DirectDoorbell}

	GPUNVL         = Path{"gpu-nvl", device, device, ibchan.NVL, "", ""}
	GPUTCP         = Path{"gpu-tcp", device, host, ibchan.IBRC, "tcp", ""}
	GPUSim         = Path{"gpu-sim", device, device, ibchan.IBRC, "sim", ""}
	GPUSimPinned   = Path{"gpu-sim-pinned", device, host, ibchan.IBRC, "sim", ""}
	GPUGDATCP      = Path{"gpu-ibgda-tcp", device, host, ibchan.IBGDA, "tcp", ibchan.DirectDoorbell}
	GPUGDAAssisted = Path{"gpu-ibgda-tcp-assisted", device, host, ibchan.IBGDA, "tcp", ibchan.AssistedDoorbell}
	GPUGDASim      = Path{"gpu-ibgda-sim", device, device, ibchan.IBGDA, "sim", ibchan.DirectDoorbell}

	HostPaths = []Path{HostNVL, HostTCP, HostSim, HostGDATCP, HostGDASim}
	GPUPaths  = []Path{GPUNVL, GPUTCP, GPUSim, GPUSimPinned, GPUGDATCP, GPUGDAAssisted, GPUGDASim}
	AllPaths  = slices.Concat(HostPaths, GPUPaths)
)

const host, device = ibchan.HostMemory, ibchan.GPUMemory

// Each runs a subtest for each path.
func Each(t *testing.T, paths []Path, test func(t *testing.T, p Path)) {
	t.Helper()
	for _, p := range paths {
		t.Run(p.Name, func(t *testing.T) { test(t, p) })
	}
}

// Require skips the test if this host or this build cannot take the path.
func (p Path) Require(t testing.TB) {
	t.Helper()
	if p.Memory == ibchan.GPUMemory {
		gputest.Require(t)
	}
	if err := ibgda.Check(); err != nil && p.Doorbell != "" {
		t.Skip("no IBGDA: ", err)
	}
}

// CrossesProcesses reports whether the path's ranks can be processes.
func (p Path) CrossesProcesses() bool { return p.NIC != "sim" }

// Config returns cfg set to take the path, or as much of it as the path names.
func (p Path) Config(cfg ibchan.Config) ibchan.Config {
	cfg.Memory, cfg.Transport, cfg.Doorbell = p.Memory, cmp.Or(p.Transport, cfg.Transport), cmp.Or(p.Doorbell, cfg.Doorbell)
	switch {
	case cfg.NIC != nil:
	case p.NIC == "tcp":
		cfg.NIC = tcp.Fabric{}
	case p == HostGDAVerbs:
		cfg.NIC = mlx5.NewModel(verbs.Fabric{})
	case p.NIC == "verbs":
		cfg.NIC = verbs.Fabric{}
	case p.NIC == "sim":
		cfg.NIC = sim.New(sim.Config{Seed: 1, NICs: 2, Reorder: true})
		cfg.Geometry.QPsPerConnection = 2
	}
	if p == GPUSimPinned {
		cfg.Rings = p.Rings
	}
	return cfg
}

// Check fails the test unless comm reaches every peer by the path. A path with no
// Transport leaves that to the test.
func (p Path) Check(t testing.TB, comm *ibchan.Comm) {
	t.Helper()
	require.Equal(t, p.Memory == ibchan.GPUMemory, comm.Device() != nil)
	linked := comm.Size() - 1
	if comm.Size() > 32 {
		linked = 2
	}
	// Quicker ranks of a large job may have linked this one since.
	require.GreaterOrEqual(t, len(comm.Paths()), linked)
	if p.Transport == "" {
		return
	}
	for _, got := range comm.Paths() {
		require.Equal(t, Path{p.Name, p.Memory, got.Rings, got.Transport, got.NIC, got.Doorbell}, p)
		require.Equal(t, p.Transport == ibchan.IBGDA, got.Modelled)
	}
}

// checkCounters fails the test if requests have gone any other way than the path's.
func (p Path) checkCounters(t testing.TB, comm *ibchan.Comm) {
	t.Helper()
	if p.Transport == "" || comm.Size() == 1 || comm.Err() != nil {
		return
	}
	n, err := comm.Counters()
	require.NoError(t, err)
	require.Equal(t, p.Transport == ibchan.IBRC, n.Descriptors > 0, "%+v", n)
	require.Equal(t, p.Transport == ibchan.IBGDA, n.WQEs > 0, "%+v", n)
	require.Equal(t, p.Doorbell == ibchan.AssistedDoorbell, n.AssistedDoorbells > 0, "%+v", n)
}
