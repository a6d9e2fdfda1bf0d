package gpu

// KeyFor returns the key of an empty source for an NVRTC of the given version and size.
func KeyFor(major, minor int, bytes int64) [32]byte {
	key, _ := new(unit).key(compiler{major: major, minor: minor, bytes: bytes})
	return key
}
