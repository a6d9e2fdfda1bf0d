package norm

import (
	"cmp"
	"fmt"
	"math"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/internal/custom"
)

// maxTokens keeps a kernel's counts within 32 bits.
const maxTokens = 1 << 28

// The outputs come first, and each lies two places before the input that it may replace.
var bufferNames = [...]string{"Dst", "ResidualOut", "Src", "Residual", "Weight"}

// check holds the call's buffers, and refuses what is wrong with its arguments.
func (e *engine) check(a *Args) error {
	buffers := [len(bufferNames)]ibchan.Buffer{a.Dst, a.ResidualOut, a.Src, a.Residual, a.Weight}
	for i, b := range buffers {
		if err := cmp.Or(e.held.Check(e.comm, b), custom.CheckType(b, e.cfg.Type), custom.CheckAlignment(b, wordBytes)); err != nil {
			return fmt.Errorf("%s: %w", bufferNames[i], err)
		}
	}
	size := e.cfg.Type.Size()
	count := a.Src.Len() / size
	switch {
	case !(a.Epsilon >= 0 && a.Epsilon <= math.MaxFloat32):
		return fmt.Errorf("the epsilon is %v; it must be finite and not negative", a.Epsilon)
	case a.Weight.Len()/size != e.cfg.Hidden:
		return fmt.Errorf("a token has %d elements, and Weight has %d", e.cfg.Hidden, a.Weight.Len()/size)
	case count%e.cfg.Hidden != 0 || count/e.cfg.Hidden > maxTokens:
		return fmt.Errorf("the %d elements of Src are not up to %d whole tokens of %d", count, maxTokens, e.cfg.Hidden)
	}
	for i, b := range buffers[:4] {
		if b.Len() != a.Src.Len() {
			return fmt.Errorf("%s has %d elements, and Src has %d", bufferNames[i], b.Len()/size, count)
		}
	}
	for i, output := range buffers[:2] {
		for j := i + 1; j < len(buffers); j++ {
			if output.Overlaps(buffers[j]) && (j != i+2 || !custom.SameStart(output, buffers[j])) {
				return fmt.Errorf("%s overlaps %s, and that is not in place", bufferNames[i], bufferNames[j])
			}
		}
	}
	return nil
}
