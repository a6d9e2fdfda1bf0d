package reduce

const (
	// paddedSources is the most sources whose tails are copied to the stack.
	paddedSources = 8
	// paddedBytes is the longest step of AVX2.
	paddedBytes = 128
	// Up to scalarTail elements, the portable code is as fast as the copies.
	scalarTail = 4
)

// reducePadded reduces dst[off:], which is shorter than a step of AVX2, as one step on copies that are padded with zeros.
// It reports whether it has. The portable code would take several times as long as all the rest of a short reduction.
func reducePadded(dst []byte, srcs [][]byte, off int, o *operation) bool {
	if len(srcs) > paddedSources || len(dst)-off <= scalarTail*o.t.Size() {
		return false
	}
	var memory [paddedSources][paddedBytes]byte
	var padded [paddedSources][]byte
	step := avx2.step(o.t)
	for i, src := range srcs {
		padded[i] = memory[i][:step]
		copy(padded[i], src[off:len(dst)])
	}
	if avx2.run(padded[0], padded[:len(srcs)], 0, o, false) < step {
		return false // An average is not finite.
	}
	copy(dst[off:], padded[0])
	return true
}
