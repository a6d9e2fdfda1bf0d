package ranktest

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/mlx5"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/ib/tcp"
	"github.com/ibchan/ibchan/ib/verbs"
	"github.com/ibchan/ibchan/internal/ibgda"
	"github.com/ibchan/ibchan/internal/private"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
)

// A Path is a way for a job's bytes to travel.
type Path struct {
	Name          string
	Memory, Rings ibchan.Memory
	Transport     ibchan.Transport
	NIC           string
	Doorbell      ibchan.Doorbell
	// mixed says that all this holds only between hosts, and NVL within one.
	mixed bool
}

func pathOf(name string, memory, rings ibchan.Memory, transport ibchan.Transport, nic string, doorbell ibchan.Doorbell) Path {
	return Path{Name: name, Memory: memory, Rings: rings, Transport: transport, NIC: nic, Doorbell: doorbell}
}

// Mixed returns a path that takes p between hosts and NVL within them. Unless the
// job has a HostOf, each two ranks pose as a host.
func (p Path) Mixed() Path {
	p.Name, p.mixed = p.Name+"-mixed", true
	return p
}

// The paths. Unless the job brings its own fabric, sim has two NICs with two
// queue pairs each, and reorders between them. IBGDA runs on the mlx5 model.
var (
	HostNVL    = pathOf("host-nvl", host, host, ibchan.NVL, "", "")
	HostTCP    = pathOf("host-tcp", host, host, ibchan.IBRC, "tcp", "")
	HostSim    = pathOf("host-sim", host, host, ibchan.IBRC, "sim", "")
	HostGDATCP = pathOf("host-ibgda-tcp", host, host, ibchan.IBGDA, "tcp", ibchan.DirectDoorbell)
	HostGDASim = pathOf("host-ibgda-sim-assisted", host, host, ibchan.IBGDA, "sim", ibchan.AssistedDoorbell)
	// HostGDADirect is for tests of IBGDA alone, and is in none of the lists.
	HostGDADirect = pathOf("host-ibgda-sim", host, host, ibchan.IBGDA, "sim", ibchan.DirectDoorbell)
	// These need RDMA devices, and so are in none of the lists.
	HostVerbs    = pathOf("host-verbs", host, host, ibchan.IBRC, "verbs", "")
	HostGDAVerbs = pathOf("host-ibgda-verbs", host, host, ibchan.IBGDA, "verbs", ibchan.DirectDoorbell)

	GPUNVL         = pathOf("gpu-nvl", device, device, ibchan.NVL, "", "")
	GPUTCP         = pathOf("gpu-tcp", device, host, ibchan.IBRC, "tcp", "")
	GPUSim         = pathOf("gpu-sim", device, device, ibchan.IBRC, "sim", "")
	GPUSimPinned   = pathOf("gpu-sim-pinned", device, host, ibchan.IBRC, "sim", "")
	GPUGDATCP      = pathOf("gpu-ibgda-tcp", device, host, ibchan.IBGDA, "tcp", ibchan.DirectDoorbell)
	GPUGDAAssisted = pathOf("gpu-ibgda-tcp-assisted", device, host, ibchan.IBGDA, "tcp", ibchan.AssistedDoorbell)
	GPUGDASim      = pathOf("gpu-ibgda-sim", device, device, ibchan.IBGDA, "sim", ibchan.DirectDoorbell)

	HostPaths = []Path{HostNVL, HostTCP, HostSim, HostGDATCP, HostGDASim}
	GPUPaths  = []Path{GPUNVL, GPUTCP, GPUSim, GPUSimPinned, GPUGDATCP, GPUGDAAssisted, GPUGDASim}
	AllPaths  = slices.Concat(HostPaths, GPUPaths)
)

const host, device = ibchan.HostMemory, ibchan.GPUMemory

// Each runs a subtest for each path. If tests are [Brief], it leaves out two host paths
// whose transports and NICs two others have.
func Each(t *testing.T, paths []Path, test func(t *testing.T, p Path)) {
	t.Helper()
	covered := Brief() && slices.Contains(paths, HostTCP) && slices.Contains(paths, HostGDASim)
	for _, p := range paths {
		if covered && (p == HostSim || p == HostGDATCP) {
			continue
		}
		t.Run(p.Name, func(t *testing.T) { test(t, p) })
	}
}

// Require skips the test if this host or this build cannot take the path.
func (p Path) Require(t testing.TB) {
	t.Helper()
	if p.Memory == ibchan.GPUMemory && !gputest.OnStandIn(t) {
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
	if !p.mixed {
		return cfg
	}
	cfg.Transport = ibchan.NVLAndIBRC
	if p.Transport == ibchan.IBGDA {
		cfg.Transport = ibchan.NVLAndIBGDA
	}
	if cfg.HostOf == nil {
		cfg.HostOf = HostsOf(2)
	}
	return cfg
}

// HostsOf returns a HostOf that gives each host n ranks in a row.
func HostsOf(n int) func(rank int) string {
	return func(rank int) string { return strconv.Itoa(rank / n) }
}

// OnRails returns cfg for hosts of n ranks in a row, on a sim fabric that joins only the ranks with the same position in
// their hosts. No rank can borrow another rail's port, so a link between rails fails the communicator, unless cfg
// goes through [WithFallback]. Use it with a mixed path.
func OnRails(cfg ibchan.Config, n int) (ibchan.Config, *sim.Fabric) {
	fabric := sim.New(sim.Config{Seed: 1, Rails: n, Reorder: true})
	cfg.NIC, cfg.HostOf = ownPortsOnly{fabric}, HostsOf(n)
	return cfg, fabric
}

type ownPortsOnly struct{ ib.Fabric }

func (f ownPortsOnly) Open(ctx context.Context, member ib.Member) ([]ib.NIC, error) {
	if member.Ports != nil {
		return nil, errors.New("this test lets a rank open only its own ports")
	}
	return f.Fabric.Open(ctx, member)
}

// WithFallback lets the pairs that the path's NIC cannot join take tcp, as they do when no NIC is named.
func WithFallback(cfg ibchan.Config) ibchan.Config {
	private.OptionsOf(&cfg).FallBackOnTCP = true
	return cfg
}

// Check fails the test unless comm reaches every peer by the path. A path with no
// Transport leaves that to the test.
func (p Path) Check(t testing.TB, comm *ibchan.Comm) {
	t.Helper()
	require.Equal(t, p.Memory == ibchan.GPUMemory, comm.Device() != nil)
	hosts, linked := comm.Topology().Hosts, comm.Size()-1
	if slices.Max(hosts) > 0 {
		linked = 1
	} else if comm.Size() > 32 {
		linked = 2
	}
	// Quicker ranks may have linked this one since.
	require.GreaterOrEqual(t, len(comm.Paths()), linked)
	if p.Transport == "" {
		return
	}
	require.True(t, !p.mixed || slices.Max(hosts) > 0, "a mixed path needs two hosts")
	for _, got := range comm.Paths() {
		if p.mixed && hosts[got.Peer] == hosts[comm.Rank()] {
			require.Equal(t, ibchan.NVL, got.Transport)
			continue
		}
		require.Equal(t, Path{p.Name, p.Memory, got.Rings, got.Transport, got.NIC, got.Doorbell, p.mixed}, p)
		require.Equal(t, p.Transport == ibchan.IBGDA, got.Modelled)
	}
}

// CheckCounters fails the test if requests have gone any other way than the path's.
func (p Path) CheckCounters(t testing.TB, comm *ibchan.Comm) {
	t.Helper()
	if p.Transport == "" || comm.Size() == 1 || comm.Err() != nil {
		return
	}
	if p.mixed && !slices.ContainsFunc(comm.Paths(), func(got ibchan.Path) bool { return got.Transport != ibchan.NVL }) {
		return // A rank of a large job may have met only its own host's.
	}
	n, err := comm.Counters()
	require.NoError(t, err)
	require.Equal(t, p.Transport == ibchan.IBRC, n.Descriptors > 0, "%+v", n)
	require.Equal(t, p.Transport == ibchan.IBGDA, n.WQEs > 0, "%+v", n)
	require.Equal(t, p.Doorbell == ibchan.AssistedDoorbell, n.AssistedDoorbells > 0, "%+v", n)
}
