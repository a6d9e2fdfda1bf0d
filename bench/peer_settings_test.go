package bench

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/internal/benchutil/nccl"
)

// posing returns an entrant that computes as ours does, and says that a call took micros.
func posing(r *runner, setting PeerAlgorithm, micros func(shape) (int, error)) *entrant {
	return &entrant{
		work: r.ours.work, checked: r.ours.checked, inPlace: true, setting: setting, blocks: "8",
		timed: func(_ context.Context, s shape, n int) (time.Duration, error) {
			took, err := micros(s)
			return time.Duration(n*took) * time.Microsecond, err
		},
	}
}

func TestPeerGetsItsBestSetting(t *testing.T) {
	o := small(ReduceScatter)
	o.Types = []ibchan.DataType{ibchan.Float32, ibchan.Int8}
	report, err := job(t, ibchan.HostMemory, o, func(r *runner) {
		r.tamper = func(r *runner) {
			r.theirs = []*entrant{
				posing(r, "default", func(shape) (int, error) { return 500, nil }),
				posing(r, "ring", func(s shape) (int, error) { return s.bytes, nil }),
				posing(r, "pat", func(s shape) (int, error) {
					if s.typ == ibchan.Int8 {
						return 0, fmt.Errorf("%w: no bytes", nccl.ErrRefused)
					}
					return 200, nil
				}),
			}
			if r.comm.Rank() == 1 {
				spoil(r, r.theirs[2])
			}
		}
	})
	require.ErrorIs(t, err, ErrWrong)
	require.Len(t, report.Rows, 6)
	for i, want := range []struct {
		algo   PeerAlgorithm
		micros float64
		wrong  int
	}{{"ring", 96, 2}, {"pat", 200, 2}, {"pat", 200, 2}, {"ring", 96, 0}, {"default", 500, 0}, {"default", 500, 0}} {
		row := report.Rows[i]
		assert.Equal(t, []any{want.algo, want.micros, want.wrong}, []any{row.PeerAlgo, row.PeerMicros, *row.PeerWrong}, i)
	}
	assert.Equal(t, map[PeerAlgorithm]float64{"default": 500, "ring": 3072, "pat": 200}, report.Rows[1].PeerTimes)
	assert.Equal(t, map[PeerAlgorithm]float64{"default": 500, "ring": 3072}, report.Rows[4].PeerTimes)
	assert.Equal(t, map[PeerAlgorithm]string{"pat": "the algorithm is not available: no bytes"}, report.PeerRefused)
}

func TestOnlyARefusalAmongSeveralSettingsIsPassedOver(t *testing.T) {
	for others, cause := range []error{nccl.ErrRefused, errors.New("out of luck")} {
		report, err := job(t, ibchan.HostMemory, small(AllGather), func(r *runner) {
			r.tamper = func(r *runner) {
				r.theirs = []*entrant{
					posing(r, "pat", func(shape) (int, error) { return 0, cause }),
					posing(r, "default", func(shape) (int, error) { return 1, nil }),
				}[:1+others]
			}
		})
		require.ErrorContains(t, err, "the peer's pat: "+cause.Error())
		assert.Empty(t, report.Rows)
	}
}

func TestPeerSettings(t *testing.T) {
	for _, c := range []struct {
		collective Collective
		peer       Peer
		algorithm  PeerAlgorithm
		variable   string
		want       []PeerAlgorithm
		refusal    string
	}{
		{AllGather, "nccl", "", "", []PeerAlgorithm{"default", "ring", "pat"}, ""},
		{AllReduce, "nccl", "best", "", []PeerAlgorithm{"default", "ring", "pat"}, ""},
		{AllGather, "nccl", "pat", "", []PeerAlgorithm{"pat"}, ""},
		{AllGather, "nccl", "best", "NCCL_ALGO", []PeerAlgorithm{"default"}, ""},
		{AllToAll, "nccl", "", "", []PeerAlgorithm{"default"}, ""},
		{AllGather, "mpi", "", "", nil, ""},
		{AllGather, "nccl", "tree", "", nil, `unknown peer algorithm "tree"`},
		{AllGather, "mpi", "best", "", nil, "only the peer nccl"},
		{AllToAll, "nccl", "ring", "", nil, "has no ring algorithm"},
		{AllGather, "nccl", "ring", "NCCL_PROTO", nil, "NCCL_PROTO would override"},
	} {
		t.Run(fmt.Sprintf("%s/%s/%s/%s", c.collective, c.peer, c.algorithm, c.variable), func(t *testing.T) {
			t.Setenv("NCCL_ALGO", "")
			t.Setenv("NCCL_PROTO", "")
			if c.variable != "" {
				t.Setenv(c.variable, "mine")
			}
			o := small(c.collective)
			o.Peer, o.PeerAlgorithm = c.peer, c.algorithm
			err := o.Validate(2)
			if c.refusal != "" {
				require.ErrorIs(t, err, ErrOptions)
				require.ErrorContains(t, err, c.refusal)
			} else {
				require.NoError(t, err)
				require.Equal(t, c.want, o.peerSettings())
			}
		})
	}
}

// Ranks that greeted each other alike would go on to make different calls of the peer.
func TestRanksCompareTheSettingsThatAVariableLeaves(t *testing.T) {
	comms, err := ibchan.Local(t.Context(), 1, ibchan.Config{})
	require.NoError(t, err)
	defer func() { require.NoError(t, comms[0].Close()) }()
	r := &runner{Options: small(AllGather), comm: comms[0]}
	r.Peer = NCCL
	t.Setenv("NCCL_PROTO", "")
	for value, want := range map[string]string{"": "peer nccl [default ring pat]", "Ring": "peer nccl [default]"} {
		t.Setenv("NCCL_ALGO", value)
		h, err := r.hello()
		require.NoError(t, err)
		assert.Contains(t, h.Options, want)
	}
}
