package reduce

// Copy copies src to dst, which has its length, and is either src itself or apart from it.
func Copy(dst, src []byte, stores Stores) {
	if stores == Cached {
		copy(dst, src)
		return
	}
	best.stream(dst, src)
}

// stream is a streamed Copy with no instructions above l. It returns the bytes that it streamed.
func (l level) stream(dst, src []byte) (streamed int) {
	if len(src) == 0 || &dst[0] == &src[0] {
		return 0
	}
	head := copy(dst[:bytesToLine(dst)], src)
	dst, src = dst[head:], src[head:]
	for n := 1; n > 0; streamed += n {
		n = l.streamBlock(dst[streamed:], src[streamed:])
	}
	copy(dst[streamed:], src[streamed:])
	fence()
	return streamed
}
