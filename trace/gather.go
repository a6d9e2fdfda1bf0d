package trace

import (
	"bytes"
	"context"
	"encoding/gob"
	"fmt"
	"slices"

	"github.com/ibchan/ibchan/internal/fault"
)

// pieceBytes is well within what Exchange takes, since every rank gets a piece from each.
const pieceBytes = 1 << 20

// An Exchanger is the part of an ibchan.Comm that carries recordings.
type Exchanger interface {
	Rank() int
	Exchange(ctx context.Context, mine []byte) ([][]byte, error)
}

// Gather merges the recordings of all ranks of comm, each of which must call it. Rank 0 gets
// the result, and the others nil. Of ranks that share a [Recorder], all but one should give
// an empty recording.
func (r Recording) Gather(ctx context.Context, comm Exchanger) (Recording, error) {
	if ctx == nil || comm == nil {
		return nil, fault.New(fault.ErrInvalid, "trace: there is no context or no communicator")
	}
	var mine bytes.Buffer
	if err := gob.NewEncoder(&mine).Encode(r); err != nil {
		return nil, fmt.Errorf("trace: encode a recording: %w", err)
	}
	var encoded [][]byte // by rank
	for more := true; more; {
		pieces, err := comm.Exchange(ctx, mine.Next(pieceBytes))
		if err != nil {
			return nil, err
		}
		more = slices.ContainsFunc(pieces, func(piece []byte) bool { return len(piece) == pieceBytes })
		if comm.Rank() != 0 {
			continue
		}
		for rank, piece := range pieces {
			if rank == len(encoded) {
				encoded = append(encoded, nil)
			}
			encoded[rank] = append(encoded[rank], piece...)
		}
	}
	var all Recording
	for rank, b := range encoded {
		var theirs Recording
		if err := gob.NewDecoder(bytes.NewReader(b)).Decode(&theirs); err != nil {
			return nil, fmt.Errorf("trace: rank %d sent no recording: %w", rank, err)
		}
		all = append(all, theirs...)
	}
	return all.sorted(), nil
}
