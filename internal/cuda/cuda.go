// Package cuda calls the CUDA driver, which it opens at run time.
//
// Package gpu is the public part of it, and documents and tests what the two share. Its types are defined
// over these, so (*cuda.Device)(d) gives the rest, which only ibchan's own layers need: events that chain
// launches, exported memory, mappings of foreign pages, multicast and flushes.
package cuda

import "fmt"

// A Ptr is a device address.
type Ptr uint64

// A driverError is a gpu.Error.
type driverError struct {
	call, name, text string
	code             int
}

func (e *driverError) Call() string { return e.call }
func (e *driverError) Code() int    { return e.code }
func (e *driverError) Name() string { return e.name }

func (e *driverError) Error() string {
	if e.name == "" {
		return fmt.Sprintf("%s: CUDA error %d", e.call, e.code)
	}
	return fmt.Sprintf("%s: %s (%s, %d)", e.call, e.text, e.name, e.code)
}
