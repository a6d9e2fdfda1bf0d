package ibchan

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"time"

	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/mlx5"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/ib/tcp"
	"github.com/ibchan/ibchan/internal/env"
	"github.com/ibchan/ibchan/internal/fabric"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/ibgda"
	"github.com/ibchan/ibchan/internal/launchenv"
	"github.com/ibchan/ibchan/internal/nvls"
	"github.com/ibchan/ibchan/internal/private"
	"github.com/ibchan/ibchan/internal/sockets"
	"github.com/ibchan/ibchan/internal/stderr"
	"github.com/ibchan/ibchan/trace"
)

// Geometry is the shape of a communicator's channels.
type Geometry = channel.Geometry

// Memory is a kind of memory.
type Memory string

// The kinds of memory.
const (
	HostMemory Memory = "host"
	GPUMemory  Memory = "gpu"
)

// A Transport is a way to move bytes to a peer.
type Transport string

const (
	// NVL stores into the peer's mapped memory: shared memory between the
	// processes of a host, NVLink or PCIe between its GPUs, or shared host memory
	// between GPUs that do not use peer access.
	NVL Transport = "nvl"
	// IBRC has proxy goroutines post writes to a NIC.
	IBRC Transport = "ibrc"
	// IBGDA has the owner of a channel, a kernel or a goroutine, post to an mlx5
	// NIC itself. It has run only against a model of one, never on ConnectX,
	// and so is taken only by name.
	IBGDA Transport = "ibgda"

	// NVLAndIBRC is the default of [Config.Transport]: NVL for the peers that it reaches, and IBRC for the rest.
	NVLAndIBRC Transport = "nvl+ibrc"
	// NVLAndIBGDA is likewise, with IBGDA for the rest. A [Path] has neither of these two.
	NVLAndIBGDA Transport = "nvl+ibgda"
)

// A Doorbell is a way for IBGDA to tell the NIC of new requests.
type Doorbell string

const (
	// DirectDoorbell has the owner of a channel store to the NIC's register. A GPU
	// can do so only if its driver lets it map the register.
	DirectDoorbell Doorbell = "direct"
	// AssistedDoorbell has a proxy goroutine do that when the owner asks.
	AssistedDoorbell Doorbell = "assisted"
)

// Config describes one rank. With the zero value a rank uses host memory, and
// learns its number and the size of the job from the environment.
//
// All ranks must agree on Geometry, Memory, Transport and the kind of NIC.
type Config struct {
	// Rank is this rank's number, from 0, among Size. If Size is zero they are
	// $IBCHAN_RANK and $IBCHAN_SIZE, or come from torchrun, mpirun or srun. With no
	// launcher the job has one rank.
	Rank, Size int
	// Addr is the host:port at which the others reach rank 0, or host,host:port if one
	// of several will do. The default is $IBCHAN_ADDR, and then follows from that launcher.
	Addr string
	// Secret keeps others out of the job. The default is $IBCHAN_SECRET, and then
	// the user's own, from the file ~/.ibchan-secret, which is made on first use.
	Secret []byte
	// Interfaces picks the network interfaces of the control links and the tcp NIC,
	// as in "^docker,lo" or "=eth0". The default is $IBCHAN_SOCKET_IFNAME, then
	// $NCCL_SOCKET_IFNAME, then all, with the one that routes to rank 0 first.
	Interfaces string
	// Exchange, if set, replaces Addr with the embedder's own way of exchanging
	// bytes, and makes Secret optional. It returns all ranks' bytes, which are of one
	// length, in rank order. It is called only during Connect.
	Exchange func(ctx context.Context, mine []byte) ([][]byte, error)
	// HostOf, if set, is asked for the id of this rank's host. Ranks that are given
	// different ids never use NVL between them, so one machine can pose as several.
	// The default is $IBCHAN_HOSTID, then $NCCL_HOSTID, then the host name, which
	// keeps no ranks apart. [Local] calls it for all ranks at once.
	HostOf func(rank int) string

	// Geometry takes the fields that are zero from $IBCHAN_CHANNELS, $IBCHAN_CHANNEL_BYTES,
	// $IBCHAN_DEPTH, $IBCHAN_QPS_PER_CONNECTION and $IBCHAN_QUEUE_DEPTH.
	Geometry Geometry
	// Memory is where the buffers are, and so who drives the channels: goroutines
	// for HostMemory, the default, and kernels for GPUMemory.
	Memory Memory
	// GPU is the ordinal or the UUID of this rank's GPU. By default the ranks of a
	// host take its GPUs in turn.
	GPU string

	// Transport is used for every peer, or Connect fails. The default is
	// $IBCHAN_TRANSPORT, and then NVLAndIBRC.
	Transport Transport
	// NIC, if set, is the network that IBRC and IBGDA use, or Connect fails. The default
	// is the kind that $IBCHAN_NIC names. Without that, it is verbs.Fabric if that works
	// for all ranks and $IBCHAN_IB_DISABLE or $NCCL_IB_DISABLE does not forbid it, and
	// otherwise, for IBRC, tcp.Fabric. For IBGDA, tcp and sim are put behind an [mlx5.Model].
	NIC ib.Fabric
	// Doorbell is how IBGDA rings, if Transport names that. The default is $IBCHAN_DOORBELL.
	// Without that, it rings directly where it can, and is assisted elsewhere.
	Doorbell Doorbell
	// Rings is where a GPU communicator keeps the rings that a NIC fills: by default in GPU
	// memory if the NIC reaches that well and is near the GPU, and otherwise in pinned host memory.
	Rings Memory
	// Proxies is the most goroutines that serve the NICs. The default, from 1 to 4,
	// depends on the cores that a rank has. With none to spare, a rank on host memory
	// then does most of the proxy's work in its own calls.
	Proxies int
	// NoFailover has the failure of a queue pair, a port or a connection fail the communicator. By default IBRC
	// moves the traffic and carries on. $IBCHAN_FAILOVER=off sets it. All ranks must agree.
	NoFailover bool

	// Timeout bounds Connect and every later wait. The default is $IBCHAN_TIMEOUT, and
	// then 10 minutes, to outlast a rank that is writing a checkpoint.
	Timeout time.Duration
	// Logger, if set, is told of the paths chosen and of failures. Without one,
	// NCCL_DEBUG=INFO prints the paths and any warnings on stderr.
	Logger *slog.Logger
	// Profiler, if set, is told of each call and of what proxies post.
	Profiler trace.Profiler
	// EventSlots is how many calls' events may wait for the profiler, up to 65,536. It is
	// rounded up to a power of two. The default is 4,096, or fewer with over 41 channels.
	EventSlots int

	optionsHolder // Package private reaches it through a promoted method.

	secretSource secretSource
	// launched is zero unless the rank and the size came from a launcher.
	launched launchenv.Info
	// addrIsHint says that Addr is from a launcher, which may have told other hosts another.
	addrIsHint bool
	// localRank is nil unless the launcher gave one.
	localRank *int
	// hostID is empty unless the user gave one.
	hostID string
	// nvlsOff names the variable that turns multicast off, if one does.
	nvlsOff string
	// gpuSettings is read only for GPUMemory.
	gpuSettings fabric.GPUSettings
	// local says that all ranks are in this process.
	local bool
	// printPaths says that NCCL_DEBUG asks for the paths, and that there was no Logger to tell.
	printPaths bool
	tuning     tuningFile
}

// The alias keeps the embedded field out of the API.
type optionsHolder = private.OptionsHolder

func (cfg *Config) options() *private.Options { return private.OptionsOf(cfg) }

const maxProxies = 256

func invalidConfig(format string, args ...any) error { return fault.New(ErrInvalid, format, args...) }

// resolve follows resolveRank. It fills in the other defaults and checks the result.
func (cfg *Config) resolve() error {
	if err := cfg.resolveHost(); err != nil {
		return err
	}
	cfg.nvlsOff, _ = nvls.Disabled()
	cfg.Memory = cmp.Or(cfg.Memory, HostMemory)
	if err := cfg.resolveTimeout(); err != nil {
		return err
	}
	if !cfg.local && cfg.Interfaces == "" {
		cfg.Interfaces, _ = sockets.SiteInterfaces()
	}
	if _, err := sockets.SitePorts(); err != nil {
		return invalidConfig("%w", err)
	}
	if err := cfg.resolvePathFromEnv(); err != nil {
		return invalidConfig("%w", err)
	}
	if err := cfg.resolveFailover(); err != nil {
		return invalidConfig("%w", err)
	}
	// A slip in the site's settings must not pass for a host without a NIC.
	if _, off := fabric.Disabled(); !off && cfg.NIC == nil && cfg.Transport != NVL {
		if _, err := (fabric.Settings{}).Resolve(); err != nil {
			return invalidConfig("%w", err)
		}
	}
	switch cfg.NIC.(type) {
	case tcp.Fabric, *tcp.Fabric, *sim.Fabric:
		if cfg.nicTransport() == IBGDA {
			cfg.NIC = mlx5.NewModel(cfg.NIC)
		}
	}
	cfg.tuning = readTuningFile()
	cfg.printPaths = cfg.Logger == nil && env.Verbose()
	if cfg.printPaths {
		cfg.Logger = stderr.Warnings()
	} else if cfg.Logger == nil {
		cfg.Logger = slog.New(slog.DiscardHandler)
	}
	if err := cfg.resolveSharedVariables(); err != nil {
		return err
	}
	switch {
	case cfg.Memory != HostMemory && cfg.Memory != GPUMemory:
		return invalidConfig("Memory is %q; it must be %q or %q", cfg.Memory, HostMemory, GPUMemory)
	case cfg.Rings != "" && cfg.Rings != HostMemory && cfg.Rings != GPUMemory:
		return invalidConfig("Rings is %q; it must be %q, %q or empty", cfg.Rings, HostMemory, GPUMemory)
	case cfg.Transport != "" && !slices.Contains(env.Transports[Transport](), cfg.Transport):
		return invalidConfig("Transport is %q; it must be one of %q, or empty", cfg.Transport, env.Transports[Transport]())
	case cfg.Doorbell != "" && cfg.Doorbell != DirectDoorbell && cfg.Doorbell != AssistedDoorbell:
		return invalidConfig("Doorbell is %q; it must be %q, %q or empty", cfg.Doorbell, DirectDoorbell, AssistedDoorbell)
	case cfg.Memory == HostMemory && (cfg.GPU != "" || cfg.Rings == GPUMemory):
		return invalidConfig("GPU and Rings ask for a GPU, so Memory must be %q", GPUMemory)
	case cfg.Proxies < 0 || cfg.Proxies > maxProxies:
		return invalidConfig("Proxies is %d; it must be from 0 to %d", cfg.Proxies, maxProxies)
	case cfg.EventSlots < 0 || cfg.EventSlots > maxEventSlots:
		return invalidConfig("EventSlots is %d; it must be from 0 to %d", cfg.EventSlots, maxEventSlots)
	case cfg.Timeout < 0:
		return invalidConfig("Timeout is %v; it must not be negative", cfg.Timeout)
	}
	return cfg.resolveGeometryFromEnv()
}

func (cfg *Config) checkGeometry() error {
	if cfg.nicTransport() == IBGDA && cfg.Geometry.QueueDepth > ibgda.MaxDepth {
		return invalidConfig("Geometry.QueueDepth is %d, and the limit is %d for ibgda", cfg.Geometry.QueueDepth, ibgda.MaxDepth)
	}
	// The defaults are filled in for good once it is known where the ranks are.
	_, err := resolveGeometry(cfg.Geometry, usualDefaults)
	return err
}

const (
	defaultTimeout = 10 * time.Minute
	// noDeadline is a century, so that sums with it do not overflow a Duration.
	noDeadline = 100 * 365 * 24 * time.Hour
)

func (cfg *Config) resolveTimeout() (err error) {
	if cfg.Timeout == 0 {
		if cfg.Timeout, err = env.Timeout.Duration(); err != nil {
			return invalidConfig("%w", err)
		}
	}
	if cfg.options().NoDeadline {
		cfg.Timeout = cmp.Or(cfg.Timeout, noDeadline)
	}
	cfg.Timeout = cmp.Or(cfg.Timeout, defaultTimeout)
	return nil
}

func (cfg *Config) allowsNVL() bool { return cfg.Transport != IBRC && cfg.Transport != IBGDA }

// nicTransport returns the transport of the peers that take a NIC.
func (cfg *Config) nicTransport() Transport {
	if cfg.Transport == IBGDA || cfg.Transport == NVLAndIBGDA {
		return IBGDA
	}
	return IBRC
}
