package mixed

import (
	"errors"
	"fmt"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/internal/custom"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/quick"
)

const (
	float32Bytes  = 4
	bfloat16Bytes = 2
)

// A call is the arguments of one collective.
type call struct {
	collective plan.Collective
	dst, src   ibchan.Buffer
	op         collectives.Op
	rounding   Rounding
	// check sets these: the elements of src, and of a shard. The last shards of an allreduce may be short or empty.
	count, shard int
}

func (c *call) gathers() bool { return c.collective == plan.AllReduce }

// check refuses a wrong call, and adds its buffers to held.
func (c *call) check(comm *ibchan.Comm, held *ibchan.Hold) error {
	if err := held.Check(comm, c.dst); err != nil {
		return fmt.Errorf("dst: %w", err)
	}
	if err := held.Check(comm, c.src); err != nil {
		return fmt.Errorf("src: %w", err)
	}
	if c.rounding.indirect {
		if err := c.checkSeed(comm, held); err != nil {
			return fmt.Errorf("seed: %w", err)
		}
	}
	switch from := c.src.Type(); {
	case c.op != collectives.Sum && c.op != collectives.Avg:
		return fmt.Errorf("the operator is %v, and must be %v or %v", c.op, collectives.Sum, collectives.Avg)
	case c.dst.Type() != ibchan.Float32:
		return fmt.Errorf("dst holds %v, and must hold %v", c.dst.Type(), ibchan.Float32)
	case from != ibchan.Float32 && from != ibchan.BFloat16:
		return fmt.Errorf("src holds %v, and must hold %v or %v", from, ibchan.Float32, ibchan.BFloat16)
	case from == ibchan.Float32 && c.rounding.mode == modeUnrounded:
		return errors.New("float32 cannot travel as bfloat16 unrounded: ask for nearest or stochastic rounding")
	}
	return c.checkShape(comm.Rank(), comm.Size())
}

func (c *call) checkSeed(comm *ibchan.Comm, held *ibchan.Hold) error {
	seed := c.rounding.source
	if err := held.Check(comm, seed); err != nil {
		return err
	}
	switch t := seed.Type(); {
	case t != ibchan.Uint64 && t != ibchan.Int64 || seed.Len() != t.Size():
		return fmt.Errorf("it has %d bytes of %v, and must be one %v or %v", seed.Len(), t, ibchan.Uint64, ibchan.Int64)
	case seed.Overlaps(c.dst):
		return errors.New("it lies in dst")
	}
	return nil
}

func (c *call) checkShape(rank, ranks int) error {
	outputs := c.dst.Len() / float32Bytes
	c.count, c.shard = c.src.Len()/c.src.Type().Size(), outputs
	inputs, first := outputs*ranks, outputs*rank
	if c.gathers() {
		inputs, first, c.shard = outputs, 0, quick.RoundUp(quick.CeilDiv(outputs, ranks), octet)
	}
	if c.count != inputs {
		return fmt.Errorf("dst has %d elements, so src must have %d, not %d", outputs, inputs, c.count)
	}
	if !c.dst.Overlaps(c.src) {
		return nil
	}
	if c.src.Type() != ibchan.Float32 || !custom.SameStart(c.dst, c.src.Slice(first, outputs)) {
		return errors.New("dst and src overlap, but are not in place")
	}
	return nil
}

// skips returns the actions that are not for this call.
func (c *call) skips() (a action) {
	if c.op != collectives.Avg {
		a |= actionDivide
	}
	if c.src.Type() == ibchan.BFloat16 {
		a |= actionRoundInput
	}
	if !c.gathers() {
		a |= actionRoundResult
	}
	if c.rounding.mode == modeUnrounded {
		return a | actionRoundPartial | actionRoundResult
	}
	return a | actionReceiveFloat32 | actionSendFloat32
}

// tileLimit returns the most elements in a tile.
func (c *call) tileLimit(g ibchan.Geometry) int {
	width := bfloat16Bytes
	if c.rounding.mode == modeUnrounded {
		width = float32Bytes
	}
	return g.SlotBytes() / width / octet * octet
}

// describe returns what ranks compare, which does not include the seed.
func (c *call) describe(channels int) channel.Call {
	return channel.Call{
		Collective: string(c.collective), Algorithm: modeNames[c.rounding.mode], Type: c.src.Type().String(), Op: c.op.String(),
		Count: c.dst.Len() / float32Bytes, Channels: channels, Protocol: channel.Simple,
	}
}
