//go:build cgo

package verbs_test

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/verbs"
	"github.com/ibchan/ibchan/internal/fabric"
)

var setUpCalls = []string{"mlx5", "ask", "create", "destroy", "init"}

func TestDirectLifeCycle(t *testing.T) {
	s := newStandIn(t)
	e := s.open(anyPort, ib.Member{})
	e.to(e, 1)
	require.Empty(t, s.calls("mlx5", "create td"), "proxied queue pairs need neither")

	creation := func(depth, number int) []string {
		return []string{
			fmt.Sprintf("ask cq size=%d channel=0", depth), "create cq",
			fmt.Sprintf("mlx5 qp in parent mask=0x1 type=2 depth=%d entries=1 inline=28 signal-all=0 mlx5-mask=0x1 flags=0x8", depth),
			"create qp", "init port=2 pkey=1", fmt.Sprintf("mlx5 expose types=0x3 qp=%d mask=0 own-cq=1", number),
		}
	}
	qp := e.directQP(12)
	assert.Equal(t, append([]string{"mlx5 loaded", "mlx5 supports mlx5_0?", "create td", "create parent"}, creation(12, 104)...), s.calls(setUpCalls...))
	assert.Equal(t, ib.DirectQueues{
		Number: 104, WQEs: bytes.Repeat([]byte("w"), 64*64), CQEs: bytes.Repeat([]byte("c"), 16*64), WQEBytes: 64, CQEBytes: 64,
		SendRecord: []byte("send"), CQRecord: []byte("read"), Doorbell: []byte("doorbell"),
	}, qp.Queues())

	require.NoError(t, e.direct().CheckDirect())
	assert.Equal(t, append(creation(1, 106), "destroy qp", "destroy cq"), s.calls(setUpCalls...))

	require.NoError(t, qp.Close())
	require.NoError(t, qp.Close())
	assert.Equal(t, []string{"destroy qp", "destroy cq"}, s.calls(setUpCalls...))
	require.ErrorIs(t, qp.Connect(t.Context(), qp.Address()), net.ErrClosed)

	qp = e.directQP(1)
	require.NoError(t, e.cq.Close())
	s.calls()
	require.NoError(t, e.Close())
	require.NoError(t, qp.Close())
	assert.Equal(t, []string{"destroy qp", "destroy cq", "destroy parent", "destroy td", "destroy mr", "destroy pd", "destroy context"}, s.calls(setUpCalls...))
	require.ErrorIs(t, e.direct().CheckDirect(), net.ErrClosed)
}

func TestDirectConnectsAsProxiedDoes(t *testing.T) {
	for route, ports := range map[string][2]fabric.Choice{
		"lid=0 global=1 gid=fd00::2 index=3 hops=255 class=106":       {roce("fd00::1"), roce("fd00::2")},
		"lid=9 global=1 gid=fe80:0:0:2::9 index=0 hops=255 class=106": {anyPort, infiniBand(9, "fe80:0:0:2::9")},
		"lid=9 global=0 gid=:: index=0 hops=0 class=0":                {anyPort, infiniBand(9, "fe80::9")},
	} {
		t.Setenv("NCCL_IB_TC", "106")
		t.Setenv("IBCHAN_IB_SL", "5")
		s := newStandIn(t)
		far := s.open(ports[1], ib.Member{}).directQP(1).Address()
		s.offer(ports[0])
		e := openEnd(t, verbs.Fabric{Settings: verbs.Settings{Timeout: new(14), RetryCount: new(3)}}, ib.Member{})
		s.calls()
		words := []string{"attributes", "init", "rt", "route"}

		require.NoError(t, e.qp(8).Connect(t.Context(), far))
		proxied := s.calls(words...)
		qp := e.directQP(8)
		require.NoError(t, qp.Connect(t.Context(), far))
		direct := s.calls(words...)

		assert.Equal(t, proxied, direct)
		assert.Len(t, direct, 7, "three of them are whole sets of attributes")
		assert.Subset(t, direct, []string{"rtr port=2 qp=102 mtu=5 atomics=16 sl=5", "route " + route, "rts timeout=14 retries=3 atomics=16"})
		assert.Regexp(t, `^mlx5_0:2 \(.*QP 103\) to mlx5_0:2 \(.*QP 102\)$`, qp)
		require.ErrorContains(t, qp.Connect(t.Context(), far), "connected already")
	}
}

func TestDirectRefusals(t *testing.T) {
	const quirks = "STANDIN_QUIRKS"
	for _, c := range []struct{ variable, value, want string }{
		{"IBCHAN_LIBMLX5", "/missing/libmlx5.so", "No such file or directory (install rdma-core's mlx5 provider"},
		{"IBCHAN_LIBMLX5", "libm.so.6", "mlx5dv_is_supported"},
		{"MLX5_QP_SIGNATURE", "", "MLX5_QP_SIGNATURE is set"},
		{"MLX5_CQE_SIZE", "128", "completions have 128 bytes, not 64 (unset MLX5_CQE_SIZE)"},
		{quirks, "foreign", "is not the provider that libibverbs uses for it"},
		{quirks, "no-td", "a doorbell apart from the provider's: operation not supported"},
		{quirks, "no-parent", "a doorbell apart from the provider's: cannot allocate memory"},
		{quirks, "no-cq", "its completion queue: cannot allocate memory"},
		{quirks, "exhausted", "1 are needed and the device's limit, which all its users share, is 1000: cannot allocate memory"},
		{quirks, "no-errno", "input/output error"},
		{quirks, "bad-modify", "protocol error"},
		{quirks, "bad-expose", "mlx5dv_init_obj: operation not supported"},
		{quirks, "half-blocks", "blocks have 32 bytes, not 64"},
		{quirks, "odd-queue", "must hold a power of two"},
	} {
		t.Run(c.variable+"="+c.value, func(t *testing.T) {
			s := newStandIn(t)
			e := s.open(anyPort, ib.Member{})
			s.calls()
			t.Setenv(c.variable, c.value)
			require.ErrorContains(t, e.direct().CheckDirect(), c.want)
			qp, err := e.direct().NewDirectQP(4)
			require.ErrorContains(t, err, c.want)
			assert.Nil(t, qp)

			log := strings.Join(s.calls(setUpCalls...), "\n")
			for _, what := range []string{"cq", "qp"} {
				assert.Equal(t, strings.Count(log, "create "+what), strings.Count(log, "destroy "+what), log)
			}
			s.quirks("")
			e.to(e, 1) // The proxy can take over.
		})
	}
}

func TestDirectLoadsNothingForOtherDevices(t *testing.T) {
	s, port := newStandIn(t), anyPort
	port.Software = true
	require.ErrorContains(t, s.open(port, ib.Member{}).direct().CheckDirect(), "not an mlx5 device: software plays it")

	device := s.path("class/infiniband/mlx5_0/device")
	require.NoError(t, os.MkdirAll(device, 0o700))
	require.NoError(t, os.Symlink("../../bus/pci/drivers/efa", device+"/driver"))
	e := s.open(anyPort, ib.Member{})
	require.ErrorContains(t, e.direct().CheckDirect(), `not an mlx5 device: its driver is "efa"`)
	assert.Empty(t, s.calls("mlx5"))

	require.NoError(t, os.Remove(device+"/driver"))
	require.NoError(t, os.Symlink("../../bus/auxiliary/drivers/mlx5_core.sf", device+"/driver"))
	require.NoError(t, e.direct().CheckDirect())
}

func TestDirectWithoutBlueFlameSharesTheDoorbell(t *testing.T) {
	s := newStandIn(t)
	s.quirks("no-td no-blueflame")
	assert.Equal(t, "doorbell", string(s.open(anyPort, ib.Member{}).directQP(1).Queues().Doorbell))
	assert.Len(t, s.calls("mlx5 qp in pd "), 1)
}

func TestDirectLimits(t *testing.T) {
	s := newStandIn(t)
	s.quirks("two-qps")
	e := s.open(anyPort, ib.Member{})
	refused := func(depth int, want string) {
		t.Helper()
		_, err := e.direct().NewDirectQP(depth)
		require.ErrorContains(t, err, want)
	}
	refused(0, "from 1 to 1024")
	refused(1025, "from 1 to 1024")
	refused(257, "refuses a depth of 257")
	s.quirks("short-queue")
	refused(2, "hold 8 requests and 1 completions")
	s.quirks("")

	// Both kinds count against one limit.
	e.qp(1)
	qp := e.directQP(256)
	refused(1, "3 are needed and the device's limit is 2")
	_, err := e.NewQP(e.cq, 1)
	require.ErrorContains(t, err, "3 are needed and the device's limit is 2")
	require.NoError(t, qp.Close())
	e.qp(1)
}

func TestDirectEvents(t *testing.T) {
	const itsCQ, itsQP = 1, 2
	for want, c := range map[string]struct {
		event, subject uint32
		halts          []string
		both           bool
	}{
		"refused a key or a range":    {qpAccessError, itsQP, []string{"halt 102"}, false},
		"the completion queue failed": {cqError, itsCQ, []string{"halt 102"}, false},
		"the device failed":           {deviceFatal, 0, []string{"halt 102", "halt 104"}, true},
		"the port went down":          {portDown, 2, nil, true},
	} {
		t.Run(want, func(t *testing.T) {
			s := newStandIn(t)
			e := s.open(anyPort, ib.Member{})
			qp, other := e.directQP(1), e.directQP(1)
			s.raise(c.event, c.subject)
			require.Eventually(t, func() bool { return strings.Contains(qp.String(), want) }, patience, time.Millisecond)
			require.NoError(t, e.Close()) // which waits for the handler
			assert.ElementsMatch(t, c.halts, s.calls("halt"))
			assert.Equal(t, c.both, strings.Contains(other.String(), want))
		})
	}
}
