package reduce

import "github.com/ibchan/ibchan/internal/dtype"

// widenAVX2 converts n 16-bit floats, a positive multiple of 8, to float32.
//
//go:noescape
func widenAVX2(dst, src *byte, n int, bfloat bool)

// widenFirst fills a first part of dst with float32 from src, and returns how many they are.
func (l level) widenFirst(dst, src []byte, t Type) int {
	n := len(dst) / 4 / 8 * 8
	if l < avx2 || t.Size() != 2 || n == 0 {
		return 0
	}
	widenAVX2(&dst[0], &src[:2*n][0], n, t == dtype.BFloat16)
	return n
}
