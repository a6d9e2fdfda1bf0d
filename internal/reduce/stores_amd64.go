package reduce

// streamAVX2 streams n bytes, a positive multiple of cacheLine, to dst, which starts a line.
//
//go:noescape
func streamAVX2(dst, src *byte, n int)

// streamAndPrefetchAVX2 also starts n bytes at next on their way to the cache.
//
//go:noescape
func streamAndPrefetchAVX2(dst, src, next *byte, n int)

// fence orders streamed stores before later ones, such as that of the counter which tells
// a peer of them. Go's atomics do not promise that of stores that bypass the cache.
func fence()

// vendor returns the first four letters of the name of the processor's maker.
func vendor() uint32

func hasSplitCache() bool {
	const authenticAMD = 'A' | 'u'<<8 | 't'<<16 | 'h'<<24
	return vendor() == authenticAMD
}

// A processor prefetches only so far ahead in one run of addresses. So a long copy takes a piece of each of its
// parts in turn, which reads memory about a quarter faster. Smaller pieces would break up the streamed stores.
const parts, pieceBytes, minInterleaved = 4, 512, 32 << 10

// streamBlock streams a first part of src to dst, which starts a line, and returns its length.
// Its prologue is where a long copy gets preempted.
//
//go:noinline
func (l level) streamBlock(dst, src, next []byte) int {
	n := min(len(src), maxRead) / cacheLine * cacheLine
	if l < avx2 || n == 0 {
		return 0
	}
	if len(next) >= cacheLine {
		n = min(n, len(next)/cacheLine*cacheLine)
		streamAndPrefetchAVX2(&dst[:n][0], &src[0], &next[0], n)
		return n
	}
	if n < minInterleaved {
		streamAVX2(&dst[:n][0], &src[0], n)
		return n
	}
	part := n / parts / pieceBytes * pieceBytes
	for offset := 0; offset < part; offset += pieceBytes {
		for at := offset; at < parts*part; at += part {
			streamAVX2(&dst[at : at+pieceBytes][0], &src[at], pieceBytes)
		}
	}
	return parts * part
}
