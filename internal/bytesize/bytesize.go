// Package bytesize reads and writes sizes as people spell them.
package bytesize

import (
	"fmt"
	"math"
)

// Format returns bytes in the largest binary unit that it reaches, to two decimals.
func Format(bytes int) string {
	n, units := float64(bytes), []string{"B", "KiB", "MiB", "GiB", "TiB"}
	for n >= 1024 && len(units) > 1 {
		n, units = n/1024, units[1:]
	}
	return fmt.Sprintf("%g %s", math.Round(n*100)/100, units[0])
}
