//go:build !amd64

package reduce

func detect() level { return portable }

func (level) run(dst []byte, srcs [][]byte, off int, t Type, op Op, divisor int, _ bool) int {
	return reducePortable(dst, srcs, off, t, op, divisor)
}

func (level) streamBlock(_, _ []byte) int { return 0 }

func fence() {}

func hasSplitCache() bool { return false }
