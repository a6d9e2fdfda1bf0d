package transport

import (
	"errors"
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/alloc"
	"github.com/ibchan/ibchan/internal/bootstrap"
	"github.com/ibchan/ibchan/internal/endpoint"
	"github.com/ibchan/ibchan/internal/fault"
)

// joinPair returns the control links of two ranks on loopback.
func joinPair(t *testing.T) (meshes [2]*bootstrap.Mesh) {
	secret := []byte("a test's secret")
	addr, err := bootstrap.StartRendezvous("=lo", secret)
	require.NoError(t, err)
	var ranks errgroup.Group
	for rank := range meshes {
		ranks.Go(func() (err error) {
			meshes[rank], err = bootstrap.Join(t.Context(), bootstrap.Config{Rank: rank, Size: 2, Addr: addr, Rendezvous: true, Secret: secret})
			return err
		})
	}
	require.NoError(t, ranks.Wait())
	return meshes
}

// quiet is a handler of failures that has nobody to tell.
type quiet struct{}

func (quiet) Examine(err *fault.Error) *fault.Error { return err }
func (quiet) Announce(*fault.Error)                 {}
func (quiet) Halt()                                 {}

func TestBestAllowedPathCarriesAMessage(t *testing.T) {
	for want, hosts := range map[string][2]string{NVL: {"a", "a"}, IBRC: {"a", "b"}} {
		t.Run(want, func(t *testing.T) {
			ctx, nics := t.Context(), sim.New(sim.Config{})
			var links [2]Links
			var ranks errgroup.Group
			for rank, mesh := range joinPair(t) {
				ls, memory := &links[rank], new(alloc.Closers)
				ls.Init(&endpoint.Rank{
					Rank: rank, Timeout: time.Minute, Word: fault.NewWord(2, quiet{}), Links: make([]atomic.Pointer[endpoint.Link], 2),
					Geometry: endpoint.Geometry{Channels: 1, Depth: 2, QueueDepth: 4, SlotBytes: 16},
				})
				t.Cleanup(func() { require.NoError(t, errors.Join(mesh.Close(), ls.Stop(), memory.Close())) })
				roster := Roster{NewMember(hosts[0]), NewMember(hosts[1])}
				ranks.Go(func() error {
					return ls.Connect(ctx, Config{
						Mesh: mesh, Roster: roster, Placement: *roster.Placement(rank), QPsPerConnection: 1,
						Shape:  abi.Shape{Channels: 1, ChannelBytes: 32, Depth: 2, Lanes: 1, VCs: abi.VCs},
						UseNVL: true, NICTransport: IBRC, Fabrics: Fabrics(nics),
						Memory: memory, EndPhase: func(string) {}, Logger: slog.New(slog.DiscardHandler),
					})
				})
			}
			require.NoError(t, ranks.Wait())
			require.Equal(t, want, links[0].Paths()[0].Transport)
			require.Equal(t, want == IBRC, nics.Stats().QPs > 0)

			to, err := endpoint.NewSet(links[0].self).Sender(abi.VCUser, 1, 0)
			require.NoError(t, err)
			from, err := endpoint.NewSet(links[1].self).Receiver(abi.VCUser, 0, 0)
			require.NoError(t, err)
			const message = "this takes two slots"
			got := make([]byte, len(message))
			require.NoError(t, errors.Join(to.Send(ctx, []byte(message)), from.Recv(ctx, got)))
			require.Equal(t, message, string(got))
		})
	}
}

func TestRanksThatMapEachOtherShareAHost(t *testing.T) {
	roster := Roster{{Host: "a"}, {Host: "b"}, {Host: "c"}, {Host: "d"}, {Host: "b"}, {Host: "e"}}
	require.Equal(t, []int{0, 1, 2, 3, 1, 4}, roster.Hosts(nil))
	require.Equal(t, []int{0, 0, 1, 0, 0, 1}, roster.Hosts([][]int{{3}, nil, {5}, {0, 4}, {3}, {2, -1, 6}}))
}
