package bench

import (
	"context"

	"github.com/ibchan/ibchan"
)

// countsNICs reports whether the communicator's counters see traffic of the sweep's through a NIC.
func (r *runner) countsNICs() bool { return r.report.NIC != "none" && !r.paged() && r.CLibrary == "" }

// nicBytes makes one more call, and returns the bytes that all ranks sent through NICs for it.
// It returns nil if the job uses no NIC.
func (r *runner) nicBytes(ctx context.Context, s shape) (*int, error) {
	if !r.countsNICs() {
		return nil, nil //nolint:nilnil // The report then has no such field.
	}
	before, err := sentThroughNICs(r.comm)
	if err != nil {
		return nil, err
	}
	if _, err := r.turn(ctx, r.ours.timed, false, batch{s.alone(), 1}); err != nil {
		return nil, err
	}
	after, err := sentThroughNICs(r.comm)
	if err != nil {
		return nil, err
	}
	total, err := r.total(ctx, int(after-before))
	return &total, err
}

// sentThroughNICs sums the counters of the links that go through a NIC.
func sentThroughNICs(comm *ibchan.Comm) (bytes uint64, err error) {
	byNIC := make([]bool, comm.Size())
	for _, p := range comm.Paths() {
		byNIC[p.Peer] = p.Transport != ibchan.NVL
	}
	counters, err := comm.Counters()
	for _, c := range counters.Channels {
		if byNIC[c.Peer] {
			bytes += c.Bytes
		}
	}
	return bytes, err
}
