package ranktest

import (
	"runtime"
	"testing"

	"github.com/ibchan/ibchan/internal/reduce"
)

// FlushingDenormals calls f on a thread that has flush-to-zero on, as a library built with -ffast-math leaves it.
func FlushingDenormals(t *testing.T, f func()) {
	t.Helper()
	mode, known := map[string]reduce.FloatMode{"amd64": 0x9fc0, "arm64": 1 << 24}[runtime.GOARCH]
	if !known {
		t.Skip("needs amd64 or arm64")
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // The thread ends with the goroutine, and its mode with it.
		reduce.UseDefaultMode()
		mode.Restore()
		f()
	}()
	<-done
}
