//go:build !cgo

package gputest

// Registrations returns -1 for both, since the stand-in driver needs cgo.
func Registrations() (host, io int) { return -1, -1 }
