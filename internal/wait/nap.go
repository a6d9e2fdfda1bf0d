package wait

import "time"

// MaxNap is the longest that [Nap] returns.
const MaxNap = 100 * time.Millisecond

var epoch = time.Now()

// Tick returns the time to the next multiple of period on a clock that the process
// shares. Waking a thread costs more than most polls, so pollers wake together.
func Tick(period time.Duration) time.Duration { return period - time.Since(epoch)%period }

// Nap returns the period for a poller that has found nothing for so long: up to a
// thirty-second of that time, but no less than least. Longer periods divide
// [MaxNap], so that their ticks coincide.
func Nap(idle, least time.Duration) time.Duration {
	period := MaxNap
	for period > max(idle/32, least) {
		period /= 2
	}
	return max(period, least)
}

// Every calls poll at each [Tick], and for each token from early, until stop is closed.
func Every(period time.Duration, stop, early <-chan struct{}, poll func()) {
	timer := time.NewTimer(Tick(period))
	defer timer.Stop()
	for {
		select {
		case <-stop:
			return
		case <-early:
		case <-timer.C:
		}
		poll()
		timer.Reset(Tick(period))
	}
}
