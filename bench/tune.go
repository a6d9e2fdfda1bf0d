package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/bytesize"
	"github.com/ibchan/ibchan/internal/stderr"
)

// TuneOptions describe a search for the fastest way to run a collective at each size.
type TuneOptions struct {
	// Options are those of each candidate's sweep, and have no Algorithm, Plan or Peer. A size's time is the sum over
	// the types and operators. Table gets the candidates' times.
	Options
	// Plans are candidates beside the built-in algorithms.
	Plans []*plan.Plan
	// PlansOnly takes the fastest of Plans at each size, even where something built in is faster.
	PlansOnly bool
	// AnyOrder admits the built-in algorithms that add in another order than [collectives.Auto], and so give other bits.
	AnyOrder bool
}

const (
	// Each candidate is swept firstPasses times, and those that may be taken go on to tunePasses.
	firstPasses, tunePasses = 2, 5
	// leastGain is by how much a candidate must beat Auto even on a quiet host.
	leastGain = 1.05
)

// A candidate is an algorithm or a plan, and what it has measured by size.
type candidate struct {
	rule collectives.Rule
	// micros has the times of all passes at each size, in ascending order.
	micros [][]float64
	// ran names the algorithm, which for Auto varies.
	ran []string
}

func (c *candidate) best(size int) float64 { return c.micros[size][0] }

// worst leaves out the slowest pass, so that one disturbance does not decide.
func (c *candidate) worst(size int) float64 { return c.micros[size][len(c.micros[size])-2] }

// noise is the factor by which the passes differ.
func (c *candidate) noise(size int) float64 { return c.worst(size) / c.best(size) }

// mayBeat reports whether the candidate's best time is enough below Auto's at any size.
func (c *candidate) mayBeat(auto *candidate) bool {
	for i := range c.micros {
		if c.ran[i] != auto.ran[i] && c.best(i)*leastGain < auto.best(i) {
			return true
		}
	}
	return false
}

// beats reports whether the gap between the times of the candidate and of Auto is wider than the noise of either.
func (c *candidate) beats(auto *candidate, size int) bool {
	return len(c.micros[size]) == tunePasses && c.worst(size)*max(leastGain, c.noise(size), auto.noise(size)) < auto.best(size)
}

func (c *candidate) String() string {
	if c.rule.Plan != nil {
		return stderr.Printable(fmt.Sprintf("plan %.40q", c.rule.Plan.Name))
	}
	return c.rule.Algorithm.String()
}

// Validate returns an error that wraps [ErrOptions] if o cannot run on the given number of ranks. [Tune] calls it too.
func (o TuneOptions) Validate(ranks int) error {
	if err := o.Options.Validate(ranks); err != nil {
		return err
	}
	switch {
	case o.Collective == Barrier:
		return badOptions("a search is over sizes, and a barrier has none")
	case o.Cycles == Forever:
		return badOptions("a search cannot have cycles without end")
	case collectives.Algorithms(plan.Collective(o.Collective)) == nil:
		return badOptions("%s cannot be tuned, since no rule serves it", o.Collective)
	case o.Algorithm != collectives.Auto || o.Plan != nil || o.Peer != "":
		return badOptions("a search takes no algorithm, single plan or peer")
	case o.CLibrary != "":
		return badOptions("the C library takes no algorithm, so it cannot be tuned")
	case o.Wire != 0:
		return badOptions("calls with --wire cannot be tuned, since no rule serves them")
	case o.PlansOnly && len(o.Plans) == 0:
		return badOptions("only plans are to be tried, and there are none")
	case slices.Contains(o.Plans, nil):
		return badOptions("a plan is nil")
	}
	for _, p := range o.Plans {
		sweep := o.Options
		sweep.Plan = p
		if err := sweep.Validate(ranks); err != nil {
			return err
		}
		if err := o.rule(collectives.Auto, p).Validate(); err != nil {
			return badOptions("%w", err)
		}
	}
	return nil
}

func (o TuneOptions) rule(a collectives.Algorithm, p *plan.Plan) collectives.Rule {
	return collectives.Rule{Collective: plan.Collective(o.Collective), Registered: o.Registered, Algorithm: a, Plan: p}
}

// candidates lists Auto first.
func (o TuneOptions) candidates(layout collectives.Layout) []*candidate {
	all := []*candidate{{rule: o.rule(collectives.Auto, nil)}}
	for _, a := range o.collective().algorithms() {
		if !o.PlansOnly && (o.Registered || !a.NeedsRegistered()) && (o.AnyOrder || !o.collective().reduces || layout.KeepsOrder(a)) {
			all = append(all, &candidate{rule: o.rule(a, nil)})
		}
	}
	for _, p := range o.Plans {
		all = append(all, &candidate{rule: o.rule(collectives.Auto, p)})
	}
	return all
}

// Tune sweeps each candidate as [Run] does, and returns rules for the sizes at which one beats Auto by more than repeated
// sweeps differ, and by 5% at least. A rule reaches halfway to the next size, and never beyond the sweep. Every rank of comm calls it, and all get the same rules.
//
// The communicator should have no tuning file, whose rules would stand in for Auto.
func Tune(ctx context.Context, comm *ibchan.Comm, o TuneOptions) (collectives.Tuning, error) {
	tuning := collectives.Tuning{Layout: collectives.LayoutOf(comm)}
	if err := checkComm(ctx, comm); err != nil {
		return tuning, err
	}
	if err := o.Validate(comm.Size()); err != nil {
		return tuning, err
	}
	sizes, all := o.withDefaults().sizes(), o.candidates(tuning.Layout)
	all, refused, err := measure(all, func(c *candidate) error { return c.sweep(ctx, comm, o.Options, len(sizes)) })
	if err != nil {
		return tuning, err
	}
	winners := winnersOf(all, o.PlansOnly)
	tuning.Rules = rulesOf(sizes, winners)
	if o.Table == nil || comm.Rank() != 0 {
		return tuning, nil
	}
	return tuning, printCandidates(o.Table, sizes, all, winners, refused)
}

// measure sweeps the candidates in turn, so that a slow spell of the host does not fall on one alone. It returns those that
// can run, and why the others cannot.
func measure(all []*candidate, sweep func(*candidate) error) (_ []*candidate, refused []string, _ error) {
	due := all
	for pass := range tunePasses {
		if pass == firstPasses {
			due = slices.DeleteFunc(due, func(c *candidate) bool { return c != all[0] && !c.mayBeat(all[0]) })
		}
		if pass >= firstPasses && len(due) == 1 {
			break
		}
		var able []*candidate
		for _, c := range due {
			switch err := sweep(c); {
			case errors.Is(err, ErrOptions) && c.rule.Algorithm != collectives.Auto:
				refused = append(refused, fmt.Sprintf("%v cannot run: %v", c, err))
				all = slices.DeleteFunc(slices.Clone(all), func(other *candidate) bool { return other == c })
			case err != nil:
				return nil, nil, fmt.Errorf("%v: %w", c, err)
			default:
				able = append(able, c)
			}
		}
		due = able
	}
	return all, refused, nil
}

// sweep adds a pass to the candidate's times.
func (c *candidate) sweep(ctx context.Context, comm *ibchan.Comm, o Options, sizes int) error {
	o.Algorithm, o.Plan, o.Table = c.rule.Algorithm, c.rule.Plan, nil
	report, err := Run(ctx, comm, o)
	if err != nil {
		return err
	}
	if c.micros == nil {
		c.micros, c.ran = make([][]float64, sizes), make([]string, sizes)
	}
	sums := make([]float64, sizes)
	for i, row := range report.Rows {
		sums[i%sizes], c.ran[i%sizes] = sums[i%sizes]+row.Micros, row.Algo
	}
	c.add(sums)
	return nil
}

func (c *candidate) add(pass []float64) {
	for i, micros := range pass {
		c.micros[i] = append(c.micros[i], micros)
		slices.Sort(c.micros[i])
	}
}

// winnersOf returns the candidate to take at each size, or nil for Auto, which is the first of all.
func winnersOf(all []*candidate, evenIfSlower bool) []*candidate {
	auto := all[0]
	winners := make([]*candidate, len(auto.micros))
	for i := range winners {
		least := math.Inf(1)
		for _, c := range all[1:] {
			if c.best(i) < least && c.ran[i] != auto.ran[i] && (evenIfSlower || c.beats(auto, i)) {
				winners[i], least = c, c.best(i)
			}
		}
	}
	return winners
}

// rulesOf has a rule for each run of sizes with one winner. Two runs meet at the geometric mean of their sizes.
func rulesOf(sizes []int, winners []*candidate) (rules []collectives.Rule) {
	first := sizes[0]
	for i, c := range winners {
		last := sizes[i]
		if i+1 < len(sizes) {
			if winners[i+1] == c {
				continue
			}
			last = min(max(int(math.Sqrt(float64(last)*float64(sizes[i+1]))), last), sizes[i+1]-1)
		}
		if c != nil && last > 0 { // A last size of zero would mean no limit.
			rule := c.rule
			rule.MinBytes, rule.MaxBytes = first, last
			rules = append(rules, rule)
		}
		first = last + 1
	}
	return rules
}

func printCandidates(w io.Writer, sizes []int, all, winners []*candidate, refused []string) error {
	var text strings.Builder
	text.WriteString("µs a call\t")
	for _, c := range all {
		fmt.Fprintf(&text, "%v\t", c)
	}
	text.WriteString("taken\t\n")
	for i, size := range sizes {
		fmt.Fprintf(&text, "%s\t", bytesize.Format(size))
		for _, c := range all {
			fmt.Fprintf(&text, "%.1f\t", c.best(i))
		}
		if winners[i] == nil {
			fmt.Fprintf(&text, "%v (%s)\t\n", collectives.Auto, all[0].ran[i])
		} else {
			fmt.Fprintf(&text, "%v\t\n", winners[i])
		}
	}
	for _, line := range refused {
		fmt.Fprintln(&text, line)
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', tabwriter.AlignRight)
	_, err := io.WriteString(table, text.String())
	return errors.Join(err, table.Flush())
}
