package channel

import "context"

// A Label says what the next message holds, so that its receiver can check. It
// takes a slot. Only the first 8 bytes of Type are compared.
type Label struct {
	Count int
	Type  string
}

// Announce sends a label.
func (s *Sender) Announce(ctx context.Context, l Label) error {
	return s.impl().Announce(ctx, l.Count, l.Type, nil)
}

// Expect receives a label, and fails the communicator if it is not l.
func (r *Receiver) Expect(ctx context.Context, l Label) error {
	return r.impl().Expect(ctx, l.Count, l.Type, nil)
}
