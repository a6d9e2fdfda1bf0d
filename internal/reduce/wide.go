package reduce

import "github.com/ibchan/ibchan/internal/dtype"

// A wide partial result holds each element's accumulator as it is, so that a reduction made in
// several steps has the bits of one made at once. An accumulator is a list of fields, each a
// float32 or, for Float64, a float64. The GPU kernels use the same layout.
const (
	totalField = iota
	// An average that can overflow has its sum scaled down too.
	scaledField
	// If its type is not narrow, it also has the bounds of its inputs.
	leastField
	greatestField
	mostFields
)

// MaxWidth is the largest [Width].
const MaxWidth = 4

// Width returns how many times as large as an element its accumulator is. Where that is 1, the
// results of [Into] lose nothing and serve as wide ones.
func Width(t Type, op Op) int {
	if !t.IsFloat() || op == Min || op == Max {
		return 1
	}
	return fieldsOf(t, op) * max(t.Size(), 4) / t.Size()
}

func fieldsOf(t Type, op Op) int {
	switch {
	case op == Avg && t.Size() >= 4:
		return mostFields
	case op == Avg && t == dtype.BFloat16:
		return scaledField + 1
	}
	return 1
}

// Accumulate combines sources into dst, which is a wide partial result. weights says how many inputs each
// source holds, and one that holds several is wide too. The [Width] must be above 1. Otherwise it is like [Into].
func Accumulate(dst []byte, srcs [][]byte, weights []int, t Type, op Op) {
	defer UseDefaultMode().Restore()
	best.reduceWide(dst, srcs, &operation{t, op, 0, weights}, true)
}

// Finish is like [Accumulate], but sets dst to what [Into] would give for all the inputs in srcs.
func Finish(dst []byte, srcs [][]byte, weights []int, t Type, op Op, divisor int) {
	defer UseDefaultMode().Restore()
	best.reduceWide(dst, srcs, &operation{t, op, divisor, weights}, false)
}

func (l level) reduceWide(dst []byte, srcs [][]byte, o *operation, staysWide bool) {
	if o.t == dtype.Float64 {
		foldWide[float64](l, dtype.Float64, dst, srcs, o, staysWide)
	} else {
		foldWide[float32](l, dtype.Float32, dst, srcs, o, staysWide)
	}
}

func foldWide[F float](l level, fieldType Type, dst []byte, srcs [][]byte, o *operation, staysWide bool) {
	size, count := o.t.Size(), len(dst)/o.t.Size()
	if staysWide {
		count /= Width(o.t, o.op)
	}
	a := accumulators[F]{level: l, fieldType: fieldType, fields: fieldsOf(o.t, o.op)}
	for a.first = 0; a.first < count; a.first += wideBatch {
		a.n = min(wideBatch, count-a.first)
		for s, src := range srcs {
			a.add(src, s, o)
		}
		if staysWide {
			a.store(View[F](dst))
		} else {
			narrow(dst[a.first*size:][:a.n*size], a.finish(o, len(srcs)), o.t)
		}
	}
}

// wideBatch is long enough to pay for the calls of the vector loops.
const wideBatch = 512

// accumulators are those of up to wideBatch elements: n of them, from number first.
type accumulators[F float] struct {
	level            level
	fieldType        Type
	first, n, fields int
	values           [mostFields][wideBatch]F
	widened, spare   [wideBatch]F
}

// add takes source number s.
func (a *accumulators[F]) add(src []byte, s int, o *operation) {
	var inputs []F
	if o.weight(s) == 1 {
		inputs = a.inputs(src[a.first*o.t.Size():], o.t)
	}
	ops := [mostFields]Op{totalField: Sum, scaledField: Sum, leastField: Min, greatestField: Max}
	if o.op == Prod {
		ops[totalField] = Prod
	}
	for field := range a.fields {
		terms := inputs
		switch {
		case inputs == nil:
			terms = a.load(View[F](src), field)
		case field == scaledField:
			terms = a.spare[:a.n]
			a.into(terms, Avg, 1/headroom, View[byte](inputs))
		}
		if values := a.values[field][:a.n]; s == 0 {
			copy(values, terms)
		} else {
			a.into(values, ops[field], 0, View[byte](values), View[byte](terms))
		}
	}
}

// into is [Into] for fields.
func (a *accumulators[F]) into(dst []F, op Op, divisor int, srcs ...[]byte) {
	a.level.into(View[byte](dst), srcs, &operation{t: a.fieldType, op: op, divisor: divisor}, Cached)
}

func (a *accumulators[F]) inputs(src []byte, t Type) []F {
	values := a.widened[:a.n]
	if t == a.fieldType {
		return View[F](src)[:a.n]
	}
	done := a.level.widenFirst(View[byte](values), src, t)
	widen(values[done:], src[done*t.Size():], t)
	return values
}

func (a *accumulators[F]) load(wide []F, field int) []F {
	wide, values := wide[a.first*a.fields:], a.spare[:a.n]
	if a.fields == 1 {
		return wide[:a.n]
	}
	for i := range values {
		values[i] = wide[i*a.fields+field]
	}
	return values
}

func (a *accumulators[F]) store(wide []F) {
	wide = wide[a.first*a.fields:]
	if a.fields == 1 {
		copy(wide, a.values[totalField][:a.n])
		return
	}
	for field := range a.fields {
		for i, x := range a.values[field][:a.n] {
			wide[i*a.fields+field] = x
		}
	}
}

// finish returns the results, which have yet to be rounded.
func (a *accumulators[F]) finish(o *operation, sources int) []F {
	results := a.values[totalField][:a.n]
	if o.op != Avg {
		return results
	}
	divide(results, F(o.divisor))
	clamps := a.fields > greatestField && o.isMean(sources)
	for i, x := range results {
		if a.fields <= scaledField || !notFinite(x) {
			continue
		}
		results[i] = a.values[scaledField][i] / F(o.divisor) / headroom
		if clamps {
			results[i] = clamp(results[i], a.values[leastField][i], a.values[greatestField][i])
		}
	}
	return results
}
