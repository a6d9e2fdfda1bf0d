package oracle

// A Call is one collective call of a whole job, on inputs that follow from a seed.
type Call struct {
	// Collective is reduce_scatter, all_gather, all_reduce, broadcast, reduce, gather,
	// scatter or alltoall. Any other has no buffers.
	Collective string
	Type       Type
	Op         Op
	Root       int
	// Counts has the elements in each rank's shard. They may differ only for
	// reduce_scatter and all_gather.
	Counts []int
	// AnyOrder asks for inputs from [Exact] and not from [Random].
	AnyOrder bool
	Seed     uint64
}

// Input returns a rank's source, and whether it has one.
func (c Call) Input(rank int) (src []byte, ok bool) {
	switch c.Collective {
	case "reduce_scatter", "alltoall":
		return c.join(func(i int) []byte { return c.shard(rank, i) }), true
	case "scatter":
		return onlyIf(rank == c.Root, func() []byte { return c.join(func(i int) []byte { return c.shard(rank, i) }) })
	case "all_gather", "gather", "all_reduce", "reduce":
		return c.shard(rank, rank), true
	case "broadcast":
		return onlyIf(rank == c.Root, func() []byte { return c.shard(rank, rank) })
	}
	return nil, false
}

// Output returns what a rank's destination must come to hold, and whether it has one.
func (c Call) Output(rank int) (dst []byte, ok bool) {
	own := func(i int) []byte { return c.shard(i, i) }
	meant := func(i int) []byte { return c.shard(i, rank) }
	switch c.Collective {
	case "reduce_scatter":
		return c.reduce(meant), true
	case "alltoall":
		return c.join(meant), true
	case "scatter":
		return meant(c.Root), true
	case "broadcast":
		return own(c.Root), true
	case "all_gather", "gather":
		return onlyIf(rank == c.Root || c.Collective == "all_gather", func() []byte { return c.join(own) })
	case "all_reduce", "reduce":
		return onlyIf(rank == c.Root || c.Collective == "all_reduce", func() []byte { return c.reduce(own) })
	}
	return nil, false
}

// shard returns the elements that one rank holds for another.
func (c Call) shard(from, to int) []byte {
	seed := c.Seed<<20 | uint64(from)<<10 | uint64(to)
	if c.AnyOrder && c.Op != "" {
		return Exact(c.Type, c.Op, c.Counts[to], seed)
	}
	return Random(c.Type, c.Counts[to], seed)
}

func (c Call) join(of func(rank int) []byte) (all []byte) {
	for rank := range c.Counts {
		all = append(all, of(rank)...)
	}
	return all
}

func (c Call) reduce(of func(rank int) []byte) []byte {
	sources := make([][]byte, len(c.Counts))
	for rank := range sources {
		sources[rank] = of(rank)
	}
	return Reduce(c.Type, c.Op, sources...)
}

func onlyIf(has bool, buffer func() []byte) ([]byte, bool) {
	if !has {
		return nil, false
	}
	return buffer(), true
}
