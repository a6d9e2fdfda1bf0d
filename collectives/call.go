package collectives

import (
	"fmt"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/private"
	"github.com/ibchan/ibchan/internal/quick"
	"github.com/ibchan/ibchan/internal/reduce"
)

// A call is one call's arguments, and what follows from them.
type call struct {
	collective plan.Collective
	dst, src   ibchan.Buffer
	op         Op
	root       int
	uneven     bool
	counts     []int
	// scalar multiplies this rank's input. Nothing that ranks compare or choose by depends on it.
	scalar private.Scalar

	// Set by check.
	entry   *entry // nil for a custom collective
	shape   plan.Shape
	typ     ibchan.DataType
	shard   int // in bytes; the largest, if they are uneven
	inPlace bool

	// Set by choose, or by Run for a plan of the user's.
	algorithm Algorithm
	kernel    *kernel
	program   *Program
	// ownOrder says that a rule has chosen an order of addition, which zero copy would not keep.
	ownOrder bool
	// Set by fit.
	tiling tiling
	digest digest
	// offers says that the call begins with gpuExecutor.offer.
	offers bool
}

func (c *call) reduces() bool {
	return c.entry != nil && c.entry.reduces || c.program != nil && c.program.reduces
}

func (c *call) scales() bool { return c.scalar.Kind != private.NoScalar }

// fromRoot reports whether only the root has an input, and toRoot whether only the root has an output.
func (c *call) fromRoot() bool { return c.collective == plan.Broadcast || c.collective == plan.Scatter }
func (c *call) toRoot() bool   { return c.collective == plan.ReduceToRoot || c.collective == plan.Gather }

// width is how many times as large as its elements the call's wide partial results are.
func (c *call) width() int {
	if !c.reduces() {
		return 1
	}
	return reduce.Width(reduce.Type(c.typ), reduce.Op(c.op))
}

func (c *call) protocol() channel.Protocol {
	switch {
	case c.kernel.protocol != 0:
		return c.kernel.protocol
	case c.algorithm.NeedsRegistered() || c.program != nil && c.program.registered:
		return channel.ZeroCopy
	}
	return channel.Simple
}

// check says what is wrong with the arguments.
func (c *call) check(comm *ibchan.Comm, held *holder) (err error) {
	c.entry = entryOf(c.collective, c.uneven)
	if c.reduces() && !known(opNames, c.op) {
		return fmt.Errorf("unknown operator %v", c.op)
	}
	if c.root < 0 || c.root >= comm.Size() {
		return fmt.Errorf("the root is %d, but there are %d ranks", c.root, comm.Size())
	}
	c.shape = c.collective.Shape(comm.Rank(), comm.Size(), c.root)
	if c.program != nil {
		c.shape = c.program.shape
	}
	c.dropUnused(c.shape)
	if err := checkBuffers(comm, held, &c.dst, &c.src); err != nil {
		return err
	}
	c.typ = c.src.Type()

	s := sides{c.src, c.dst, "src", "dst", c.shape.Inputs, c.shape.Outputs}
	if s.wholeShards < s.partShards {
		s = sides{c.dst, c.src, "dst", "src", s.partShards, s.wholeShards}
	} else if c.collective == plan.AllGather {
		s.whole, s.part, s.wholeName, s.partName = s.part, s.whole, s.partName, s.wholeName
	}
	var start int
	if c.uneven {
		start, err = c.measureUneven(&s, comm)
	} else {
		start, err = c.measureEven(&s)
	}
	if err != nil || !s.whole.Overlaps(s.part) {
		return err
	}
	if offset := int64(address(&s.part) - address(&s.whole)); offset != int64(start) {
		return fmt.Errorf("%s overlaps %s at byte %d; in place, rank %d's part starts at byte %d",
			s.partName, s.wholeName, offset, comm.Rank(), start)
	}
	c.inPlace = true
	return nil
}

// dropUnused empties a buffer that this rank has no use for, since it may pass anything as that.
func (c *call) dropUnused(shape plan.Shape) {
	if shape.Inputs == 0 {
		c.src = ibchan.HostBytes(nil, c.dst.Type())
	}
	if shape.Outputs == 0 {
		c.dst = ibchan.HostBytes(nil, c.src.Type())
	}
}

// sides are a call's buffers, the one with more shards first. Pointers to them would
// move the call to the heap.
type sides struct {
	whole, part             ibchan.Buffer
	wholeName, partName     string
	wholeShards, partShards int
}

// measureEven finds the size of a shard, and returns where the smaller buffer
// starts within the larger in place.
func (c *call) measureEven(s *sides) (start int, err error) {
	if s.wholeShards == 0 {
		return 0, nil
	}
	width := c.typ.Size()
	c.shard = quick.Div(s.whole.Len(), width*s.wholeShards) * width
	switch {
	case c.shard*s.wholeShards == s.whole.Len() && c.shard*s.partShards == s.part.Len():
		return max(c.shape.Shift, -c.shape.Shift) * c.shard, nil
	case s.partShards == 1 && s.wholeShards > 1:
		return 0, fmt.Errorf("%s has %d elements, but must have the %d of %s for each of %d ranks",
			s.wholeName, s.whole.Len()/width, s.part.Len()/width, s.partName, s.wholeShards)
	}
	return 0, fmt.Errorf("%s has %d elements and %s has %d, but they must be %d and %d parts of one size",
		s.wholeName, s.whole.Len()/width, s.partName, s.part.Len()/width, s.wholeShards, s.partShards)
}

func (c *call) measureUneven(s *sides, comm *ibchan.Comm) (start int, err error) {
	if err := checkCounts("counts", c.counts, comm.Size(), s.wholeName, &s.whole); err != nil {
		return 0, err
	}
	width := c.typ.Size()
	if mine := c.counts[comm.Rank()]; mine*width != s.part.Len() {
		return 0, fmt.Errorf("%s has %d elements, but counts gives rank %d %d", s.partName, s.part.Len()/width, comm.Rank(), mine)
	}
	for rank, count := range c.counts {
		c.shard = max(c.shard, count*width)
		if rank < comm.Rank() {
			start += count * width
		}
	}
	return start, nil
}

// fit tiles the call for its program, or says why the program cannot serve it.
func (c *call) fit(e *engine) error {
	p := c.program
	// A user's plan may copy its input onto itself and then read it again, which would multiply it twice.
	if c.inPlace && (!p.inPlace || c.scales() && c.algorithm == Auto) {
		return fmt.Errorf("the buffers overlap, and the plan %q does not work in place", p.name)
	}
	g, grain := e.geometry, pieceBytes
	if e.host != nil {
		grain = maxTileBytes // One goroutine does all channels' work.
		g.Channels = min(g.Channels, max(e.hotChannels(), p.channels))
	}
	if e.sockets {
		grain = maxTileBytes // Each tile may take a system call.
	}
	n := p.needs
	if n.width > 1 {
		n.width = c.width()
	}
	c.tiling = n.tiling(g, c.shard, grain, !e.allMapped)
	if !p.acceptsShard(c.shard) {
		return fmt.Errorf("the plan %q needs shards that are multiples of %d bytes, not of %d", p.name, p.chunks*wordBytes, c.shard)
	}
	c.digest = p.digest
	for _, count := range c.counts {
		c.digest.add(uint64(count * c.typ.Size()))
	}
	if !p.registered || c.shard == 0 {
		return nil
	}
	for place, b := range [...]*ibchan.Buffer{plan.Input: &c.src, plan.Output: &c.dst} {
		w, offset := b.Window()
		if w == nil && b.Len() > 0 {
			return fmt.Errorf("the plan %q needs dst and src in windows; see ibchan.Registered", p.name)
		}
		if w != nil && p.shared[place] {
			c.digest.add(uint64(w.ID()))
			c.digest.add(uint64(offset))
		}
	}
	return nil
}

// offsets appends where uneven shards start, and the last ends.
func (c *call) offsets(offsets []int) []int {
	end := 0
	for _, count := range c.counts {
		offsets, end = append(offsets, end), end+count*c.typ.Size()
	}
	return append(offsets, end)
}

// tiles counts the tiles of the longest chunk. A barrier has one empty tile.
func (c *call) tiles() int {
	if c.collective == plan.Barrier {
		return 1
	}
	return quick.CeilDiv(c.tiling.chunk, c.tiling.tile)
}

// describe returns what all ranks must agree on, which is also what a trace shows.
func (c *call) describe(channels int) channel.Call {
	d := channel.Call{
		Collective: string(c.collective), Algorithm: c.algorithm.String(), Type: c.typ.String(),
		Count: quick.Div(c.shard, c.typ.Size()), Root: c.root, Channels: channels, Digest: uint32(c.digest), Protocol: c.protocol(),
	}
	if c.algorithm == Auto {
		d.Algorithm = c.program.name
	}
	if c.reduces() {
		d.Op = c.op.String()
	} else {
		d.ElementBytes = uint8(c.typ.Size())
	}
	return d
}

// A digest is a hash of what does not fit a fingerprint. It is zero until something is added.
type digest uint32

func (d *digest) add(v uint64) {
	const odd = 0x9e3779b97f4a7c15
	x := (uint64(*d) + 1) * odd
	x = (x ^ x>>29 ^ v) * odd
	*d = digest((x ^ x>>32) * odd >> 32)
}
