package bench

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestHiddenIsOnlyForModels(t *testing.T) {
	err := Options{Collective: AllReduce, Hidden: 64}.Validate(2)
	require.ErrorIs(t, err, ErrOptions)
	assert.ErrorContains(t, err, "takes no --hidden")
}
