package collectives

import (
	"slices"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/reduce"
)

// WithKernels returns a new GPU group that runs float32 with other images.
func WithKernels(comm *ibchan.Comm, direct, executor, ll []byte) (*Group, error) {
	g, err := New(comm)
	if err != nil {
		return nil, err
	}
	l, e := loader{comm: comm}, g.gpu
	l.loadType(e, 0, direct, executor, ll)
	l.loadType(e, ibchan.Float32, direct, executor, ll)
	return g, l.err
}

// Streamed lists the targets that a program on host memory streams tiles of n bytes to.
func (p *Program) Streamed(dst ibchan.Buffer, inPlace bool, n int) (targets []plan.Operand) {
	r := hostRun{hostExecutor: &hostExecutor{outputStores: reduce.ForOutput(dst.Len(), 0)}, call: &call{program: p, inPlace: inPlace}}
	for _, s := range slices.Concat(p.groups...) {
		for _, m := range s.moves {
			for i, o := range m.targets {
				if r.stores(&m, i, n) == reduce.Streamed {
					targets = append(targets, o.Operand)
				}
			}
		}
	}
	return targets
}

// WithOneTransferKernel takes a kernel from a GPU group, so that the calls which need that one fail.
func (g *Group) WithOneTransferKernel(mapped bool) (restore func()) {
	taken := &g.gpu.transferMapped
	if mapped {
		taken = &g.gpu.transfer
	}
	kernel := *taken
	*taken = nil
	return func() { *taken = kernel }
}

// ReadFromPeers returns how many bytes a group on host memory has received by single copies.
func (g *Group) ReadFromPeers() uint64 { return g.host.peerLoans.Received }

// FanoutsOf returns, by the rank whose ring it is, the step in which a rank uses a fanout ring.
func FanoutsOf(p *plan.Plan, rank int) map[int]plan.Ref { return fanoutsOf(p, rank) }
