package bytesize

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestParse(t *testing.T) {
	for text, want := range map[string]int{
		"0": 0, "8": 8, "8B": 8, "1k": 1024, ".5K": 512, "32MB": 33554432, "4MiB": 4194304, "1.5G": 1610612736,
	} {
		got, err := Parse(text)
		require.NoError(t, err, text)
		assert.Equal(t, want, got, text)
	}
	for _, text := range []string{"", "K", "-1", "1T", "1e3", "NaN", "0x10", "1 K", "1KK", "8iB", "99999999999999999999G"} {
		_, err := Parse(text)
		assert.ErrorContains(t, err, `"`+text+`"`)
	}
}
