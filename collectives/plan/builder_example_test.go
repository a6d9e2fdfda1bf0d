package plan_test

import (
	"fmt"
	"log"

	"github.com/ibchan/ibchan/collectives/plan"
)

// An allgather that passes each rank's input round a ring.
func ExampleBuilder() {
	const n = 4
	b := plan.NewBuilder(plan.Plan{Name: "my ring", Collective: plan.AllGather, InPlace: true}, n)
	for rank := range n {
		g, next, previous := b.Group(rank), (rank+1)%n, (rank+n-1)%n
		g.Step().Send(next, plan.In(0)).Also(plan.Out(rank))
		for hop := 1; hop < n-1; hop++ {
			g.Step().Forward(next, previous).Also(plan.Out((rank + n - hop) % n))
		}
		g.Step().Recv(plan.Out(next), previous)
	}
	p, err := b.Build()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(plan.Check(p, plan.Options{}).Err())
	// Output: <nil>
}

// A collective of one's own: each rank puts its input in the next rank's output.
func ExampleBuilder_Want() {
	const n = 3
	b := plan.NewBuilder(plan.Plan{Name: "shift", Collective: plan.Custom, Inputs: 1, Outputs: 1}, n)
	for rank := range n {
		next, previous := (rank+1)%n, (rank+n-1)%n
		b.Group(rank).Step().Put(next, 0, plan.In(0)).Signal(next)
		b.Group(rank).Step().Wait(previous)
		b.Want(rank, 0, plan.Origin{Rank: previous})
	}
	p, err := b.Build()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(plan.Check(p, plan.Options{}).Err())
	// Output: <nil>
}

func ExampleBuiltin() {
	p, err := plan.Builtin("broadcast/ring", plan.Job{Ranks: 2})
	if err != nil {
		log.Fatal(err)
	}
	text, err := p.MarshalJSON()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s\n", text)
	// Output:
	// {"version": 1, "name": "broadcast/ring", "collective": "broadcast", "in_place": true, "ranks": [
	//   {"groups": [
	//     [
	//       {"moves": [{"action": "copy", "from": ["in[0]"], "to": ["out[0]", "slot@1"]}]}
	//     ]
	//   ]},
	//   {"groups": [
	//     [
	//       {"moves": [{"action": "copy", "from": ["slot@0"], "to": ["out[0]"]}]}
	//     ]
	//   ]}
	// ]}
}

// Rank 1 passes on its partial result unrounded, so the root's has the bits of one reduction of all three inputs.
func ExamplePlan_wide() {
	b := plan.NewBuilder(plan.Plan{Name: "in order", Collective: plan.ReduceToRoot, Root: 2, Wide: true}, 3)
	b.Group(0).Step().Send(1, plan.In(0))
	b.Group(1).Step().Accumulate(plan.Peer(2), plan.Peer(0), plan.In(0))
	b.Group(2).Step().Reduce(plan.Out(0), plan.Peer(1), plan.In(0))
	p, err := b.Build()
	fmt.Println(err, plan.Check(p, plan.Options{}).Err())
	// Output: <nil> <nil>
}
