package proxy_test

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/proxy"
)

// A placed fabric gives rank 0's NICs CPUs, and notes the thread that last polled.
type placed struct {
	ib.Fabric
	cpus   [][]int // by NIC
	poller atomic.Pointer[thread]
}

type thread struct {
	id   int
	cpus unix.CPUSet
}

func (p *placed) Open(ctx context.Context, host ib.Member) ([]ib.NIC, error) {
	nics, err := p.Fabric.Open(ctx, host)
	for i, nic := range nics {
		if host.Rank == 0 {
			nics[i] = placedNIC{nic, p, p.cpus[i]}
		}
	}
	return nics, err
}

type placedNIC struct {
	ib.NIC
	fabric *placed
	cpus   []int
}

func (n placedNIC) Info() ib.Info {
	info := n.NIC.Info()
	info.CPUs = n.cpus
	return info
}

func (n placedNIC) NewCQ() (ib.CQ, error) {
	cq, err := n.NIC.NewCQ()
	return placedCQ{cq, n.fabric}, err
}

func (n placedNIC) NewQP(cq ib.CQ, depth int) (ib.QP, error) {
	return n.NIC.NewQP(cq.(placedCQ).CQ, depth)
}

type placedCQ struct {
	ib.CQ
	fabric *placed
}

func (c placedCQ) Poll(dst []ib.Completion) int {
	if t := (thread{id: unix.Gettid()}); unix.SchedGetaffinity(0, &t.cpus) == nil {
		c.fabric.poller.Store(&t)
	}
	return c.CQ.Poll(dst)
}

func TestWorkersRunNearTheirNICs(t *testing.T) {
	var allowed, last unix.CPUSet
	require.NoError(t, unix.SchedGetaffinity(0, &allowed))
	var cpus []int
	for cpu := 0; len(cpus) < allowed.Count(); cpu++ {
		if allowed.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	if len(cpus) < 2 {
		t.Skip("needs two CPUs")
	}
	last.Set(cpus[len(cpus)-1])
	beyond := cpus[len(cpus)-1] + 1

	for name, c := range map[string]struct {
		cpus [][]int
		want unix.CPUSet
	}{
		"unknown":    {[][]int{nil, nil}, allowed},
		"forbidden":  {[][]int{{beyond}, {-1, 1 << 20}}, allowed},
		"everywhere": {[][]int{cpus[:1], cpus[1:]}, allowed},
		"near":       {[][]int{nil, {beyond - 1, beyond}}, last},
	} {
		for _, procs := range []int{1, 2} {
			t.Run(fmt.Sprint(name, procs), func(t *testing.T) {
				defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(procs))
				fabric := &placed{Fabric: sim.New(sim.Config{NICs: 2}), cpus: c.cpus}
				a, b := newPair(t, fabric)
				l := connect(a, b, proxy.QueueConfig{Depth: 2})
				for range 200 {
					l.post(put{add: 1})
				}
				l.flush()
				assert.EqualValues(t, 200, b.counter(0))
				poller := fabric.poller.Load()
				assert.Equal(t, c.want, poller.cpus)

				require.NoError(t, a.Close())
				if c.want != allowed {
					await(t, "the thread to end", func() bool {
						_, err := os.Stat(fmt.Sprint("/proc/self/task/", poller.id))
						return os.IsNotExist(err)
					})
				}
				threads, err := os.ReadDir("/proc/self/task")
				require.NoError(t, err)
				for _, entry := range threads {
					var other thread
					if _, err := fmt.Sscan(entry.Name(), &other.id); err == nil && unix.SchedGetaffinity(other.id, &other.cpus) == nil {
						assert.Equal(t, allowed, other.cpus, "thread %d", other.id)
					}
				}
			})
		}
	}
}
