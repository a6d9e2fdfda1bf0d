package plan

// In is a chunk of the rank's input.
func In(chunk int) Operand { return Operand{Place: Input, Chunk: chunk} }

// Out is a chunk of the rank's output.
func Out(chunk int) Operand { return Operand{Place: Output, Chunk: chunk} }

// Peer is the next slot from a rank as a source, and to it as a target.
func Peer(rank int) Operand { return Operand{Place: Slot, Rank: rank} }

// PeerIn is a chunk of another rank's input.
func PeerIn(rank, chunk int) Operand { return Operand{Place: PeerInput, Rank: rank, Chunk: chunk} }

// PeerOut is a chunk of another rank's output.
func PeerOut(rank, chunk int) Operand { return Operand{Place: PeerOutput, Rank: rank, Chunk: chunk} }
