package bench

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/bytesize"
)

func (r *runner) sweep(ctx context.Context) error {
	if r.tamper != nil {
		r.tamper(r)
	}
	var status atomic.Pointer[string]
	defer r.showProgress(&status)()
	tables := inputs
	if r.Wire != 0 {
		tables = wireInputs
	}
	for _, t := range r.Types {
		for _, op := range r.Ops {
			opName := noOp
			if r.collective().reduces {
				opName = opNames[op]
			}
			if err := r.mem.use(newPattern(tables, typeName(t), opName, r.comm.Rank(), r.comm.Size())); err != nil {
				return err
			}
			if err := r.touch(t); err != nil {
				return err
			}
			theirs, err := r.admit(ctx, r.shape(t, op, r.granule(t)).alone())
			if err != nil {
				return err
			}
			if err := r.cycles(ctx, t, op, opName, theirs, &status); err != nil {
				return err
			}
		}
	}
	return nil
}

// cycles measures all sizes of a type and an operator, as often as was asked.
func (r *runner) cycles(ctx context.Context, t ibchan.DataType, op collectives.Op, opName oracle.Op, theirs []*entrant, status *atomic.Pointer[string]) error {
	sizes, cycles := r.sizes(), max(r.Cycles, 1)
	for cycle := 0; cycle < cycles || r.Cycles == Forever; cycle++ {
		for _, size := range sizes {
			s := r.shape(t, op, size)
			what := fmt.Sprintf("%s of %s %s", r.Collective, bytesize.Format(s.bytes), typeName(t))
			place := fmt.Sprintf("row %d of %d", len(r.report.Rows)+1, len(r.Types)*len(r.Ops)*len(sizes)*cycles)
			if r.Cycles == Forever {
				place = fmt.Sprint("cycle ", cycle+1)
			}
			status.Store(new(place + ", " + what))
			row, err := r.row(ctx, s, opName, theirs)
			if err != nil {
				return fmt.Errorf("%s: %w", what, err)
			}
			r.report.Rows = append(r.report.Rows, row)
			if err := r.printRow(row); err != nil {
				return fmt.Errorf("write the table: %w", err)
			}
		}
		if r.Cycles == Forever {
			r.report.Rows = slices.Delete(r.report.Rows, 0, len(r.report.Rows)-len(sizes))
			if ours, theirs := r.report.wrong(); ours+theirs > 0 {
				break
			}
		}
	}
	return nil
}

func (r *runner) touch(t ibchan.DataType) error {
	if err := r.ours.work.touch(t); err != nil || r.theirs == nil || r.theirs[0].work == r.ours.work {
		return err
	}
	return r.theirs[0].work.touch(t)
}

// row measures one size. The peer is timed only out of place, but checked both ways if it can be.
func (r *runner) row(ctx context.Context, s shape, op oracle.Op, theirs []*entrant) (Row, error) {
	row := Row{Bytes: s.bytes, Count: s.bytes / s.typ.Size(), Type: string(typeName(s.typ)), Op: string(op), Iters: r.iters(s.bytes)}
	if r.collective().split {
		row.Count /= r.comm.Size()
	}
	m, err := r.ours.method(s)
	if err != nil {
		return row, err
	}
	row.Algo, row.Protocol = m.algorithm, m.protocol.String()
	all := append([]*entrant{r.ours}, theirs...)
	times, wrong, err := r.measure(ctx, s, all, all)
	if err != nil {
		return row, err
	}
	row.Result = r.result(s, times[0], wrong[0])
	if row.NICBytes, err = r.nicBytes(ctx, s); err != nil {
		return row, err
	}
	for i, e := range theirs {
		row.addPeer(e.setting, e.blocks, median(times[i+1].rounds))
	}
	if theirs != nil && r.Checks > 0 {
		row.PeerWrong = new(sum(wrong[1:]))
	}
	if !r.ours.inPlace {
		return row, nil
	}
	all = slices.DeleteFunc(all, func(e *entrant) bool { return !e.inPlace })
	s.inPlace = true
	inPlaceTimes, inPlaceWrong, err := r.measure(ctx, s, all[:1], all)
	if err != nil {
		return row, err
	}
	row.InPlace = new(r.result(s, inPlaceTimes[0], inPlaceWrong[0]))
	if row.PeerWrong != nil {
		*row.PeerWrong += sum(inPlaceWrong[1:])
	}
	return row, nil
}

func sum(counts []int) (total int) {
	for _, n := range counts {
		total += n
	}
	return total
}

func (r *runner) result(s shape, t timing, wrong int) Result {
	micros := median(t.rounds)
	res := Result{Micros: micros, AlgBW: float64(s.bytes) / micros / 1e3}
	res.BusBW = res.AlgBW * r.collective().busFactor(r.comm.Size())
	if r.Checks > 0 {
		res.Wrong = &wrong
	}
	if r.CPUTime {
		res.CPUMicros = median(t.cpu)
	}
	if r.PerIteration {
		res.Iterations = spreadOf(t.iterations)
	}
	return res
}

// measure returns the times of each timed entrant, and the wrong
// elements on all ranks of each checked one. Ours is the first of both.
func (r *runner) measure(ctx context.Context, s shape, timed, checked []*entrant) (times []timing, wrong []int, err error) {
	if times, err = r.time(ctx, s, timed); err != nil {
		return nil, nil, err
	}
	wrong = make([]int, len(checked))
	for i, e := range checked {
		for check := range r.Checks {
			n, err := r.check(ctx, s, e, i > 0, i*r.Checks+check)
			if err != nil {
				return nil, nil, err
			}
			wrong[i] += n
		}
	}
	return times, wrong, nil
}

// A batch is iterations that are queued back to back.
type batch struct {
	shape shape
	calls int
}

// all runs batches, and returns the time of the last.
func (run side) all(ctx context.Context, batches []batch) (took time.Duration, err error) {
	for i := 0; i < len(batches) && err == nil; i++ {
		took, err = run(ctx, batches[i].shape, batches[i].calls)
	}
	return took, err
}

// turn runs batches on a side after a barrier, and returns the time of the last.
func (r *runner) turn(ctx context.Context, side side, isPeer bool, batches ...batch) (time.Duration, error) {
	var took time.Duration
	run := func() (err error) {
		if r.comm.Device() == nil && r.report.Sharing > 1 {
			moveToCore(r.localRank)
		}
		if took, err = side.all(ctx, batches); err == nil && isPeer && r.PeerComm != nil {
			err = r.PeerComm.Wait(ctx) // A memory knows only of the first communicator's kernels.
		}
		return err
	}
	err := r.barrier(ctx)
	switch {
	case err != nil:
	case isPeer && r.peer != nil:
		err = r.peer.watch(ctx, run)
	case !isPeer && r.cLibrary != nil:
		err = r.cLibrary.watch(ctx, run)
	default:
		err = run()
	}
	if err != nil {
		return 0, err // A peer that is stuck may yet write took.
	}
	return took, nil
}

// check makes one iteration on fresh inputs, and returns its wrong elements on all ranks.
func (r *runner) check(ctx context.Context, s shape, e *entrant, isPeer bool, check int) (int, error) {
	if r.Collective == Barrier {
		return r.checkBarrier(ctx, s, e, isPeer)
	}
	checked := e.checked
	if r.Replays > 0 {
		// No timed call need have been like this one, and a first call cannot be captured.
		if _, err := r.turn(ctx, checked, isPeer, batch{s, 1}); err != nil {
			return 0, err
		}
		checked = r.replayed(checked, 1)
	}
	if err := e.work.prepare(s, check); err != nil {
		return 0, err
	}
	if _, err := r.turn(ctx, checked, isPeer, batch{s, 1}); err != nil {
		return 0, err
	}
	ulps, err := r.tolerance(s, e)
	if err != nil {
		return 0, err
	}
	wrong, err := e.work.verify(s, check, ulps)
	if err != nil {
		return 0, err
	}
	return r.total(ctx, wrong)
}

// total adds up a number from each rank.
func (r *runner) total(ctx context.Context, mine int) (int, error) {
	all, err := r.gather(ctx, mine)
	return sum(all[0]), err
}

// gather returns, for each of this rank's numbers, that of every rank. It does not use what is being measured.
func (r *runner) gather(ctx context.Context, mine ...int) ([][]int, error) {
	var text []byte
	for _, n := range mine {
		text = binary.LittleEndian.AppendUint64(text, uint64(n))
	}
	all := make([][]int, len(mine))
	texts, err := r.comm.Exchange(ctx, text)
	for rank, theirs := range texts {
		if len(theirs) != len(text) {
			return all, fmt.Errorf("rank %d is at another point of the sweep", rank)
		}
		for i := range all {
			all[i] = append(all[i], int(binary.LittleEndian.Uint64(theirs[8*i:])))
		}
	}
	return all, err
}
