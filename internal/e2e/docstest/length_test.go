package docstest

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// Words are counted as wc -w counts them.
func TestManualStaysShort(t *testing.T) {
	const limit = 23_000
	words := 0
	for _, path := range append(glob(t, "docs/*.md"), glob(t, "README.md")...) {
		words += len(strings.Fields(read(t, path)))
	}
	require.LessOrEqual(t, words, limit, "the manual is too long: move what users do not act on into doc comments")
}
