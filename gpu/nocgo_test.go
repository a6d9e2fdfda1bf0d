//go:build !cgo

package gpu_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/gpu"
)

func TestUnavailableWithoutCgo(t *testing.T) {
	_, err := gpu.Devices()
	require.ErrorIs(t, err, gpu.ErrUnavailable)
	require.ErrorContains(t, err, "CGO_ENABLED=1")
}
