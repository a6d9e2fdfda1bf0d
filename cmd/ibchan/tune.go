package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/bench"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/env"
)

// A tuner is what the flags of ibchan tune ask for.
type tuner struct {
	benchmark
	search bench.TuneOptions
	plans  []string
	output string
}

func tuneCommand() *cobra.Command {
	t := &tuner{benchmark: benchmark{options: bench.Defaults(""), algo: env.Auto}}
	t.options.MinBytes, t.options.MaxBytes, t.options.StepFactor = 1<<10, 64<<20, 4
	cmd := &cobra.Command{
		Use:   "tune COLLECTIVE -o FILE.json",
		Short: "Find the fastest algorithm or plan at each size, and write a file for IBCHAN_TUNING",
		Long: `Find the fastest algorithm or plan at each size, and write a file for IBCHAN_TUNING.

Run it as the job that is to use the file: on as many ranks and hosts, with the same memory and paths. Each
candidate gets the checked sweep of ibchan bench. A rule is written where one beats auto by more than
repeated sweeps differ, and by 5% at least.

If the file exists, it keeps its rules for other layouts, collectives and kinds of buffer.`,
		Example: `  ibchan tune all_reduce --ranks 8 --plan mine.json -o tuning.json
  ibchan tune all_gather --ranks 8 -b 64K -e 1G -o tuning.json
  IBCHAN_TUNING=tuning.json ibchan run -n 8 ./train`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := t.resolveSearch(args, cmd.Flags().Changed); err != nil {
				return err
			}
			return t.start(cmd.Context(), t.checkOutput, t.tune)
		},
	}
	cmd.SetUsageFunc(usageInSections(map[string]string{
		"output": "The search", "minbytes": "The sweep", "ranks": "Ranks", "transport": "Paths", "channels": geometryHeading,
	}))
	f := cmd.Flags()
	f.StringVarP(&t.output, "output", "o", "", "write the rules to `FILE.json`, or add them to it")
	f.StringArrayVar(&t.plans, "plan", nil, "try the plan in `FILE.json` too; give it once for each plan")
	f.BoolVar(&t.search.PlansOnly, "plans-only", false, "take the fastest plan at each size, even where something built in is faster")
	f.BoolVar(&t.search.AnyOrder, "any-order", false, "try the algorithms that add in another order than auto too, and so give other bits")
	t.addJobFlags(f, "")
	t.addGeometryFlags(f)
	return cmd
}

func (t *tuner) resolveSearch(args []string, given func(flag string) bool) error {
	if t.output == "" {
		return errors.New("name the tuning file to write: -o FILE.json")
	}
	for _, path := range t.plans {
		p, err := readPlanFile(path)
		if err != nil {
			return err
		}
		t.search.Plans = append(t.search.Plans, p)
		if !given("root") {
			t.options.Root = p.Root
		}
	}
	// The candidates are to beat the library's own choice.
	if err := errors.Join(os.Unsetenv(string(env.Tuning)), os.Unsetenv(string(env.Algo)), t.resolve(args, given)); err != nil {
		return err
	}
	if len(t.lists.Collectives) > 1 || t.lists.AllRoots {
		return errors.New("a search is for one collective and one root")
	}
	t.search.Options = t.options
	return t.search.Validate(t.size())
}

// checkOutput finds out before the search whether its file can be added to.
func (t *tuner) checkOutput() error {
	if err := checkOutput("-o", t.output, "json"); err != nil {
		return err
	}
	_, err := t.readOutput()
	return err
}

func (t *tuner) readOutput() ([]collectives.Tuning, error) {
	tunings, err := readFile(t.output, collectives.ReadTunings)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("the file of -o cannot be added to: %w", err)
	}
	return tunings, nil
}

func (t *tuner) tune(ctx context.Context) error {
	if err := t.prepareProcess(); err != nil {
		return err
	}
	comms, err := t.connect(ctx, t.config)
	if err != nil {
		return t.suggestModel(err)
	}
	found, err := onEach(comms, func(_ int, comm *ibchan.Comm) (collectives.Tuning, error) { return bench.Tune(ctx, comm, t.search) })
	t.failure.shared = reachedRank0(comms[0], err)
	if err == nil && t.first() {
		err = t.save(found)
	}
	return closeAll(comms, err)
}

// save replaces the file's rules for the layout, the collective and the kind of buffer that were searched.
func (t *tuner) save(found collectives.Tuning) error {
	tunings, err := t.readOutput()
	if err != nil {
		return err
	}
	searched := func(r collectives.Rule) bool {
		return r.Collective == plan.Collective(t.options.Collective) && r.Registered == t.options.Registered
	}
	var others []collectives.Tuning
	all := collectives.Tuning{Layout: found.Layout}
	for _, old := range tunings {
		if old.Layout.Equal(found.Layout) {
			all.Rules = append(all.Rules, slices.DeleteFunc(old.Rules, searched)...)
		} else {
			others = append(others, old)
		}
	}
	all.Rules = append(all.Rules, found.Rules...)
	if err := replace(t.output, func(w io.Writer) error { return collectives.WriteTunings(w, append(others, all)...) }); err != nil {
		return err
	}
	_, err = fmt.Printf("%s has %s for %s of %v\n", t.output, counted(len(found.Rules), "rule"), t.options.Collective, found.Layout)
	return err
}
