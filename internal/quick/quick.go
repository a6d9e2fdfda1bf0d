// Package quick divides by shifting where it can. Divisors here are mostly powers of two
// that are known only at run time, and on some processors a small collective would spend
// a quarter of its time on them.
package quick

import "math/bits"

// Div returns a / b, for a that is not negative and b that is positive.
func Div(a, b int) int {
	if b&(b-1) == 0 {
		return a >> (bits.TrailingZeros(uint(b)) & 63)
	}
	return a / b
}

// Mod returns a % b, for b that is positive.
func Mod[T int | uint64](a, b T) T {
	if b&(b-1) == 0 && a >= 0 {
		return a & (b - 1)
	}
	return a % b
}

// CeilDiv is [Div], rounded up.
func CeilDiv(a, b int) int { return Div(a+b-1, b) }

// RoundUp returns the least multiple of b that is not below a.
func RoundUp(a, b int) int { return CeilDiv(a, b) * b }
