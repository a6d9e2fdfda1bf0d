package faulttest

import (
	"fmt"
	"testing"
	"time"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

func TestCallsThatDifferFailEveryProcess(t *testing.T) {
	t.Parallel()
	type trial = ranktest.Trial
	allReduce := func(count int) trial {
		return trial{Collective: plan.AllReduce, Op: oracle.Sum, Type: oracle.Float32, Count: count}
	}
	with := func(t trial, change func(*trial)) trial {
		change(&t)
		return t
	}
	usual, broadcast := allReduce(999), trial{Collective: plan.Broadcast, Type: oracle.Float32, Count: 999, Root: 1}
	cases := []struct {
		odd, others trial
		// The field, and its value on rank 0 and on the others.
		field, ours, theirs string
	}{
		{allReduce(9), allReduce(400_000), "plan", `"one_shot"`, `"two_shot"`},
		{with(broadcast, func(t *trial) { t.Root = 0 }), broadcast, "root", "0", "1"},
		{allReduce(409600), allReduce(409598), "count", "409600", "409598"},
		{allReduce(0), allReduce(1), "count", "0", "1"},
		{allReduce(400_000), allReduce(9), "count", "400000", "9"},
		{with(usual, func(t *trial) { t.Type = oracle.Int32 }), usual, "type", `"int32"`, `"float32"`},
		{with(usual, func(t *trial) { t.Op = oracle.Max }), usual, "operator", `"max"`, `"sum"`},
		{trial{Type: oracle.Float32, Count: 999}, usual, "collective", `"all_gather"`, `"all_reduce"`},
	}
	eachPath(t, func(t *testing.T, path ranktest.Path) {
		j := spawnJob(t, path, 3)
		for _, c := range cases {
			j.connect(Order{})
			began := time.Now()
			method := "Call"
			if c.field == "root" && path.NIC != "" {
				method = "CallAndBarrier" // Both roots only send.
			}
			running := append(j.without(0).start(method, Order{Trial: c.others}), j.ranks[0].start(method, Order{Trial: c.odd}))
			running.fail(began, ibchan.ErrMismatch, fmt.Sprintf(
				`call 2 differs between ranks: (.*; )?%s is (%[2]s on rank 0 and %[3]s on rank [12]|%[3]s on rank [12] and %[2]s on rank 0)`,
				c.field, c.ours, c.theirs))
			j.start("Close", Order{}).succeed()
		}
	})
}
