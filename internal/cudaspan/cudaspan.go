// Package cudaspan gives the packages above gpu the driver's view of a span.
package cudaspan

import (
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/cuda"
)

// Of returns the same memory as s.
func Of(s gpu.Span) cuda.Span {
	return cuda.Span{Device: (*cuda.Device)(s.Device), Ptr: cuda.Ptr(s.Ptr), Len: s.Len}
}
