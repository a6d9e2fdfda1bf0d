package channel

// A Protocol is how a call's data travels between ranks. The zero Protocol states none.
type Protocol uint8

const (
	// Simple copies data through the slots of rings, and a counter follows each slot.
	Simple Protocol = iota + 1
	// LL (low latency) sends packets that carry their own flags, so it needs no fence. On host memory
	// the packet is a call's fingerprint with its data.
	LL
	// ZeroCopy reads and writes registered buffers where they are.
	ZeroCopy
)

// String returns "simple", "ll" or "zero_copy", and "" for any other value.
func (p Protocol) String() string {
	if p > ZeroCopy {
		return ""
	}
	return [...]string{Simple: "simple", LL: "ll", ZeroCopy: "zero_copy"}[p]
}
