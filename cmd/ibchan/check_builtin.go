package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/cli/launch"
)

// A subject is a built-in plan to check. The zero value stands for the file.
type subject struct {
	name, label string
	job         plan.Job
}

// builtinList gives each collective's built-in plans a line.
func builtinList() string {
	var collectives []string
	algorithms := map[string][]string{}
	for _, name := range plan.Builtins() {
		collective, algorithm, _ := strings.Cut(name, "/")
		if algorithms[collective] == nil {
			collectives = append(collectives, collective)
		}
		algorithms[collective] = append(algorithms[collective], algorithm)
	}
	for i, c := range collectives {
		collectives[i] = "  " + c + "/" + strings.Join(algorithms[c], "|")
	}
	return strings.Join(collectives, "\n")
}

// builtins lists the plans that --builtin and the flags for its job ask for.
func (c *checker) builtins() (subjects []subject, err error) {
	names := plan.Builtins()
	if c.builtin != "all" {
		if !slices.Contains(names, c.builtin) {
			return nil, fmt.Errorf("there is no built-in plan %q: use all, %s", c.builtin, strings.Join(names, ", "))
		}
		names = []string{c.builtin}
	}
	sizes, err := c.sizes()
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		for _, ranks := range sizes {
			subjects = append(subjects, c.jobs(name, ranks)...)
		}
	}
	return subjects, nil
}

func (c *checker) sizes() ([]int, error) {
	if c.given("hosts") && (c.hosts < 1 || c.hosts > launch.MaxRanks) {
		return nil, fmt.Errorf("--hosts must be from 1 to %d", launch.MaxRanks)
	}
	hosts, sizes := max(c.hosts, 1), []int{c.ranks}
	if !c.given("ranks") {
		sizes = []int{hosts, 2 * hosts, 3 * hosts, 4 * hosts, 7 * hosts, 8 * hosts}
		sizes = slices.DeleteFunc(sizes, func(ranks int) bool { return ranks <= c.root || ranks > 64 })
	}
	switch {
	case len(sizes) == 0:
		return nil, errors.New("no small job has these --hosts and this --root: give --ranks")
	case sizes[0]%hosts != 0:
		return nil, fmt.Errorf("%d hosts cannot share %s evenly", hosts, counted(c.ranks, "rank"))
	case c.root < 0 || c.root >= sizes[0]:
		return nil, fmt.Errorf("--root %d is not one of the ranks", c.root)
	}
	return sizes, nil
}

// jobs varies what a plan depends on, as far as the flags leave that open.
func (c *checker) jobs(name string, ranks int) (subjects []subject) {
	collective, algorithm, _ := strings.Cut(name, "/")
	rooted, roots := plan.Collective(collective).HasRoot(), []int{c.root}
	if rooted && c.builtin == "all" && !c.given("root") {
		roots = slices.Compact([]int{0, ranks / 2, ranks - 1})
	}
	for _, s := range c.layouts(algorithm, ranks) {
		s.name, s.label, s.job.Ranks = name, name+", "+counted(ranks, "rank")+s.label, ranks
		for _, root := range roots {
			variant := s
			if rooted {
				variant.label, variant.job.Root = fmt.Sprint(s.label, ", root ", root), root
			}
			subjects = append(subjects, variant)
		}
	}
	return subjects
}

// layouts returns subjects that have only their hosts, and the words for those.
func (c *checker) layouts(algorithm string, ranks int) (subjects []subject) {
	add := func(detail string, hostOf func(rank int) int) {
		hosts := make([]int, ranks)
		for rank := range hosts {
			hosts[rank] = hostOf(rank)
		}
		if !slices.ContainsFunc(subjects, func(s subject) bool { return slices.Equal(s.job.Hosts, hosts) }) {
			subjects = append(subjects, subject{label: " on " + counted(slices.Max(hosts)+1, "host") + detail, job: plan.Job{Hosts: hosts}})
		}
	}
	inBlocks := func(hosts int) { add("", func(rank int) int { return rank * hosts / ranks }) }

	switch {
	case !slices.Contains([]string{"two_level", "leader", "chain", "hierarchical", "zero_copy", "registered_two_level"}, algorithm):
		return []subject{{}}
	case c.builtin != "all" || c.given("hosts"):
		inBlocks(max(c.hosts, 1))
	default:
		factor := min(2, ranks)
		for ranks%factor != 0 {
			factor++
		}
		inBlocks(1)
		inBlocks(factor)
		inBlocks(ranks)
		add(" in turn", func(rank int) int { return rank % (ranks / factor) })
		if algorithm != "hierarchical" {
			add(" unevenly", func(rank int) int { return min(rank, 1) })
		}
	}
	return subjects
}
