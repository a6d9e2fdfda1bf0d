//go:build cgo

package main

import (
	"cmp"
	"math"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/gpu"
)

// BenchmarkCall measures what the library adds to the enqueuing of a call. testdata/cost.c and the same
// loop in Go take turns.
func BenchmarkCall(b *testing.B) {
	device, err := gpu.Select("", 0)
	if err != nil {
		b.Skip("needs a GPU: ", err)
	}
	lib := built(b)
	program := compile(b, "cost.c", "program", lib+"/libnccl.so.2", cmp.Or(os.Getenv("IBCHAN_LIBCUDA"), "-l:libcuda.so.1"))
	comms, err := ibchan.Local(b.Context(), 1, ibchan.Config{Memory: ibchan.GPUMemory})
	require.NoError(b, err)
	group, err := collectives.New(comms[0])
	require.NoError(b, err)
	stream, err := device.NewStream()
	require.NoError(b, err)
	memory, err := device.AllocShared(1024)
	require.NoError(b, err)
	defer func() { require.NoError(b, cmp.Or(comms[0].Close(), stream.Close(), memory.Close())) }()

	const bursts, calls = 100, 100
	group, data := group.On(stream), ibchan.GPU[float32](memory.Ptr, 256)
	fromGo, fromC := math.Inf(1), math.Inf(1)
	for b.Loop() {
		for range bursts {
			start := time.Now()
			for i := 0; i < calls && err == nil; i++ {
				err = group.AllReduce(background, data, data, collectives.Sum)
			}
			fromGo = min(fromGo, float64(time.Since(start))/calls)
			require.NoError(b, cmp.Or(err, stream.Sync()))
		}
		output := run(b, onLoopback("LD_LIBRARY_PATH="+lib+":"+os.Getenv("LD_LIBRARY_PATH")), program)
		nanos, err := strconv.ParseFloat(strings.TrimSpace(output), 64)
		require.NoError(b, err)
		fromC = min(fromC, nanos)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(fromGo, "go-ns")
	b.ReportMetric(fromC-fromGo, "added-ns")
}
