package bench

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

var progressEvery = 5 * time.Second

// showProgress prints from a goroutine of its own. status hands it a whole line, and orders nothing else.
func (r *runner) showProgress(status *atomic.Pointer[string]) (stop func()) {
	if r.Progress == nil || r.comm.Rank() != 0 {
		return func() {}
	}
	status.Store(new("filling buffers"))
	begin, tick, done := time.Now(), time.NewTicker(progressEvery), make(chan struct{})
	var wg sync.WaitGroup
	wg.Go(func() {
		for {
			select {
			case <-done:
				return
			case <-tick.C:
				fmt.Fprintf(r.Progress, "# after %v: %s\n", time.Since(begin).Round(time.Second), *status.Load())
			}
		}
	})
	return func() {
		close(done)
		wg.Wait()
	}
}
