package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/ibchan/ibchan/internal/nccl"
)

const (
	bestSetting    = "best"
	defaultSetting = "default"
)

// settings names NCCL's algorithms, by nccl.Algorithm.
var settings = []string{nccl.Default: defaultSetting, nccl.Ring: "ring", nccl.PAT: "pat"}

// forcedByVariable names the variable that would override a call's algorithm, if one is set.
func forcedByVariable() string {
	for _, name := range []string{"NCCL_ALGO", "NCCL_PROTO"} {
		if os.Getenv(name) != "" {
			return name
		}
	}
	return ""
}

func (o Options) validatePeerAlgorithm(c *collective) error {
	switch name := o.PeerAlgorithm; {
	case name == "":
	case name != bestSetting && !slices.Contains(settings, name):
		return badOptions("unknown peer algorithm %q: use best, default, ring or pat", name)
	case o.Peer != peerNCCL:
		return badOptions("only the peer %s has a choice of algorithm", peerNCCL)
	case name == bestSetting || name == defaultSetting:
	case c.nccl == nil:
		return badOptions("NCCL's %s is sends and receives, and has no %s algorithm", o.Collective, name)
	case forcedByVariable() != "":
		return badOptions("%s would override the peer algorithm %s: unset it", forcedByVariable(), name)
	}
	return nil
}

// peerSettings lists those that the peer is to run in.
func (o Options) peerSettings() []string {
	switch name := cmp.Or(o.PeerAlgorithm, bestSetting); {
	case o.Peer != peerNCCL:
		return nil
	case name != bestSetting:
		return []string{name}
	case o.collective().nccl == nil || forcedByVariable() != "":
		return []string{defaultSetting}
	}
	return settings
}

// admit returns the peer's entrants that it lets run calls like s, and notes why it refuses
// the others. That takes a call of each.
func (r *runner) admit(ctx context.Context, s shape) (admitted []*entrant, err error) {
	for _, e := range r.theirs {
		if e.setting == "" || e.setting == defaultSetting {
			admitted = append(admitted, e)
			continue
		}
		_, err := r.turn(ctx, e.timed, true, batch{s, 1})
		switch {
		case err == nil:
			admitted = append(admitted, e)
		case !errors.Is(err, nccl.ErrRefused) || len(r.theirs) == 1:
			return nil, fmt.Errorf("the peer's %s: %w", e.setting, err)
		case r.report.PeerRefused == nil:
			r.report.PeerRefused = map[string]string{e.setting: err.Error()}
		default:
			r.report.PeerRefused[e.setting] = err.Error()
		}
	}
	return admitted, nil
}
