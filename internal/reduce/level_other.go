//go:build !amd64

package reduce

func detect() level { return portable }

func (level) run(dst []byte, srcs [][]byte, off int, o *operation, _ bool) int {
	return reducePortable(dst, srcs, off, o)
}

func (level) streamBlock(_, _, _ []byte) int { return 0 }

func (level) widenFirst(_, _ []byte, _ Type) int { return 0 }

func fence() {}

func hasSplitCache() bool { return false }
