package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/internal/stderr"
)

// A Suite is a sweep for each combination of collectives, roots and algorithms.
type Suite struct {
	// Options are those of every sweep. The fields below, where set, replace Collective, Algorithm and Root.
	Options
	Collectives []Collective
	// Algorithms each run for those of the collectives that have them.
	Algorithms []collectives.Algorithm
	// AllAlgorithms takes Auto and all that a collective has, and leaves out those that cannot run in this job.
	AllAlgorithms bool
	// AllRoots makes each rank the root in turn.
	AllRoots bool
}

// Validate returns an error that wraps [ErrOptions] if s cannot run on the given number of ranks. [RunSuite] calls it too.
func (s Suite) Validate(ranks int) error {
	_, err := s.sweeps(ranks)
	return err
}

func (s Suite) sweeps(ranks int) (all []Options, _ error) {
	if len(s.Collectives) == 0 {
		s.Collectives = []Collective{s.Collective}
	}
	if len(s.Algorithms) == 0 {
		s.Algorithms = []collectives.Algorithm{s.Algorithm}
	}
	paged := slices.ContainsFunc(s.Collectives, func(c Collective) bool { return Options{Collective: c}.paged() })
	hasTokens := slices.ContainsFunc(s.Collectives, func(c Collective) bool { return Options{Collective: c}.model() != nil })
	for _, name := range s.Collectives {
		o := s.Options
		if o.Collective = name; o.collective() == nil {
			return nil, o.Validate(ranks)
		}
		if paged && !o.paged() {
			o.Pages = 0
		}
		if hasTokens && o.model() == nil {
			o.Hidden = 0
		}
		if name != DispatchCombine && slices.Contains(s.Collectives, DispatchCombine) {
			o.Experts, o.TopK = 0, 0
		}
		first, last := o.Root, o.Root
		if s.AllRoots && o.collective().rooted {
			first, last = 0, ranks-1
		}
		for o.Root = first; o.Root <= last; o.Root++ {
			for _, o.Algorithm = range s.algorithmsOf(o.collective()) {
				if err := o.Validate(ranks); err != nil {
					return nil, err
				}
				all = append(all, o)
			}
		}
	}
	for _, a := range s.Algorithms {
		if !s.AllAlgorithms && !slices.ContainsFunc(all, func(o Options) bool { return o.Algorithm == a }) {
			return nil, badOptions("the algorithm %v is for none of %s", a, joined(s.Collectives))
		}
	}
	if s.Parent != nil && (s.AllAlgorithms || s.AllRoots) {
		return nil, badOptions("groups that sweep at once cannot take all algorithms or all roots, which may differ between them")
	}
	if s.Cycles == Forever && len(all) > 1 {
		return nil, errEndless
	}
	return all, nil
}

// algorithmsOf returns those of the suite that c has. If it has none it returns them all, for Validate to refuse.
func (s Suite) algorithmsOf(c *collective) []collectives.Algorithm {
	own := append([]collectives.Algorithm{collectives.Auto}, c.algorithms()...)
	if s.AllAlgorithms {
		return slices.DeleteFunc(own, func(a collectives.Algorithm) bool { return a.NeedsRegistered() && !s.Registered })
	}
	both := slices.DeleteFunc(slices.Clone(s.Algorithms), func(a collectives.Algorithm) bool { return !slices.Contains(own, a) })
	if len(both) == 0 {
		return s.Algorithms
	}
	return both
}

// A session is what the sweeps of a suite share.
type session struct {
	// mpi is nil until MPI has started, which it can do only once.
	mpi *mpiPeer
	// counted has each communicator's counters as the last sweep left them.
	counted map[*ibchan.Comm]Counters
}

// RunSuite measures each sweep as [Run] does, and returns their reports. After [ErrWrong] or [ErrSlow] it goes on, and
// returns those at the end. Any other error ends it, and the reports are those made until then.
func RunSuite(ctx context.Context, comm *ibchan.Comm, s Suite) (reports []*Report, _ error) {
	if err := checkComm(ctx, comm); err != nil {
		return nil, err
	}
	sweeps, err := s.sweeps(comm.Size())
	if err != nil {
		return nil, err
	}
	var shared session
	var errs []error
	for i, o := range sweeps {
		if i > 0 {
			debug.FreeOSMemory() // The last sweep's buffers would count against this one.
		}
		r := &runner{comm: comm, Options: o, session: &shared}
		report, err := r.run(ctx)
		if report != nil {
			reports = append(reports, report)
		}
		if s.AllAlgorithms && o.Algorithm != collectives.Auto && errors.Is(err, ErrOptions) {
			fmt.Fprintf(r.Table, "# %s by %v is left out: %s\n#\n", o.Collective, o.Algorithm, stderr.Printable(err.Error()))
			continue
		}
		if err == nil {
			continue
		}
		if len(sweeps) > 1 {
			err = fmt.Errorf("%s by %v: %w", o.Collective, o.Algorithm, err)
		}
		if errs = append(errs, err); !errors.Is(err, ErrWrong) && !errors.Is(err, ErrSlow) {
			break
		}
	}
	err = errors.Join(errs...)
	if shared.mpi != nil && comm.Err() == nil {
		err = cmp.Or(err, shared.mpi.finalize(ctx))
	}
	return reports, err
}
