package events

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/trace"
)

type callList []trace.Call

func (l *callList) Call(c trace.Call) { *l = append(*l, c) }
func (*callList) Post(trace.Post)     {}

func TestStopWaitsForACallThatIsEnding(t *testing.T) {
	var calls callList
	c := Start(&calls, trace.Source{}, 4, nil)
	m := c.Meter(&channel.Call{Count: 7}, 2)
	stopped := c.Stop()
	time.Sleep(10 * time.Millisecond)
	m.End(errors.New("closed"))
	<-stopped
	require.Len(t, calls, 1)
	require.True(t, calls[0].Failed)
	require.Equal(t, 7, calls[0].Count)
}
