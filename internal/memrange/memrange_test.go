package memrange_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/internal/memrange"
)

func TestRange(t *testing.T) {
	r := memrange.Of(uint64(100), 10)
	for name, c := range map[string]struct {
		start              uint64
		n                  int
		overlaps, contains bool
	}{
		"the same":         {100, 10, true, true},
		"inside":           {101, 8, true, true},
		"just before":      {90, 10, false, false},
		"just after":       {110, 10, false, false},
		"over the start":   {99, 2, true, false},
		"over the end":     {109, 2, true, false},
		"around":           {99, 12, true, false},
		"empty at the end": {110, 0, false, true},
		"empty outside":    {111, 0, false, false},
		"wrapping":         {math.MaxUint64, 106, false, false},
	} {
		o := memrange.Of(c.start, c.n)
		require.Equal(t, c.overlaps, r.Overlaps(o), name)
		require.Equal(t, c.overlaps, o.Overlaps(r), name)
		require.Equal(t, c.contains, r.Contains(o), name)
	}
}
