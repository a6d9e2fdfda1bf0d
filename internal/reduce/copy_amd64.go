package reduce

// copyAVX2 copies n bytes, a positive multiple of copyStep, and prefetches copyLead ahead.
//
//go:noescape
func copyAVX2(dst, src *byte, n int)

const (
	copyStep = 128
	copyLead = 1024
)

// copyBlock copies a first part of src, if that is worth it, and returns its length. It
// stops short of the end, or its prefetches would take lines from whoever owns what follows.
// Its prologue is where a long copy gets preempted.
//
//go:noinline
func (l level) copyBlock(dst, src []byte) int {
	n := min(len(src)-copyLead, maxRead) / copyStep * copyStep
	if l < avx2 || n <= 0 {
		return 0
	}
	copyAVX2(&dst[:n][0], &src[0], n)
	return n
}
