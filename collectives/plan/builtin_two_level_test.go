package plan_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/collectives/plan"
)

// shrunk is what is left of a job of equal hosts when some ranks have gone, numbered in any order.
// Each rank keeps its rail, which every other job shares between two ranks.
func shrunk(random *rand.Rand) plan.Job {
	hosts, perHost, sharers, kept := 1+random.IntN(5), 1+random.IntN(8), 1+random.IntN(2), 0.5+random.Float64()
	var job plan.Job
	for _, i := range random.Perm(hosts * perHost) {
		if job.Ranks == 0 || random.Float64() < kept {
			job.Ranks, job.Hosts, job.Rails = job.Ranks+1, append(job.Hosts, i/perHost), append(job.Rails, i%perHost/sharers)
		}
	}
	job.Root, job.Balance = random.IntN(job.Ranks), random.IntN(2) == 0
	if random.IntN(2) == 0 {
		job.Rails = nil
	}
	return job
}

// hostByHost numbers each host's ranks in a row.
func hostByHost(job plan.Job) plan.Job {
	job.Hosts, job.Rails = slices.Clone(job.Hosts), slices.Clone(job.Rails)
	for rank := range job.Hosts {
		next := rank + slices.Index(job.Hosts[rank:], slices.Min(job.Hosts[rank:]))
		job.Hosts[rank], job.Hosts[next] = job.Hosts[next], job.Hosts[rank]
		if job.Rails != nil {
			job.Rails[rank], job.Rails[next] = job.Rails[next], job.Rails[rank]
		}
	}
	return job
}

func isTwoLevel(name string) bool {
	return strings.HasSuffix(name, "two_level") || strings.HasSuffix(name, "/leader")
}

func isChain(name string) bool { return strings.HasSuffix(name, "/chain") }

// eachTwoLevel calls f with the two-level, leader and chain plans whose names have a part, in many layouts.
func eachTwoLevel(t *testing.T, part string, f func(t *testing.T, p *plan.Plan, job plan.Job)) {
	for _, name := range plan.Builtins() {
		if !strings.Contains(name, part) || !isTwoLevel(name) && !isChain(name) {
			continue
		}
		t.Run(name, func(t *testing.T) {
			random := rand.New(rand.NewPCG(19, 0))
			for i := range 40 {
				job := shrunk(random)
				if isChain(name) && i%2 == 0 {
					job = hostByHost(job)
				}
				p, err := plan.Builtin(name, job)
				require.NoError(t, err)
				if !t.Run(fmt.Sprint(i), func(t *testing.T) { f(t, p, job) }) {
					t.Fatalf("%+v", job)
				}
			}
		})
	}
}

func TestTwoLevelPlansServeAnyLayout(t *testing.T) {
	eachTwoLevel(t, "/", func(t *testing.T, p *plan.Plan, job plan.Job) {
		report := plan.Check(p, plan.Options{Depth: 2})
		require.NoError(t, report.Err())
		require.False(t, report.WholeChunks)
		requirePartsAgree(t, p, job)
	})
}

func TestTwoLevelPlansKeepToRails(t *testing.T) {
	crossings := 0
	eachTwoLevel(t, "/", func(t *testing.T, p *plan.Plan, job plan.Job) {
		hostsOn := make(map[int][]int)
		for rank, rail := range job.Rails {
			hostsOn[rail] = append(hostsOn[rail], job.Hosts[rank])
		}
		distinct := func(hosts []int) int { return len(slices.Compact(slices.Sorted(slices.Values(hosts)))) }
		if !slices.ContainsFunc(job.Rails, func(rail int) bool { return distinct(hostsOn[rail]) == distinct(job.Hosts) }) {
			return
		}
		for rank, r := range p.Ranks {
			for _, peer := range namedPeers(r) {
				if job.Hosts[peer] != job.Hosts[rank] {
					crossings++
					require.Equal(t, job.Rails[rank], job.Rails[peer], "ranks %d and %d", rank, peer)
				}
			}
		}
	})
	require.Positive(t, crossings)
}

func TestTwoLevelWeightsAreThoseOfTheWholePlan(t *testing.T) {
	eachTwoLevel(t, "reduce", requireWeightsAgree)
}

// The sums are named by the hosts of their sources, so the test follows no data.
func TestTwoLevelPlansAddRanksAndThenHosts(t *testing.T) {
	eachTwoLevel(t, "reduce", func(t *testing.T, p *plan.Plan, job plan.Job) {
		if isChain(p.Name) {
			return
		}
		var hosts []int
		ranksOf := make(map[int][]int)
		for rank, host := range job.Hosts {
			if ranksOf[host] = append(ranksOf[host], rank); len(ranksOf[host]) == 1 {
				hosts = append(hosts, host)
			}
		}
		for rank, r := range p.Ranks {
			for _, s := range stepsOf(r) {
				for _, m := range s.Moves {
					var ranks, theirHosts []int
					for _, o := range m.Sources {
						if o.Place < plan.Slot {
							o.Rank = rank
						}
						ranks, theirHosts = append(ranks, o.Rank), append(theirHosts, job.Hosts[o.Rank])
					}
					if m.Action == plan.Reduce && len(hosts) > 1 {
						require.Equal(t, hosts, theirHosts)
					} else if m.Action != plan.Copy {
						require.Equal(t, ranksOf[job.Hosts[rank]], ranks)
					}
				}
			}
		}
	})
}

func TestEveryNICCarriesItsShare(t *testing.T) {
	for _, name := range plan.Builtins() {
		if !strings.HasSuffix(name, "/two_level") && !isChain(name) {
			continue
		}
		jobs := []plan.Job{dealt(8, 2), dealt(8, 4), dealt(32, 4), hostByHost(dealt(32, 4))}
		if name == "reduce_scatter/two_level" {
			jobs = append(jobs, plan.Job{Ranks: 6, Hosts: []int{0, 0, 0, 0, 1, 1}, Balance: true}, plan.Job{Ranks: 15, Hosts: dealt(15, 2).Hosts, Balance: true})
		}
		for _, job := range jobs {
			p, err := plan.Builtin(name, job)
			require.NoError(t, err)
			chunks := make(map[int][]int) // that each rank of a host sends to other hosts
			for rank, r := range p.Ranks {
				sent := 0
				for _, s := range stepsOf(r) {
					_, to := slotParts(s)
					for peer, parts := range to {
						if job.Hosts[peer] != job.Hosts[rank] {
							sent += parts
						}
					}
				}
				chunks[job.Hosts[rank]] = append(chunks[job.Hosts[rank]], sent)
			}
			for _, sent := range chunks {
				spread := slices.Max(sent) - slices.Min(sent)
				require.True(t, spread == 0 || job.Balance && spread == 1 && p.Chunks > 1, "%s on %v: %v", name, job.Hosts, sent)
			}
		}
	}
}
