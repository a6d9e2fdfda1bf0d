//go:build cgo

package gpu_test

import (
	"errors"
	"io"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/gpu/internal/foreign"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
)

func TestGPUDirectFollowsTheDriver(t *testing.T) {
	for name, c := range map[string]struct {
		topology gputest.Topology
		want     gpu.RDMA
	}{
		"all":          {gputest.Topology{}, gpu.RDMA{GPUDirect: true, DMABuf: true, Ordered: true, CanFlush: true}},
		"no-gpudirect": {gputest.Topology{NoGPUDirect: true}, gpu.RDMA{DMABuf: true, Ordered: true, CanFlush: true}},
		"no-dma-buf":   {gputest.Topology{NoDMABuf: true}, gpu.RDMA{GPUDirect: true, Ordered: true, CanFlush: true}},
		"unordered":    {gputest.Topology{Unordered: true}, gpu.RDMA{GPUDirect: true, DMABuf: true, CanFlush: true}},
		"no-flush":     {gputest.Topology{NoFlush: true}, gpu.RDMA{GPUDirect: true, DMABuf: true, Ordered: true}},
		"neither":      {gputest.Topology{Unordered: true, NoFlush: true}, gpu.RDMA{GPUDirect: true, DMABuf: true}},
	} {
		t.Run(name, func(t *testing.T) {
			c.topology.Devices = 2
			if !gputest.StandIn(t, c.topology) {
				return
			}
			d := must(gpu.Select("1", 0))(t)
			assert.Equal(t, "0000:3c:00.0", d.PCIAddress())
			require.Equal(t, c.want, d.RDMA())
			checkOffer(t, d)
			if c.want.CanFlush {
				before := gputest.Flushes()
				require.NoError(t, inner(d).FlushRDMAWrites())
				assert.Equal(t, before+1, gputest.Flushes())
			}
		})
	}
}

func TestGPUDirectOnAGPU(t *testing.T) {
	d := gputest.Require(t)
	t.Logf("%s at %s offers %+v", d, d.PCIAddress(), d.RDMA())
	assert.Regexp(t, `^[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.0$`, d.PCIAddress())
	// A sandbox may show no PCI devices.
	if all, _ := os.ReadDir("/sys/bus/pci/drivers/nvidia"); len(all) > 0 {
		assert.Equal(t, "0x10de\n", string(must(os.ReadFile("/sys/bus/pci/devices/"+d.PCIAddress()+"/vendor"))(t)))
	}
	checkOffer(t, d)
}

// checkOffer checks that what d offers works, and that the rest is refused before it reaches the driver.
func checkOffer(t *testing.T, d *gpu.Device) {
	if offer := d.RDMA(); offer.CanFlush || offer.Ordered {
		assert.Zero(t, testing.AllocsPerRun(100, func() {
			if err := inner(d).FlushRDMAWrites(); err != nil {
				t.Fatal(err)
			}
		}))
	} else {
		require.ErrorIs(t, inner(d).FlushRDMAWrites(), errors.ErrUnsupported)
	}

	page := os.Getpagesize()
	f, offset, err := own(d.AllocShared(4*page))(t).Slice(page+5, page).DMABuf()
	if !d.RDMA().DMABuf {
		require.ErrorIs(t, err, errors.ErrUnsupported)
		return
	}
	own(f, err)(t)
	assert.Equal(t, 5, offset)
	assert.EqualValues(t, 2*page, must(f.Seek(0, io.SeekEnd))(t))
	assert.Equal(t, unix.FD_CLOEXEC, must(unix.FcntlInt(f.Fd(), unix.F_GETFD, 0))(t))
}

func TestDMABufEnclosesTheSpan(t *testing.T) {
	all := islands(t)
	if all == nil {
		return
	}
	d, page := all[1], os.Getpagesize()
	want := noise(1, 3*page)
	for _, m := range []*gpu.Memory{own(d.Alloc(len(want)))(t), own(d.AllocShared(len(want)))(t)} {
		require.NoError(t, m.Write(want))
		for _, c := range [][2]int{{0, 1}, {0, page}, {page - 1, 2}, {7, 2 * page}, {3*page - 1, 1}, {0, 3 * page}} {
			f, offset, err := m.Slice(c[0], c[1]).DMABuf()
			own(f, err)(t)
			// The stand-in's dma-buf is a copy of the pages.
			got := must(io.ReadAll(io.NewSectionReader(f, 0, 1<<30)))(t)
			assert.Equal(t, want[c[0]:][:c[1]], got[offset:][:c[1]], "%v", c)
			assert.Less(t, max(offset, len(got)-offset-c[1]), page, "%v", c)
		}
	}

	m := own(d.Alloc(page))(t)
	for why, s := range map[string]gpu.Span{
		"empty":                         m.Slice(0, 0),
		"out of range":                  m.Slice(1, page),
		"no device":                     {Ptr: m.Ptr, Len: 1},
		"past its allocation":           {Device: d, Ptr: m.Ptr, Len: page + 1},
		"memory of GPU 1":               {Device: all[0], Ptr: m.Ptr, Len: 1},
		"cuMemGetHandleForAddressRange": {Device: d, Ptr: must(foreign.Managed(d, page))(t), Len: 1},
	} {
		f, _, err := s.DMABuf()
		require.ErrorContains(t, err, why)
		assert.Nil(t, f)
	}
}
