package ib_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/ibchan/ibchan/ib"
)

func TestSendLanesTakeTheNICsInTurn(t *testing.T) {
	m := ib.Routing{NICs: 3, QPsPerConnection: 2}
	assert.Equal(t, 6, m.Lanes())
	var want []ib.Route
	for index := range 2 {
		for nic := range 3 {
			want = append(want, ib.Route{Channel: 7, Direction: ib.Send, NIC: nic, Index: index})
		}
	}
	assert.Equal(t, want, m.Routes(7, ib.Send))
}

func TestRecvHasOneLane(t *testing.T) {
	m := ib.Routing{NICs: 3, QPsPerConnection: 2}
	assert.Equal(t, []ib.Route{{Channel: 7, Direction: ib.Recv}}, m.Routes(7, ib.Recv))
}

func TestInvalidRoutingHasNoRoutes(t *testing.T) {
	for _, m := range []ib.Routing{{}, {NICs: 1}, {QPsPerConnection: 1}, {NICs: -1, QPsPerConnection: -1}} {
		assert.Zero(t, m.Lanes(), "%+v", m)
		assert.Empty(t, m.Routes(0, ib.Send), "%+v", m)
		assert.Empty(t, m.Routes(0, ib.Recv), "%+v", m)
	}
}

func TestDirectionString(t *testing.T) {
	assert.Equal(t, "send", ib.Send.String())
	assert.Equal(t, "recv", ib.Recv.String())
	assert.Equal(t, "direction 9", ib.Direction(9).String())
}
