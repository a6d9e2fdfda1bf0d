package bench

import "github.com/ibchan/ibchan"

// checkPeerComm refuses a second communicator that cannot share this rank's buffers.
func (r *runner) checkPeerComm() error {
	switch ours, theirs := r.comm, r.PeerComm; {
	case (theirs != nil) != (r.Peer == IBRC):
		return badOptions("PeerComm must be set if the peer is %s, and only then", IBRC)
	case theirs == nil:
	case theirs.Rank() != ours.Rank() || theirs.Size() != ours.Size() || theirs.Device() != ours.Device():
		return badOptions("PeerComm must have the communicator's rank, size and GPU")
	case theirs.Geometry() != ours.Geometry():
		return badOptions("PeerComm must have the communicator's geometry")
	}
	return nil
}

// checkPeerRoute refuses a comparison in which more than the transport differs.
func checkPeerRoute(ours, theirs route) error {
	switch {
	case ours.Transport != string(ibchan.IBGDA):
		return badOptions("the peer %s is for comparing with ibgda, but the transport is %s", IBRC, ours.Transport)
	case theirs.Transport != string(ibchan.IBRC) || theirs.NIC != ours.NIC || theirs.Rings != ours.Rings:
		return badOptions("PeerComm must use ibrc, NIC %s and rings in %s memory, not %s, %s and %s",
			ours.NIC, ours.Rings, theirs.Transport, theirs.NIC, theirs.Rings)
	}
	return nil
}
