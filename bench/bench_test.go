package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
)

func TestMain(m *testing.M) {
	_ = os.Setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32") // a stream for each rank
	goleak.VerifyTestMain(m)
}

func small(collective Collective) Options {
	o := Defaults(collective)
	o.MinBytes, o.MaxBytes, o.StepFactor, o.Iters, o.Rounds = 96, 96<<10, 32, 2, 1
	return o
}

// job runs a sweep on three ranks, each changed by set. They must agree on the
// outcome's kind, and rank 0's is returned.
func job(t *testing.T, memory ibchan.Memory, o Options, set func(*runner)) (*Report, error) {
	t.Helper()
	return jobOn(t, connect(t, ibchan.Config{Memory: memory, Geometry: ibchan.Geometry{Channels: 2}}), o, set)
}

func connect(t *testing.T, cfg ibchan.Config) []*ibchan.Comm {
	t.Helper()
	return connectRanks(t, 3, cfg)
}

func connectRanks(t *testing.T, ranks int, cfg ibchan.Config) []*ibchan.Comm {
	t.Helper()
	cfg.Timeout = 30 * time.Second
	comms, err := ibchan.Local(t.Context(), ranks, cfg)
	require.NoError(t, err)
	for _, comm := range comms {
		t.Cleanup(func() { assert.NoError(t, comm.Close()) })
	}
	return comms
}

func jobOn(t *testing.T, comms []*ibchan.Comm, o Options, set func(*runner)) (*Report, error) {
	t.Helper()
	reports, errs := make([]*Report, len(comms)), make([]error, len(comms))
	var wg sync.WaitGroup
	for rank, comm := range comms {
		r := &runner{comm: comm, Options: o}
		set(r)
		wg.Go(func() { reports[rank], errs[rank] = r.run(t.Context()) })
	}
	wg.Wait()
	for rank, comm := range comms {
		require.NoError(t, comm.Close())
		for _, kind := range []error{nil, ErrWrong, ErrOptions} {
			require.Equal(t, errors.Is(errs[0], kind), errors.Is(errs[rank], kind), "%v", errs)
		}
	}
	return reports[0], errs[0]
}

func onEachMemory(t *testing.T, test func(*testing.T, ibchan.Memory)) {
	t.Run("host", func(t *testing.T) { test(t, ibchan.HostMemory) })
	t.Run("gpu", func(t *testing.T) {
		gputest.Require(t)
		test(t, ibchan.GPUMemory)
	})
}

// output returns what the first call of a shape writes.
func output(work workload, s shape) ibchan.Buffer {
	if w, ok := work.(*oneSided); ok {
		return w.buffer(w.dst, s)
	}
	dst, _ := work.(*blockwise).buffers(s)(0)
	return dst
}

func flipLastBit(device *gpu.Device, buffer ibchan.Buffer) error {
	if device == nil {
		buffer.Bytes()[buffer.Len()-1] ^= 0x80
		return nil
	}
	last, b := gpu.Span{Device: device, Ptr: buffer.Ptr() + gpu.Ptr(buffer.Len()-1), Len: 1}, []byte{0}
	if err := last.Read(b); err != nil {
		return err
	}
	return last.Write([]byte{b[0] ^ 0x80})
}

// spoil makes one element of each checked call wrong.
func spoil(r *runner, e *entrant) {
	sound := e.checked
	e.checked = func(ctx context.Context, s shape, n int) (time.Duration, error) {
		took, err := sound(ctx, s, n)
		return took, errors.Join(err, flipLastBit(r.comm.Device(), output(e.work, s)))
	}
}

func TestCheckCatchesOneWrongElement(t *testing.T) {
	onEachMemory(t, func(t *testing.T, memory ibchan.Memory) {
		for _, collective := range slices.DeleteFunc(Collectives(), func(c Collective) bool {
			return c == Signal || c == Barrier || Defaults(c).paged() || Defaults(c).model() != nil
		}) {
			var table strings.Builder
			o := small(collective)
			o.Root = 2
			o.Types, o.Unalign, o.Table = []ibchan.DataType{ibchan.Int8, ibchan.Float16, ibchan.Float32, ibchan.Uint64}, 1, &table
			report, err := job(t, memory, o, func(r *runner) {
				if r.comm.Rank() != 2 {
					return
				}
				r.tamper = func(r *runner) { spoil(r, r.ours) }
			})
			require.ErrorIs(t, err, ErrWrong)
			require.Len(t, report.Rows, 12)
			total := 0
			for _, row := range report.Rows {
				for _, result := range []*Result{&row.Result, row.InPlace} {
					if result != nil {
						assert.Equal(t, 1, *result.Wrong, "%s %+v", collective, row)
						total++
					}
				}
			}
			assert.Contains(t, table.String(), fmt.Sprintf("# Out of bounds values : %d FAILED\n", total))
		}
	})
}

func idle(context.Context, shape, int) (time.Duration, error) { return time.Millisecond, nil }

func TestCheckCatchesUnwrittenOutputs(t *testing.T) {
	onEachMemory(t, func(t *testing.T, memory ibchan.Memory) {
		const elements = 96 << 10 / 4
		for collective, want := range map[Collective]struct{ outOfPlace, inPlace int }{
			ReduceScatter: {elements, elements}, AllGather: {3 * elements, 2 * elements}, Put: {3 * elements, 0},
			AllReduce: {3 * elements, 3 * elements}, Broadcast: {3 * elements, 2 * elements}, Reduce: {elements, elements},
			Gather: {elements, elements * 2 / 3}, Scatter: {elements, elements * 2 / 3},
			AllToAll: {3 * elements, 2 * elements}, AllToAllV: {3 * elements, 0}, SendRecv: {3 * elements, 0},
		} {
			report, err := job(t, memory, small(collective), func(r *runner) {
				r.tamper = func(r *runner) { r.ours.checked = idle } // The timed calls still write.
			})
			require.ErrorIs(t, err, ErrWrong)
			row := report.Rows[2]
			assert.Equal(t, want.outOfPlace, *row.Wrong, collective)
			if want.inPlace > 0 {
				assert.Equal(t, want.inPlace, *row.InPlace.Wrong, collective)
			}
		}
	})
}

func TestPeerIsInterleavedAndChecked(t *testing.T) {
	o := small(AllGather)
	o.MaxBytes, o.Warmup, o.Iters, o.Rounds = o.MinBytes, None, 10, 3
	var order string
	report, err := job(t, ibchan.HostMemory, o, func(r *runner) {
		// A round takes a rank its entry times the rank's number, so the mean is the entry.
		scripted := func(name string, run side, micros ...int) side {
			return func(ctx context.Context, s shape, n int) (time.Duration, error) {
				if _, err := run(ctx, s, n); err != nil || n != o.Iters || s.inPlace {
					return time.Millisecond, err
				}
				if r.comm.Rank() == 0 {
					order += name
				}
				took := time.Duration(micros[0]*n*r.comm.Rank()) * time.Microsecond
				micros = micros[1:]
				return took, nil
			}
		}
		r.tamper = func(r *runner) {
			r.ours.timed = scripted("o", r.ours.timed, 90, 2, 4)
			r.theirs = []*entrant{{work: r.ours.work, timed: scripted("t", idle, 10, 1, 50), checked: idle, inPlace: true}}
		}
	})
	require.ErrorIs(t, err, ErrWrong)
	assert.Equal(t, "ototot", order)
	row := report.Rows[0]
	assert.Equal(t, Result{Micros: 4, AlgBW: 0.024, BusBW: 0.016, Wrong: new(0)}, row.Result)
	assert.Equal(t, 10.0, row.PeerMicros)
	assert.Equal(t, (3+2)*96/4, *row.PeerWrong)
}

func TestRowsBeforeAFailureAreKept(t *testing.T) {
	report, err := job(t, ibchan.HostMemory, small(ReduceScatter), func(r *runner) {
		r.tamper = func(r *runner) {
			sound := r.ours.timed
			r.ours.timed = func(ctx context.Context, s shape, n int) (time.Duration, error) {
				if s.bytes == 96<<10 && r.comm.Rank() == 1 {
					return 0, errors.New("out of luck")
				}
				return sound(ctx, s, n)
			}
		}
	})
	require.ErrorContains(t, err, "out of luck")
	assert.Equal(t, err.Error(), report.Error)
	assert.NotEmpty(t, report.Rows)
	assert.Less(t, len(report.Rows), 3)
}

func TestRefusals(t *testing.T) {
	for want, set := range map[string]func(*runner){
		"but rank 1 runs":       func(r *runner) { r.Iters += r.comm.Rank() },
		"needs 64 TiB of the":   func(r *runner) { r.MinBytes, r.MaxBytes = 16<<40, 16<<40 },
		"graphs (-G) need GPU":  func(r *runner) { r.Replays = 1 },
		"NCCL needs GPU memory": func(r *runner) { r.Peer = "nccl" },
	} {
		_, err := job(t, ibchan.HostMemory, small(AllGather), set)
		require.ErrorIs(t, err, ErrOptions)
		assert.ErrorContains(t, err, want)
	}
}

func TestProgress(t *testing.T) {
	defer func(every time.Duration) { progressEvery = every }(progressEvery)
	progressEvery = time.Millisecond
	lines, progress := io.Pipe()
	o := small(AllGather)
	o.Progress = progress
	var line string
	_, err := job(t, ibchan.HostMemory, o, func(r *runner) {
		r.tamper = func(r *runner) {
			sound := r.ours.timed
			r.ours.timed = func(ctx context.Context, s shape, n int) (time.Duration, error) {
				for buf := make([]byte, 200); r.comm.Rank() == 0 && !strings.Contains(line, "row"); {
					n, _ := lines.Read(buf)
					if line = string(buf[:n]); strings.Contains(line, "row") {
						_ = lines.Close()
					}
				}
				return sound(ctx, s, n)
			}
		}
	})
	require.NoError(t, err)
	assert.Regexp(t, `^# after \w+: row 1 of 3, all_gather of 96 B float\n$`, line)
}

func TestRoundBytesShortensRounds(t *testing.T) {
	o := small(AllReduce)
	o.Warmup, o.Checks, o.Iters, o.RoundBytes = None, None, 50, 10<<10
	calls := map[int]int{}
	report, err := job(t, ibchan.HostMemory, o, func(r *runner) {
		r.tamper = func(r *runner) {
			r.ours.timed = func(_ context.Context, s shape, n int) (time.Duration, error) {
				if r.comm.Rank() == 0 {
					calls[s.bytes] = n
				}
				return time.Duration(n) * time.Microsecond, nil
			}
		}
	})
	require.NoError(t, err)
	require.Len(t, report.Rows, 3)
	for i, want := range []int{50, 3, 1} {
		row := report.Rows[i]
		assert.Equal(t, []int{want, want}, []int{row.Iters, calls[row.Bytes]})
		assert.InDelta(t, 1, row.Micros, 1e-9)
	}
}
