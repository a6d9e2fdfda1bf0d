package bench

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
)

func TestRulesGoWhereACandidateBeatsAuto(t *testing.T) {
	measured := func(a collectives.Algorithm, micros ...float64) *candidate {
		c := &candidate{rule: collectives.Rule{Algorithm: a}}
		for _, us := range micros {
			c.micros, c.ran = append(c.micros, slices.Repeat([]float64{us}, tunePasses)), append(c.ran, a.String())
		}
		return c
	}
	sizes := []int{100, 400, 1600, 6400, 25600, 102400}
	auto := measured(collectives.Direct, 100, 100, 100, 100, 100, 100)
	all := []*candidate{
		auto,
		measured(collectives.Direct, 50, 50, 50, 50, 50, 50), // It is what Auto ran, so this is noise.
		measured(collectives.Ring, 90, 90, 90, 96, 200, 94),
		measured(collectives.PAT, 91, 200, 80, 99, 300, 300),
	}
	require.Equal(t, []collectives.Rule{
		{MinBytes: 100, MaxBytes: 800, Algorithm: collectives.Ring},
		{MinBytes: 801, MaxBytes: 3200, Algorithm: collectives.PAT},
		{MinBytes: 51201, MaxBytes: 102400, Algorithm: collectives.Ring},
	}, rulesOf(sizes, winnersOf(all, false)))
	require.Equal(t, []collectives.Rule{{MinBytes: 100, MaxBytes: 102400, Algorithm: collectives.Ring}},
		rulesOf(sizes, winnersOf([]*candidate{auto, all[2]}, true)))
	require.Empty(t, rulesOf([]int{0, 1}, []*candidate{all[2], nil}))
}

func TestNoiseMakesNoRule(t *testing.T) {
	const sizes = 100
	random := rand.New(rand.NewPCG(1, 1))
	// Sweeps differ by up to 25%, and one in twenty is disturbed.
	taken := func(ringMicros float64) (n int) {
		var all []*candidate
		for _, a := range []collectives.Algorithm{collectives.Auto, collectives.Ring} {
			all = append(all, &candidate{collectives.Rule{Algorithm: a}, make([][]float64, sizes), slices.Repeat([]string{a.String()}, sizes)})
		}
		all, _, err := measure(all, func(c *candidate) error {
			pass := slices.Repeat([]float64{100}, sizes)
			for i := range pass {
				if c.rule.Algorithm == collectives.Ring {
					pass[i] = ringMicros
				}
				pass[i] *= 1 + random.Float64()/4
				if random.IntN(20) == 0 {
					pass[i] *= 3
				}
			}
			c.add(pass)
			return nil
		})
		require.NoError(t, err)
		return len(slices.DeleteFunc(winnersOf(all, false), func(c *candidate) bool { return c == nil }))
	}
	require.Zero(t, taken(100))
	require.Greater(t, taken(60), sizes*9/10)
}

func TestCandidatesKeepTheOrderOfAddition(t *testing.T) {
	names := func(o TuneOptions, hosts ...int) (names []string) {
		for _, c := range o.candidates(collectives.Layout{Hosts: hosts}) {
			names = append(names, c.String())
		}
		return names
	}
	o := TuneOptions{Options: Options{Collective: ReduceScatter}}
	require.Equal(t, []string{"auto", "direct", "chain", "bruck", "two_level", "leader"}, names(o, 0, 0, 0))
	require.Equal(t, []string{"auto", "two_level", "leader"}, names(o, 0, 0, 1))
	o.AnyOrder = true
	require.Contains(t, names(o, 0, 0, 1), "ring")
	o.PlansOnly, o.Plans = true, []*plan.Plan{{Name: "mine"}}
	require.Equal(t, []string{"auto", `plan "mine"`}, names(o, 0, 0, 1))
}
