// Package memrange compares ranges of host or GPU addresses.
package memrange

// A Range is the addresses from Start to just before End.
type Range struct{ Start, End uint64 }

// Of returns the range of n bytes at start.
func Of[P ~uint64](start P, n int) Range {
	return Range{uint64(start), uint64(start) + uint64(n)}
}

// Overlaps reports whether r and o share an address.
func (r Range) Overlaps(o Range) bool { return max(r.Start, o.Start) < min(r.End, o.End) }

// Contains reports whether o lies within r. A range that runs past the end of the address space lies within none.
func (r Range) Contains(o Range) bool {
	return r.Start <= o.Start && o.Start <= o.End && o.End <= r.End
}
