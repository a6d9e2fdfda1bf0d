package bench

import (
	"context"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/ib/tcp"
)

func TestDispatchCombine(t *testing.T) { onEachMemory(t, testDispatchCombine) }

func testDispatchCombine(t *testing.T, memory ibchan.Memory) {
	o := small(DispatchCombine)
	o.Hidden, o.Experts, o.TopK = 64, 11, 3
	if memory == ibchan.GPUMemory {
		o.Replays = 2
	}
	twoHosts := ibchan.Config{Memory: memory, NIC: tcp.Fabric{}, HostOf: func(rank int) string { return strconv.Itoa(rank / 2) }}
	report, err := jobOn(t, connect(t, twoHosts), o, func(*runner) {})
	require.NoError(t, err)
	require.Equal(t, [...]int{64, 11, 3}, [...]int{report.Hidden, report.Experts, report.TopK})
	require.Len(t, report.Rows, 3)
	for i, bytes := range []int{0, 3 << 10, 96 << 10} {
		require.Equal(t, bytes, report.Rows[i].Bytes)
		require.Zero(t, *report.Rows[i].Wrong)
	}
	require.Greater(t, *report.Rows[2].NICBytes, 96<<10)

	o.MinBytes, o.Replays = o.MaxBytes, 0
	for name, output := range map[string]func(*routed) ibchan.Buffer{
		"values":   func(w *routed) ibchan.Buffer { return w.received.Values.Slice(0, 7) },
		"spare":    func(w *routed) ibchan.Buffer { return w.received.Values },
		"counts":   func(w *routed) ibchan.Buffer { return w.received.Counts },
		"combined": func(w *routed) ibchan.Buffer { return w.combined },
	} {
		report, err := job(t, memory, o, func(r *runner) {
			r.tamper = func(r *runner) {
				w := r.ours.work.(*routed)
				r.ours.checked = func(ctx context.Context, s shape, n int) (time.Duration, error) {
					if _, err := w.run(ctx, s, n); err != nil {
						return 0, err
					}
					return 0, flipLastBit(r.comm.Device(), output(w))
				}
			}
		})
		require.ErrorIs(t, err, ErrWrong, name)
		require.Equal(t, 3, *report.Rows[0].Wrong, name)
	}
}

func TestBadExperts(t *testing.T) {
	for text, o := range map[string]Options{
		"takes no --experts":   {Collective: AllReduce, TopK: 2},
		"there are -1 experts": {Collective: DispatchCombine, Experts: -1},
		"TopK is 33":           {Collective: DispatchCombine, TopK: 33},
		"cannot name 5":        {Collective: DispatchCombine, TopK: 5, Experts: 4},
		"multiple of 8":        {Collective: DispatchCombine, Hidden: 100},
	} {
		err := o.Validate(2)
		require.ErrorIs(t, err, ErrOptions)
		require.ErrorContains(t, err, text)
	}
}
