package reduce

import "github.com/ibchan/ibchan/internal/dtype"

// Widen fills dst with the first elements of src, which are floats of up to 32 bits. It loses nothing.
func Widen(dst []float32, src []byte, t Type) {
	if t == dtype.Float32 {
		copy(View[byte](dst), src)
		return
	}
	defer UseDefaultMode().Restore()
	done := best.widenFirst(View[byte](dst), src, t)
	widen(dst[done:], src[done*t.Size():], t)
}

// Narrow rounds all of src to such floats in dst, as [Into] rounds its results.
func Narrow(dst []byte, src []float32, t Type) {
	defer UseDefaultMode().Restore()
	narrow(dst, src, t)
}
