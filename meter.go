package ibchan

import (
	"time"

	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/internal/events"
)

// A Meter times one call on host memory for the profiler, as ibchan::Meter does in a
// kernel. One goroutine uses it, until End. The zero Meter does nothing, and reads no clock.
type Meter struct{ m *events.Meter }

// Meter is for authors of collectives. It starts to time a call that uses the first so many
// channels, and the caller must End it. Without a profiler it returns the zero Meter.
func (c *Comm) Meter(call *channel.Call, channels int) Meter {
	if c.events == nil || c.device != nil || call == nil || channels < 1 || channels > c.cfg.Geometry.Channels {
		return Meter{}
	}
	return Meter{c.events.Meter(call, channels)}
}

// Now returns the time, for Copied or Reduced.
func (m Meter) Now() time.Time { return m.m.Now() }

// Copied notes that a channel's data has been copied from since until now.
func (m Meter) Copied(channel int, since time.Time) { m.m.Copied(channel, since) }

// Reduced notes that a channel's data has been reduced from since until now.
func (m Meter) Reduced(channel int, since time.Time) { m.m.Reduced(channel, since) }

// End hands the call to the profiler. err is how it ended.
func (m Meter) End(err error) { m.m.End(err) }
