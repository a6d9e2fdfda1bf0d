package wait

import (
	"slices"
	"sync"
)

// A watch is one question that the sentry asks.
type watch struct {
	due  func() bool
	wake chan<- struct{}
}

// The sentry is one goroutine, which runs while the process has a watch. Waking a
// goroutine for each would cost far more than their questions do.
var sentry struct {
	sync.Mutex
	watches []*watch
	stop    chan struct{}
}

// Watch asks due once in each [MaxNap], and offers wake a token if it says yes. due
// must not block, since all watches of the process wait for it. It is not called
// after stop has returned.
func Watch(due func() bool, wake chan<- struct{}) (stop func()) {
	w := &watch{due, wake}
	sentry.Lock()
	defer sentry.Unlock()
	if sentry.watches = append(sentry.watches, w); len(sentry.watches) == 1 {
		sentry.stop = make(chan struct{})
		go Every(MaxNap, sentry.stop, nil, patrol)
	}
	return sync.OnceFunc(w.stop)
}

func (w *watch) stop() {
	sentry.Lock()
	defer sentry.Unlock()
	if sentry.watches = slices.DeleteFunc(sentry.watches, func(other *watch) bool { return other == w }); len(sentry.watches) == 0 {
		close(sentry.stop)
	}
}

func patrol() {
	sentry.Lock()
	defer sentry.Unlock()
	for _, w := range sentry.watches {
		if w.due() {
			select {
			case w.wake <- struct{}{}:
			default:
			}
		}
	}
}
