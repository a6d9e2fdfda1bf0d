package bench

import (
	"math/rand/v2"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/dtype"
)

// typeName returns nccl-tests' name for a type, which the oracle shares.
func typeName(t ibchan.DataType) oracle.Type { return oracle.Type(dtype.Type(t).BenchName()) }

// opNames has the same for operators.
var opNames = map[collectives.Op]oracle.Op{
	collectives.Sum: oracle.Sum, collectives.Prod: oracle.Prod, collectives.Avg: oracle.Avg,
	collectives.Min: oracle.Min, collectives.Max: oracle.Max,
}

// noOp stands for the operator of what only moves data.
const noOp oracle.Op = "none"

// period is the length of a table in elements. It is prime, so data that lands a
// whole number of vectors, slots or rings away from its place does not match.
const period = 8191

// A table is one of a pattern's three lists of elements. Buffers are filled with
// a table, or compared with one, repeated from some starting phase.
type table int

const (
	input    table = iota // what this rank gives
	expected              // the result from all ranks' inputs
	sentinel              // differs from expected in every bit
)

// A pattern holds one rank's tables for a type and an operator. Only they are
// computed, once and by the oracle, so checks run at the speed of memory.
type pattern [sentinel + 1][]byte

func newPattern(inputs func(oracle.Type, oracle.Op, int) [][]byte, t oracle.Type, op oracle.Op, rank, ranks int) pattern {
	var p pattern
	if op == noOp {
		p[input] = inputs(t, op, 1)[0] // Ranks differ by their phase.
		p[expected] = p[input]
	} else {
		all := inputs(t, op, ranks)
		p[input], p[expected] = all[rank], oracle.Reduce(t, op, all...)
	}
	for _, b := range p[expected] {
		p[sentinel] = append(p[sentinel], ^b)
	}
	return p
}

// exactUpTo holds a bound below which a float type has every integer.
var exactUpTo = map[oracle.Type]int{
	oracle.Float8E5M2: 1 << 3, oracle.Float8E4M3: 1 << 4,
	oracle.BFloat16: 1 << 8, oracle.Float16: 1 << 11, oracle.Float32: 1 << 24, oracle.Float64: 1 << 53,
}

// inputs returns each rank's table. They reduce to the same bits in any order,
// whether or not each step is rounded to t, so any library can be held to them.
// Only the means that an average passes on are not exact: see [meanError].
func inputs(t oracle.Type, op oracle.Op, ranks int) [][]byte {
	random := rand.New(rand.NewPCG(uint64(t.Size()), uint64(ranks)))
	limit, isFloat := exactUpTo[t]
	tables := make([][]byte, ranks)
	if op == noOp || !isFloat && op != oracle.Avg { // Integers wrap, so any bits will do.
		for r := range tables {
			tables[r] = make([]byte, period*t.Size())
			for i := range tables[r] {
				tables[r][i] = byte(random.Uint32())
				if op == oracle.Prod && i%t.Size() == 0 {
					tables[r][i] |= 1 // Even factors would soon make every product 0.
				}
			}
		}
		return tables
	}
	if !isFloat {
		limit = 1<<min(8*t.Size()-1, 53) - 1
	}
	// Where a type is too narrow for all ranks, they take turns at being neutral.
	first := make([]int, period)
	for i := range first {
		first[i] = random.IntN(ranks)
	}
	values := make([]float64, period)
	for r := range tables {
		for i := range values {
			values[i] = magnitude(random, t, op, limit, (first[i]+r)%ranks, ranks)
			negative := isFloat && values[i] != 0 && random.IntN(2) == 0
			if isFloat && op == oracle.Avg {
				negative = i%3 == 0 // Terms that cancel would magnify the rounding of a mean.
			}
			if negative {
				values[i] = -values[i]
			}
		}
		tables[r] = oracle.Encode(t, values...)
	}
	return tables
}

// magnitude returns the input of the rank that has the given turn.
func magnitude(random *rand.Rand, t oracle.Type, op oracle.Op, limit, turn, ranks int) float64 {
	terms, odds, twos, powers := min(ranks, limit/4), 30, 10, 16
	if t.IsFloat() && t.Size() == 1 {
		odds, twos, powers = limit/2-1, 4, 9
	}
	if t == oracle.Float8E4M3 && ranks > 64 {
		powers = 1 // 1/ranks is subnormal, and has fewer digits than its multiples.
	}
	switch {
	case op == oracle.Min || op == oracle.Max:
		return float64(1 + random.IntN(limit))
	case op == oracle.Prod: // Every partial product is normal, in the narrowest type too.
		if turn == 0 {
			return float64(3 + 2*random.IntN(odds))
		} else if turn <= twos {
			return [...]float64{0.5, 2}[random.IntN(2)]
		}
		return 1
	case op == oracle.Avg && t.IsFloat() && ranks&(ranks-1) != 0:
		// NCCL multiplies each input by a rounded 1/ranks. That agrees with a
		// division of the sum if the only term is a power of two.
		if turn == 0 {
			return float64(int(1) << random.IntN(powers))
		}
		return 0
	case turn < terms:
		return float64(1 + random.IntN(limit/terms))
	}
	return 0
}

// meanError returns by how many units in the last place an average may be off if its
// partial results are means. Each hop rounds a narrow float once. It rounds a wide one
// after a product, a sum and a quotient.
func meanError(t oracle.Type, ranks int) uint64 {
	switch {
	case !t.IsFloat():
		return 0
	case t.Size() < 4:
		return uint64(ranks - 1)
	}
	return 3 * uint64(ranks-1)
}

// phase returns where in the tables a block starts, on the given check of the
// given size. Blocks less than a period apart start at different places.
func phase(bytes, check, block int) int {
	base := rand.NewPCG(uint64(bytes), 0).Uint64() % period
	return (int(base) + 1009*check + 3001*block) % period
}
