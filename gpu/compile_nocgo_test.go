//go:build !cgo

package gpu_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/gpu"
)

func TestCompileNeedsCgo(t *testing.T) {
	_, err := gpu.Compile("", gpu.CompileOptions{Arch: "sm_80"})
	require.ErrorIs(t, err, gpu.ErrNoCompiler)
	require.ErrorContains(t, err, "CGO_ENABLED=1")
}
