package ibchan

import (
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/alloc"
	"github.com/ibchan/ibchan/internal/bootstrap"
	"github.com/ibchan/ibchan/internal/endpoint"
	"github.com/ibchan/ibchan/internal/events"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/gpurt"
	"github.com/ibchan/ibchan/internal/private"
	"github.com/ibchan/ibchan/internal/transport"
	"github.com/ibchan/ibchan/internal/watchdog"
)

// A Comm is one rank's communicator: its channels to all other ranks. It must be
// closed, or peers take the end of the process for a failure.
//
// Its methods may be called concurrently. Collective calls, which every rank
// makes, must come one at a time and in the same order on all.
type Comm struct {
	commHolder //nolint:unused // Package private reaches it through a promoted method.

	cfg             Config
	log             *slog.Logger
	word            *fault.Word
	mesh            *bootstrap.Mesh
	device          *gpu.Device
	self            endpoint.Rank
	gpus            []gpu.UUID // by rank
	multiprocessors int        // the least share of a GPU that a rank has
	// origin is the configuration of the last Connect or Grow that this communicator descends from.
	origin *Config
	// askedGeometry is cfg.Geometry before its defaults were filled in.
	askedGeometry Geometry
	roster        transport.Roster
	// A communicator that is made from another inherits placement and gpuShare, since the ranks that
	// were left out are still on the machine. It inherits its rail too, which can take seconds to find.
	placement *transport.Placement
	gpuShare  gpurt.Share
	rail      *int
	links     transport.Links

	phases     []Phase
	phaseStart time.Time

	// channels is set for host memory, and kernels for GPU memory.
	channels channels
	kernels  atomic.Pointer[gpurt.Runtime]

	// memory holds all that the links and the kernels have allocated.
	memory alloc.Closers
	// events is nil without a profiler.
	events *events.Collector

	// control is held by whoever is using the mesh.
	control  sync.Mutex
	watchdog *watchdog.Watchdog

	// alive is held for reading while memory is read or added to, and guards freed.
	alive sync.RWMutex
	freed bool

	// working ends with the first error, and unclosed with Close.
	working, unclosed lifetime
	shrunk            atomic.Bool
	close             func() error
}

// The alias keeps the embedded field out of the API.
type commHolder = private.CommHolder //nolint:unused // See Comm.

// Rank returns this rank's number, from 0.
func (c *Comm) Rank() int { return c.cfg.Rank }

// Size returns the number of ranks.
func (c *Comm) Size() int { return c.cfg.Size }

// Geometry returns the shape of the channels, with the defaults filled in.
func (c *Comm) Geometry() Geometry { return c.cfg.Geometry }

// Device returns this rank's GPU, or nil if it uses host memory.
func (c *Comm) Device() *gpu.Device { return c.device }

// Err returns the error that ended the communicator, or nil while it works.
func (c *Comm) Err() error {
	if c.word == nil {
		return errNotConnected
	}
	if k := c.kernels.Load(); k != nil {
		k.CollectFault()
	}
	return c.word.Err()
}

const opAbort = "abort"

// Abort fails the communicator on every rank with cause, which may be nil. Calls
// and kernels that are waiting return. Abort waits for no peer, and may be
// repeated. Close must still be called.
func (c *Comm) Abort(cause error) {
	if c.word == nil {
		return
	}
	err := ErrAborted
	if cause != nil {
		err = fault.New(ErrAborted, "%w", cause)
	}
	_ = c.word.Fail(fault.At(opAbort, c.Rank(), err))
}
