package reduce

import "slices"

// headroom scales the terms of a sum that has overflowed. It is a power of two, so it
// changes no digit, and no weights add up to its inverse.
const headroom = 0x1p-32

func (o *operation) weight(source int) int {
	if o.weights == nil {
		return 1
	}
	return o.weights[source]
}

// isMean reports whether the weights add up to the divisor. They need not in a custom
// collective, whose Avg is over all ranks however many it sums.
func (o *operation) isMean(sources int) bool {
	total := 0
	for i := range sources {
		total += o.weight(i)
	}
	return total == o.divisor
}

func notFinite[F float](x F) bool { return x-x != 0 }

// average sets acc to the Avg of up to a batch of floats, from byte off of each source.
func average[F float](acc, spare []F, srcs [][]byte, off int, o *operation) {
	quotients(acc, spare, srcs, off, o, 1)
	overflowed := slices.ContainsFunc(acc, notFinite)
	if !overflowed && o.weights == nil {
		return
	}
	var scaled, least, greatest [batch]F
	if overflowed {
		quotients(scaled[:len(acc)], spare, srcs, off, o, headroom)
	}
	// A narrow float's own rounding already keeps it between its sources.
	clamps := o.t.Size() >= 4 && o.isMean(len(srcs))
	if clamps {
		fold(least[:len(acc)], srcs, off, Min)
		fold(greatest[:len(acc)], srcs, off, Max)
	}
	for i, x := range acc {
		if notFinite(x) {
			x = scaled[i] / headroom
		} else if o.weights == nil {
			continue
		}
		if clamps {
			x = clamp(x, least[i], greatest[i])
		}
		acc[i] = x
	}
}

// clamp keeps the sign of a zero, as min and max would not.
func clamp[F float](x, least, greatest F) F {
	switch {
	case x < least:
		return least
	case x > greatest:
		return greatest
	}
	return x
}

// quotients sets acc to the weighted sums, times scale, over the divisor.
func quotients[F float](acc, spare []F, srcs [][]byte, off int, o *operation, scale F) {
	for s, src := range srcs {
		weight, values := F(o.weight(s))*scale, widen(spare, src[off:], o.t)[:len(acc)]
		if s == 0 {
			for i, x := range values {
				acc[i] = weight * x
			}
			continue
		}
		for i, x := range values {
			acc[i] += F(weight * x) //nolint:unconvert // The conversion forbids a fused multiply-add.
		}
	}
	divide(acc, F(o.divisor))
}
