package gpu_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/ibchan/ibchan/gpu"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestSlice(t *testing.T) {
	s := gpu.Span{Ptr: 1000, Len: 10}
	assert.Equal(t, gpu.Span{Ptr: 1003, Len: 7}, s.Slice(3, 7))
	assert.Equal(t, gpu.Span{Ptr: 1010}, s.Slice(10, 0))
	for _, c := range [][2]int{{-1, 1}, {0, -1}, {0, 11}, {11, 0}, {3, 8}, {1 << 62, 1 << 62}} {
		bad := s.Slice(c[0], c[1]).Slice(0, 0)
		for _, err := range []error{bad.Read(nil), bad.Write(nil), bad.Fill(0), bad.CopyFrom(gpu.Span{}), s.CopyFrom(bad)} {
			assert.ErrorContains(t, err, "out of range", "%v", c)
		}
	}
}

func TestZeroValues(t *testing.T) {
	var s gpu.Stream
	assert.Nil(t, s.Device())
	require.NoError(t, s.Close())
	require.NoError(t, gpu.Span{}.Write(nil))
	require.ErrorContains(t, s.Sync(), "no stream")
	require.ErrorContains(t, gpu.Span{Len: 1}.Fill(0), "no device")
	_, err := new(gpu.Device).Alloc(1)
	require.ErrorContains(t, err, "no device")
	_, err = new(gpu.Module).Kernel("k")
	require.ErrorContains(t, err, "no module")
	_, err = new(gpu.Kernel).Resident(1, 0)
	require.ErrorContains(t, err, "no kernel")
	require.ErrorContains(t, new(gpu.Kernel).Launch(gpu.Launch{}, nil), "no kernel")
	require.NoError(t, errors.Join(new(gpu.Memory).Close(), new(gpu.Pinned).Close(), new(gpu.Graph).Close()))
}

func TestArg(t *testing.T) {
	v := struct {
		A uint8
		B uint16
	}{1, 0x0302}
	arg := gpu.Arg(&v)
	v.A = 9
	assert.Equal(t, []byte{9, 0, 2, 3}, arg)
}
