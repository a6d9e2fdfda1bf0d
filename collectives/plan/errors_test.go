package plan_test

import (
	"crypto/rand"
	"errors"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/plan"
)

func errOf[T *plan.Plan | []byte](_ T, err error) error { return err }

func TestErrorsHaveAKind(t *testing.T) {
	unspellable := serialPlan(plan.Custom, []plan.Step{doing(plan.Move{Action: 99})})
	for name, err := range map[string]error{
		"a misused builder":  errOf(plan.NewBuilder(plan.Plan{}, 0).Build()),
		"a zero builder":     errOf(new(plan.Builder).Build()),
		"an unknown builtin": errOf(plan.Builtin("none", plan.Job{Ranks: 2})),
		"a bad job":          errOf(plan.Builtin("reduce/tree", plan.Job{Ranks: 2, Root: 2})),
		"too large a job":    errOf(plan.Builtin("reduce/tree", plan.Job{Ranks: 1025})),
		"an endless file":    errOf(plan.Read(rand.Reader)),
		"marshal":            errOf(unspellable.MarshalJSON()),
		"unmarshal":          new(plan.Plan).UnmarshalJSON([]byte(`{"version": 2}`)),
		"no plan":            plan.Draw(io.Discard, nil, nil),
		"an open witness":    plan.Draw(io.Discard, overfullPlan(), &plan.Report{Status: plan.Cycle}),
		"no report":          (*plan.Report)(nil).Err(),
		"a cycle":            plan.Check(overfullPlan(), plan.Options{}).Err(),
	} {
		require.ErrorIs(t, err, plan.ErrInvalid, name)
		require.ErrorIs(t, err, ibchan.ErrInvalid, name)
		require.NotEmpty(t, err.Error(), name)
	}
}

func TestACheckErrorHasItsReport(t *testing.T) {
	report := plan.Check(overfullPlan(), plan.Options{})
	e, ok := errors.AsType[*plan.CheckError](report.Err())
	require.True(t, ok)
	require.Same(t, report, e.Report)
}
