package ibchan

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/ib/tcp"
	"github.com/ibchan/ibchan/internal/bootstrap"
	"github.com/ibchan/ibchan/internal/endpoint"
	"github.com/ibchan/ibchan/internal/fabric"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/gpurt"
	"github.com/ibchan/ibchan/internal/private"
	"github.com/ibchan/ibchan/internal/shortage"
	"github.com/ibchan/ibchan/internal/transport"
	"github.com/ibchan/ibchan/internal/watchdog"
)

const opConnect = "connect"

// Connect joins this rank to the others of its job, which all call it, and
// returns when their paths have been probed. ctx bounds only Connect.
//
// If cfg is invalid, Connect first gives the reason to the other ranks, so that they do not wait for this one. It
// looks for them for a second, or makes its calls of [Config.Exchange].
func Connect(ctx context.Context, cfg Config) (*Comm, error) {
	if err := cfg.resolveRank(); err != nil {
		if ctx != nil && errors.Is(err, errNoSecret) {
			cfg.joinWithoutSecret(ctx)
		}
		return nil, fault.At(opConnect, fault.None, shortage.Explain(err))
	}
	if err := shortage.Explain(cfg.resolve()); err != nil {
		if ctx != nil && !cfg.local { // Local ends its other ranks itself.
			cfg.tellOthers(ctx, err)
		}
		return nil, fault.At(opConnect, fault.None, err)
	}
	return cfg.connect(ctx, opConnect)
}

// tellOthers goes to the rendezvous only to say why this rank cannot join. The rank must have been resolved.
func (cfg *Config) tellOthers(ctx context.Context, reason error) {
	limit := defaultTimeout
	if cfg.Timeout > 0 {
		limit = cfg.Timeout
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	_, _ = bootstrap.Join(ctx, cfg.rendezvous(reason)) // It returns the reason, or an error that matters less.
}

func (cfg *Config) rendezvous(unready error) bootstrap.Config {
	return bootstrap.Config{
		Rank: cfg.Rank, Size: cfg.Size, Addr: cfg.Addr, AddrIsHint: cfg.addrIsHint, Secret: cfg.Secret, Exchange: cfg.Exchange,
		Interfaces: cfg.Interfaces, Rendezvous: cfg.options().Rendezvous, Unready: unready,
	}
}

// connect makes a communicator of the ranks at the rendezvous of a resolved configuration.
func (cfg *Config) connect(ctx context.Context, op string) (*Comm, error) {
	c := newComm(*cfg)
	c.origin = new(*cfg)
	c.origin.Secret = bytes.Clone(cfg.Secret) // The caller may erase its own.
	return c.open(ctx, op, cfg.rendezvous(shortage.Threads()))
}

func newComm(cfg Config) *Comm {
	c := &Comm{cfg: cfg, askedGeometry: cfg.Geometry, log: cfg.Logger.With("rank", cfg.Rank), phaseStart: time.Now()}
	c.word = fault.NewWord(cfg.Size, failureHandler{c})
	c.self = endpoint.Rank{
		Rank: cfg.Rank, Timeout: cfg.Timeout, Word: c.word, Links: make([]atomic.Pointer[endpoint.Link], cfg.Size),
		Prepare: c.Prepare,
	}
	c.watchdog = watchdog.New(&c.self, func() *bootstrap.Mesh { return c.mesh })
	c.self.Watchdog = c.watchdog
	c.links.Init(&c.self)
	c.working, c.unclosed = newLifetime(), newLifetime()
	private.Of(c).Drain, private.Of(c).BeginShrink, private.Of(c).Network = c.drain, c.beginShrink, c.network
	private.Of(c).PeerAddresses, private.Of(c).Mappings = c.peerAddresses, c.links.CountMappings
	private.Of(c).NeedsFlush = c.self.NeedsFlush
	private.Of(c).Log, private.Of(c).Tuning = c.log, cfg.tuning.TuningFile
	private.Of(c).CanFailOver, private.Of(c).FlapPorts = c.links.CanFailOver, c.links.FlapPorts
	private.Of(c).AllocScratch = c.allocScratch
	c.close = sync.OnceValue(c.shutDown)
	return c
}

// open connects c to the ranks that it finds at the rendezvous, and closes it if it cannot.
func (c *Comm) open(ctx context.Context, op string, rendezvous bootstrap.Config) (*Comm, error) {
	err := c.withControl(ctx, op, func(ctx context.Context) error { return c.connect(ctx, rendezvous) })
	c.links.AllowLate()
	if err != nil {
		_ = c.Close() // Its errors would only follow from this one.
		return nil, err
	}
	if c.cfg.options().LossIsLeave {
		c.mesh.TolerateLosses()
	}
	c.log.Debug("connected", "phases", c.phases)
	if c.cfg.printPaths {
		c.links.PrintPaths()
	}
	return c, nil
}

// connect takes the steps of Connect in order.
func (c *Comm) connect(ctx context.Context, rendezvous bootstrap.Config) (err error) {
	rendezvous.Rank, rendezvous.Size, rendezvous.RegroupTimeout, rendezvous.Logger = c.Rank(), c.Size(), c.cfg.Timeout, c.log
	rendezvous.OnFail = func(f bootstrap.Failure) { _ = c.word.Fail(c.fromWire(f)) }
	rendezvous.OnNotify, rendezvous.SeemsAlive, rendezvous.AwaitSilence = c.links.OnNotify, c.links.SeemsAlive, c.links.AwaitSilence
	rendezvous.OnQuery, rendezvous.OnReply = c.replyToQuery, c.watchdog.OnReply
	rendezvous.OnLeave = c.word.Leave
	if c.mesh, err = c.cfg.secretSource.join(ctx, rendezvous); err != nil {
		return err
	}
	c.endPhase("meet")
	if err := c.agree(ctx); err != nil {
		return err
	}
	c.endPhase("agree")
	c.self.Alone = !c.roster.SharesProcesses() && runtime.GOMAXPROCS(0) > 1
	if c.cfg.Memory == GPUMemory {
		if err := c.openGPU(); err != nil {
			return err
		}
		c.endPhase("gpu")
	} else {
		c.channels.Set = endpoint.NewSet(&c.self)
		private.Of(c).Channels = c.channels
	}
	if err := c.startProfiler(); err != nil {
		return err
	}
	// No rank may launch a kernel that waits while another of its process is still
	// making calls that wait for kernels, so this step ends with a barrier.
	return connectLinks(&c.links, ctx, c.linkConfig())
}

// connectLinks is a variable so that tests can give the transport other inputs.
var connectLinks = (*transport.Links).Connect

// warnedOfTCP makes one warning serve all the communicators of a process.
var warnedOfTCP atomic.Bool

func (c *Comm) linkConfig() transport.Config {
	cfg := &c.cfg
	links := transport.Config{
		Mesh: c.mesh, Roster: c.roster, Placement: *c.placement, Shape: cfg.shape(), QPsPerConnection: cfg.Geometry.QPsPerConnection,
		UseNVL: cfg.allowsNVL(), Fabrics: transport.Fabrics(cfg.NIC), Doorbell: string(cfg.Doorbell), Rings: string(cfg.Rings),
		Rail: c.rail, Proxies: cfg.Proxies, NoMulticast: cfg.nvlsOff, LossIsLeave: cfg.options().LossIsLeave, Sysfs: fabric.System, WarnedOfTCP: &warnedOfTCP,
		Memory: &c.memory, Working: c.working, Fail: c.fail, EndPhase: c.endPhase, Logger: c.log, Events: c.events,
	}
	links.NoFailover, links.FailbackTime = cfg.NoFailover, cfg.options().FailbackTime
	if cfg.options().FallBackOnTCP {
		links.Fabrics = append(links.Fabrics, tcp.Fabric{})
	}
	if cfg.Transport != NVL {
		links.NICTransport = string(cfg.nicTransport())
	}
	if k := c.kernels.Load(); k != nil {
		links.Device, links.RDMA, links.GPUs, links.Kernels = c.device, c.device.RDMA(), c.gpus, k
		links.GPUSettings = cfg.gpuSettings
	}
	return links
}

func (c *Comm) selectGPU() (err error) {
	c.device, err = gpu.Select(c.cfg.GPU, c.placement.LocalRank)
	if errors.Is(err, gpu.ErrUnavailable) {
		return err
	} else if err != nil {
		return invalidConfig("GPU: %w", err)
	}
	if major, minor := c.device.Capability(); major < 8 {
		return fmt.Errorf("%v has compute capability %d.%d; the kernels need 8.0 or later", c.device, major, minor)
	}
	return nil
}

func (c *Comm) openGPU() error {
	if share := &c.gpuShare; share.Ranks == 0 {
		for rank, uuid := range c.gpus {
			if uuid == c.device.UUID() {
				share.Ranks++
				share.InProcess = share.InProcess || rank != c.Rank() && c.roster[rank].Process == c.roster[c.Rank()].Process
			}
		}
	}
	k, err := gpurt.New(gpurt.Config{
		Self: &c.self, Device: c.device, Memory: &c.memory, Job: string(c.mesh.Secret()), WorldRank: c.placement.WorldRank, Share: c.gpuShare,
		HoldStreams: c.cfg.options().HoldStreams, ReportAfter: c.cfg.options().ReportAfter,
	})
	if err != nil {
		return err
	}
	private.Of(c).View, private.Of(c).Sharers = k.View(), c.gpuShare.Ranks
	c.kernels.Store(k)
	return nil
}
