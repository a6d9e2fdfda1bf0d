package endpoint

import (
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/fault"
)

// FailLength fails the communicator because a message has other bytes than this rank expects. It blames
// the message's source, for which r's peer may only be a relay.
func (r *Receiver) FailLength(source int, mine, theirs uint64) error {
	a, b := abi.Fingerprint{Count: mine}, abi.Fingerprint{Count: theirs}
	copy(a.Type[:], abi.BytesType)
	b.Type = a.Type
	return r.fail("recv", fault.Mismatch(r.set.self.Rank, source, &a, &b))
}
