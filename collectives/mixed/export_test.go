package mixed

func Philox(key uint64, a, b, c, d uint32) [4]uint32 {
	a, b, c, d = philox(key, a, b, c, d)
	return [4]uint32{a, b, c, d}
}
