// Package mixed has a reduce-scatter and an allreduce that send bfloat16 and add in float32. Their input
// is float32 or bfloat16, and their output is float32. They run on host and GPU memory, and give the same
// bits on both, on every transport and with any geometry.
//
// A result is made in two levels, so that a host sends one partial sum for each element. On each host,
// one rank adds that host's inputs in rank order. The rank that owns the result adds its own host's sum,
// and then those of the hosts after its own, wrapping round. On a fabric with rails, the rank that adds is
// on the owner's rail, so the bits also depend on which ranks share a rail.
//
// A [Rounding] rounds each value once as it leaves a rank. What a rank adds to its own sum is not rounded.
// An allreduce rounds its result too, for its owner as for the others, so all ranks get the same bits.
//
// Rounding keeps infinities and NaN, and never makes a finite value infinite: one beyond the largest
// bfloat16 becomes that, with its sign. A sum can still overflow float32. An average is the sum
// divided by the number of ranks. A NaN result has every bit set but the sign.
package mixed
