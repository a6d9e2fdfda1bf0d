package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/tcp"
	"github.com/ibchan/ibchan/ib/verbs"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/alloc"
	"github.com/ibchan/ibchan/internal/cuda"
	"github.com/ibchan/ibchan/internal/fabric"
)

// These bound the probes of a path that has an alternative, and of one that has none. A fabric that
// drops packets may take minutes to say so.
const fallbackProbeLimit, lastProbeLimit = 20 * time.Second, 10 * time.Minute

// chooseNetwork takes the best kind of NIC that all ranks have and some pair can use, and returns the links that it has made.
// unmapped is the first peers that nvl does not reach. It opens no NIC if this rank can have no use for one.
func (ls *Links) chooseNetwork(ctx context.Context, unmapped []*link) ([]*link, error) {
	var refused []ib.Refusal
	fabrics := ls.cfg.Fabrics
	if ls.cfg.NICTransport == IBGDA {
		fabrics = fabrics[:1] // The others would need the model.
	}
	if ls.cfg.NICTransport == IBGDA && ls.cfg.Device != nil {
		// Its queues are the one resource that a later communicator cannot reuse.
		if err := cuda.LimitBacklog(ctx); err != nil {
			return nil, err
		}
	}
	for ; ; fabrics = fabrics[1:] {
		n := ls.newNetwork(fabrics, refused)
		ls.network = n
		links, err := n.try(ctx, unmapped)
		if err == nil {
			ls.self.Pool = n.pool
			if len(refused) > 0 {
				err = n.reportFallback(ctx, len(unmapped) > 0)
			}
			if err == nil && !n.lastResort && len(n.own.nics) > 0 {
				err = ls.startFallback(ctx, fabrics[1], links)
			}
			return links, err
		}
		if n.lastResort || !isRefused(err) {
			return nil, fmt.Errorf("%s on %s: %w", n.transport, n.fabric.Name(), err)
		}
		ls.network = nil
		if err := errors.Join(n.stop(), alloc.Release(ls.cfg.Device, n)); err != nil {
			return nil, err
		}
		ls.cfg.Logger.Info("not using a path", "path", n.fabric.Name(), "reason", err)
		refused = append(refused, ib.Refusal{What: n.fabric.Name(), Reason: err.Error()})
	}
}

func (n *network) probeLimit() time.Duration {
	if n.lastResort {
		return min(n.ls.self.Timeout, lastProbeLimit) // Both ranks are here, so neither is merely late.
	}
	return fallbackProbeLimit
}

// Fabrics returns the kinds of NIC to try, best first: the named one alone, unless that is nil.
func Fabrics(named ib.Fabric) []ib.Fabric {
	if named != nil {
		return []ib.Fabric{named}
	}
	fabrics := []ib.Fabric{verbs.Fabric{}, tcp.Fabric{}}
	if reason, off := fabric.Disabled(); off {
		fabrics[0] = disabledFabric{reason: reason}
	}
	return fabrics
}

// A disabledFabric takes verbs' turn, so that all ranks try the same sequence.
type disabledFabric struct {
	verbs.Fabric
	reason string
}

func (f disabledFabric) Open(context.Context, ib.Member) ([]ib.NIC, error) {
	return nil, errors.New(f.reason)
}

// try opens the NICs and makes the first links, of which some may be left to the fallback. If the job cannot use this kind
// of NIC, all ranks get a refusedError.
func (n *network) try(ctx context.Context, unmapped []*link) ([]*link, error) {
	ls := n.ls
	var err error
	// A large job keeps its NICs ready for peers that it links later.
	if len(unmapped) > 0 || ls.size() > abi.SmallJob {
		err = n.open(ctx)
	}
	fewest, err := n.agree(ctx, err)
	if err != nil || fewest == 0 {
		return nil, err
	}
	if n.transport == IBGDA {
		if _, err := n.agree(ctx, n.checkDirect(&n.own)); err != nil {
			return nil, err
		}
	}
	// Sockets know no rails, since the kernel routes them.
	if ls.spansHosts() && !ls.OnTCP() {
		if err := n.findRails(ctx); err != nil {
			return nil, err
		}
	}
	links := n.firstLinks(unmapped)
	var unready error
	if len(n.own.nics) > 0 {
		unready = n.start(fewest, ls.cfg.Placement.LocalRanks)
	}
	if unready == nil && len(links) > 0 && !n.unanswered {
		unready = n.reserve(&n.own, len(links))
	}
	if _, err := n.agree(ctx, unready); err != nil {
		return nil, err
	}
	refusal, err := n.tryEach(links, func(l *link) error { return n.link(ctx, l, n.obstacle(l.path.Peer)) })
	if err != nil {
		return nil, err
	}
	if !n.lastResort {
		made, err := Gather(ctx, ls.cfg.Mesh, slices.ContainsFunc(links, (*link).isMade))
		if err != nil || slices.Contains(made, true) {
			return links, err
		}
	}
	_, err = n.agree(ctx, refusal)
	return links, err
}

// firstLinks returns the links that Connect makes through NICs. Between hosts they are only enough to show that each
// rank's NICs work, and all others wait for their first use.
func (n *network) firstLinks(unmapped []*link) (links []*link) {
	ls := n.ls
	if !ls.spansHosts() || ls.size() > abi.SmallJob && ls.Rails() == nil {
		return unmapped
	}
	peers := n.railNeighbours()
	if n.unanswered {
		// Either no two ranks share a rail or the fabric does not work, and links through borrowed ports tell which.
		peers = ls.peersAt(ls.largestHost(), ls.largestHost())
	}
	for _, peer := range peers {
		l := &link{path: Path{Peer: peer}}
		if i := slices.IndexFunc(unmapped, func(tried *link) bool { return tried.path.Peer == peer }); i >= 0 {
			l = unmapped[i] // It says why nvl was refused.
		}
		links = append(links, l)
	}
	return links
}

// tryEach takes a step with several peers, and notes those for which it is refused. It returns one of those refusals.
func (n *network) tryEach(links []*link, step func(*link) error) (refusal, _ error) {
	for i, err := range sideBySide(links, step) {
		if err != nil && !isRefused(err) {
			return nil, err
		}
		n.unreachable[links[i].path.Peer], refusal = err, cmp.Or(refusal, err)
	}
	return refusal, nil
}

// obstacle says why no link through the ranks' own ports is worth trying, if that is known. Both ends know it.
func (n *network) obstacle(peer int) error {
	if err := n.unreachable[peer]; err != nil || n.sharesRail(peer) {
		return err
	}
	rank := n.ls.self.Rank
	return fmt.Errorf("the fabric joins only the NICs of one rail, and rank %d is on rail %d and rank %d on rail %d", rank, n.rails[rank], peer, n.rails[peer])
}

// agree tells all ranks how a step went here. It returns the fewest NICs of any
// rank that has some.
func (n *network) agree(ctx context.Context, cause error) (fewest int, err error) {
	counts, err := poll(ctx, n.ls.cfg.Mesh, len(n.own.nics), cause)
	if cause != nil && isRefused(err) {
		return 0, refusedError{cause}
	}
	for _, nics := range counts {
		if nics > 0 && (fewest == 0 || nics < fewest) {
			fewest = nics
		}
	}
	return fewest, err
}
