package cuda

// A Holder is embedded in a public type that stands for device memory. It adds nothing to that
// type's API, and lets the module's other packages get at the memory with [Held].
type Holder struct{ memory *Memory }

// Hold returns a holder of m.
func Hold(m *Memory) Holder { return Holder{m} }

func (h *Holder) held() *Memory { return h.memory }

// Held returns the memory of a type that embeds a [Holder]. If it has none, the result is closed.
func Held(outer interface{ held() *Memory }) *Memory {
	if m := outer.held(); m != nil {
		return m
	}
	return new(Memory)
}
