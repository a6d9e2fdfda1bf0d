package bytesize

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// Max is the largest size.
const Max = 1 << 46

var sizeSyntax = regexp.MustCompile(`^(\d+\.?\d*|\.\d+)(?:([kmg])(?:i?b)?|b)?$`)

// Parse reads a number of bytes, such as 8, 1k, 32MB, 1.5G or 4MiB. The
// suffixes are powers of 1024.
func Parse(text string) (int, error) {
	m := sizeSyntax.FindStringSubmatch(strings.ToLower(text))
	if m == nil {
		return 0, fmt.Errorf("%q is not a size: use a number with an optional K, M or G, such as 8, 64K or 1.5G", text)
	}
	n, err := strconv.ParseFloat(m[1], 64)
	n *= map[string]float64{"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}[m[2]]
	if err != nil || n > Max {
		return 0, fmt.Errorf("%q is above the largest size, %s", text, Format(Max))
	}
	return int(n), nil
}
