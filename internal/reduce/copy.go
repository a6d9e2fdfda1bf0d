package reduce

// Copy copies src to dst, which has its length, and is either src itself or apart from it.
func Copy(dst, src []byte, stores Stores) { CopyBefore(dst, src, stores, nil) }

// CopyBefore is Copy for a caller that will soon read next. Streamed stores leave memory's reads idle, so it fetches
// next into the cache meanwhile.
func CopyBefore(dst, src []byte, stores Stores, next []byte) {
	if stores == Cached {
		copy(dst, src)
		return
	}
	best.stream(dst, src, next)
}

// stream is a streamed Copy with no instructions above l. It returns the bytes that it streamed.
func (l level) stream(dst, src, next []byte) (streamed int) {
	if len(src) == 0 || &dst[0] == &src[0] {
		return 0
	}
	head := copy(dst[:bytesToLine(dst)], src)
	dst, src = dst[head:], src[head:]
	for n := 1; n > 0; streamed += n {
		n = l.streamBlock(dst[streamed:], src[streamed:], next[min(streamed, len(next)):])
	}
	copy(dst[streamed:], src[streamed:])
	fence()
	return streamed
}
