package reduce

// Copy copies src to dst, which has its length, and is either src itself or apart from it.
//
// Unlike the built-in copy it asks for cache lines well before it needs them. That is about
// a sixth faster where they are in memory or in another core's cache, as a ring's are.
func Copy(dst, src []byte) { best.copy(dst, src) }

// copy is Copy with no instructions above l. It returns the bytes that its own loop moved.
func (l level) copy(dst, src []byte) (own int) {
	if len(src) == 0 || &dst[0] == &src[0] {
		return 0
	}
	for n := 1; n > 0; own += n {
		n = l.copyBlock(dst[own:], src[own:])
	}
	copy(dst[own:], src[own:])
	return own
}
