package tcp

import (
	"errors"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/ibtest"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func twoNICs(*testing.T) ib.Fabric { return Fabric{NICs: 2} }

func TestConformance(t *testing.T) { ibtest.Run(t, twoNICs) }

func TestStandInGPU(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 2}) {
		return
	}
	devices, err := gpu.Devices()
	require.NoError(t, err)
	ibtest.RunGPU(t, devices[1], twoNICs)
}

// The stand-in counts a second context as another reference to the first.
func TestAllGPUMemorySharesOneSecondContext(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 1}) {
		return
	}
	devices, err := gpu.Devices()
	require.NoError(t, err)
	nics, err := Fabric{}.Open(t.Context(), ib.Member{Addr: netip.MustParseAddr("127.0.0.1"), Secret: []byte("secret")})
	require.NoError(t, err)
	defer func() { require.NoError(t, nics[0].Close()) }()
	var contexts []int
	for _, alloc := range []func(int) (*gpu.Memory, error){devices[0].Alloc, devices[0].AllocShared, devices[0].AllocShared} {
		memory, err := alloc(100)
		require.NoError(t, err)
		_, err = nics[0].Register(ib.Buffer{GPU: memory.Span}, ib.RemoteWrite)
		require.NoError(t, errors.Join(err, memory.Close()))
		contexts = append(contexts, gputest.Retained(0))
	}
	require.Equal(t, []int{2, 2, 2}, contexts)
}

func TestGPU(t *testing.T) { ibtest.RunGPU(t, gputest.Require(t), twoNICs) }
