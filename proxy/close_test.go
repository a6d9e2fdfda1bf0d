package proxy_test

import (
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/proxy"
)

// A lingeringNIC has completion queues of which none closes until all are closing.
type lingeringNIC struct {
	ib.NIC
	open *sync.WaitGroup
}

func (n lingeringNIC) NewCQ() (ib.CQ, error) {
	cq, err := n.NIC.NewCQ()
	n.open.Add(1)
	return lingeringCQ{cq, n.open}, err
}

type lingeringCQ struct {
	ib.CQ
	open *sync.WaitGroup
}

func (c lingeringCQ) Close() error {
	c.open.Done()
	c.open.Wait()
	return c.CQ.Close()
}

func TestWorkersLingerTogether(t *testing.T) {
	nics, err := sim.New(sim.Config{}).Open(t.Context(), ib.Member{})
	require.NoError(t, err)
	pool, err := proxy.NewPool(proxy.Config{NICs: []ib.NIC{lingeringNIC{nics[0], new(sync.WaitGroup)}}, Workers: 4})
	require.NoError(t, err)
	closed := make(chan error)
	go func() { closed <- pool.Close() }()
	select {
	case err := <-closed:
		require.NoError(t, err)
	case <-time.After(15 * time.Second):
		t.Fatal("one worker's completion queue waited for another's")
	}
	require.NoError(t, nics[0].Close())
}
