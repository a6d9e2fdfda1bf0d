package bench

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
)

func TestEveryCallOfAGroupIsChecked(t *testing.T) {
	onEachMemory(t, func(t *testing.T, memory ibchan.Memory) {
		for _, collective := range slices.DeleteFunc(Collectives(), func(c Collective) bool { return c == Barrier || Defaults(c).collective().ours == nil }) {
			o := small(collective)
			o.MaxBytes, o.AggIters, o.Unalign = 3<<10, 5, 1
			report, err := job(t, memory, o, func(r *runner) {
				r.tamper = func(r *runner) {
					sound := r.ours.checked
					r.ours.checked = func(ctx context.Context, s shape, n int) (time.Duration, error) {
						took, err := sound(ctx, s, n)
						for call := 0; call < 5 && err == nil && r.comm.Rank() == 0; call += 2 {
							dst, _ := r.ours.work.(*blockwise).buffers(s)(call)
							err = flipLastBit(r.comm.Device(), dst)
						}
						return took, err
					}
				}
			})
			require.ErrorIs(t, err, ErrWrong)
			require.Len(t, report.Rows, 2)
			for _, row := range report.Rows {
				assert.Equal(t, 3, *row.Wrong, collective)
				if row.InPlace != nil {
					assert.Equal(t, 3, *row.InPlace.Wrong, collective)
				}
			}
		}
	})
}

func TestCallsOfAGroupHaveTheirOwnInputs(t *testing.T) {
	o := small(Broadcast)
	o.MaxBytes, o.AggIters = o.MinBytes, 2
	report, err := job(t, ibchan.HostMemory, o, func(r *runner) {
		r.tamper = func(r *runner) {
			sound := r.ours.checked
			r.ours.checked = func(ctx context.Context, s shape, n int) (time.Duration, error) {
				took, err := sound(ctx, s, n)
				buffers := r.ours.work.(*blockwise).buffers(s)
				first, _ := buffers(0)
				second, _ := buffers(1)
				copy(second.Bytes(), first.Bytes())
				return took, err
			}
		}
	})
	require.ErrorIs(t, err, ErrWrong)
	assert.Equal(t, 3*96/4, *report.Rows[0].Wrong)
}

func TestTimeOfAGroupIsForACall(t *testing.T) {
	o := small(AllReduce)
	o.Checks, o.Iters, o.AggIters, o.RoundBytes = None, 50, 4, 40<<10
	report, err := job(t, ibchan.HostMemory, o, func(r *runner) {
		r.tamper = func(r *runner) {
			r.ours.timed = func(_ context.Context, _ shape, groups int) (time.Duration, error) {
				return time.Duration(groups) * 12 * time.Microsecond, nil
			}
		}
	})
	require.NoError(t, err)
	assert.Equal(t, 4, report.AggIters)
	for i, want := range []int{50, 3, 1} {
		assert.Equal(t, want, report.Rows[i].Iters)
		assert.InDelta(t, 3, report.Rows[i].Micros, 1e-9)
	}
}
