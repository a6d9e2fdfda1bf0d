package rdmatest

import (
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/ib/mlx5"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

// The model decodes what the owners of channels write, and Soft-RoCE carries it.
func TestRDMAIBGDAJobOfProcesses(t *testing.T) {
	requireGuest(t)
	for _, c := range jobShapes {
		t.Run(c.name, func(t *testing.T) {
			job := verbsJob(c.ranks, c.nics, c.qps, tireless())
			model := mlx5.NewModel(job.Config.NIC)
			job.Path, job.Config.NIC, job.Processes = ranktest.HostGDAVerbs, model, true
			withAndWithoutLoss(t, func(t *testing.T, _ *loss) {
				ranktest.Run(t, job, func(t *testing.T, r ranktest.Rank) {
					checkJob(t, r, c.nics, c.qps)
					putRounds(t, r, 4, 64) // Its pieces go inline.
					stats := model.Stats()
					require.Zero(t, stats.Violations)
					require.Positive(t, min(stats.Writes, stats.InlineWrites, stats.CompareSwaps), "%+v", stats)
				})
			})
		})
	}
}

const notMLX5 = "it is not an mlx5 device: software plays it"

func TestRDMAIBGDAByNameNeedsMLX5(t *testing.T) {
	requireGuest(t)
	_, err := ibchan.Local(t.Context(), 2, ibchan.Config{Transport: ibchan.IBGDA, Geometry: small, Timeout: time.Minute})
	t.Log(err)
	for _, text := range []string{"ibgda on verbs", "rxe", notMLX5} {
		require.ErrorContains(t, err, text)
	}
}

// The ranks run as different users, between whom there is no nvl.
func TestRDMAIBRCIsTheDefault(t *testing.T) {
	requireGuest(t)
	cfg := ibchan.Config{Geometry: small, Timeout: time.Minute}
	if os.Getenv("IBCHAN_RANK") == "" {
		other := secondRank(t, &cfg)
		other.Path, other.Dir = "/proc/self/exe", "/" // The binary's folder is private.
		other.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		require.NoError(t, other.Start())
		defer func() { require.NoError(t, other.Wait()) }()
	}
	comm, err := ibchan.Connect(t.Context(), cfg)
	require.NoError(t, err)
	defer func() { require.NoError(t, comm.Close()) }()
	ranktest.HostVerbs.Check(t, comm)
	refused := comm.Paths()[0].Refused
	require.Len(t, refused, 1)
	require.Equal(t, "nvl", refused[0].What)
	putRounds(t, ranktest.Rank{Comm: comm}, 2, 4096)
}
