package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/ibchan/ibchan/internal/benchutil/nccl"
)

// A PeerAlgorithm is a setting that NCCL runs in.
type PeerAlgorithm string

// The settings. Ring and PAT have the Simple protocol.
const (
	PeerBest    PeerAlgorithm = "best"    // the fastest of the others at each size
	PeerDefault PeerAlgorithm = "default" // NCCL's own choice
	PeerRing    PeerAlgorithm = "ring"
	PeerPAT     PeerAlgorithm = "pat"
)

// settings names NCCL's algorithms, by nccl.Algorithm.
var settings = []PeerAlgorithm{nccl.Default: PeerDefault, nccl.Ring: PeerRing, nccl.PAT: PeerPAT}

// forcedByVariable names the variable that would override a call's algorithm, if one is set.
func forcedByVariable() string { return firstSet("NCCL_ALGO", "NCCL_PROTO") }

// firstSet returns the first of the variables that has a value, or else "".
func firstSet(names ...string) string {
	for _, name := range names {
		if os.Getenv(name) != "" {
			return name
		}
	}
	return ""
}

func (o Options) validatePeerAlgorithm(c *collective) error {
	switch name := o.PeerAlgorithm; {
	case name == "":
	case name != PeerBest && !slices.Contains(settings, name):
		return badOptions("unknown peer algorithm %q: use best, default, ring or pat", name)
	case o.Peer != NCCL:
		return badOptions("only the peer %s has a choice of algorithm", NCCL)
	case name == PeerBest || name == PeerDefault:
	case c.nccl == 0:
		return badOptions("NCCL's %s is sends and receives, and has no %s algorithm", o.Collective, name)
	case forcedByVariable() != "":
		return badOptions("%s would override the peer algorithm %s: unset it", forcedByVariable(), name)
	}
	return nil
}

// peerSettings lists those that the peer is to run in.
func (o Options) peerSettings() []PeerAlgorithm {
	switch name := cmp.Or(o.PeerAlgorithm, PeerBest); {
	case o.Peer != NCCL:
		return nil
	case name != PeerBest:
		return []PeerAlgorithm{name}
	case o.collective().nccl == 0 || forcedByVariable() != "":
		return []PeerAlgorithm{PeerDefault}
	}
	return settings
}

// admit returns the peer's entrants that it lets run calls like s, and notes why it refuses
// the others. That takes a call of each.
func (r *runner) admit(ctx context.Context, s shape) (admitted []*entrant, err error) {
	for _, e := range r.theirs {
		if e.setting == "" || e.setting == PeerDefault {
			admitted = append(admitted, e)
			continue
		}
		_, err := r.turn(ctx, e.timed, true, batch{s, 1})
		switch {
		case err == nil:
			admitted = append(admitted, e)
		case !errors.Is(err, nccl.ErrRefused) || r.theirs[0].setting == r.theirs[len(r.theirs)-1].setting: // It has no other algorithm.
			return nil, fmt.Errorf("the peer's %s: %w", e.setting, err)
		default:
			r.report.PeerRefused = with(r.report.PeerRefused, e.setting, err.Error())
		}
	}
	return admitted, nil
}
