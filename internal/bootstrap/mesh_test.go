package bootstrap

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestEveryPairKeepsOrderByTag(t *testing.T) {
	bothShapes(t, func(t *testing.T, job []member) {
		ctx := testContext(t)
		text := func(from, to int, tag Tag, i int) string { return fmt.Sprint(from, to, tag, i) }
		all(t, len(job), func(rank int) error {
			var buf []byte // reused, since Send copies
			for peer := range job {
				for i := range 4 {
					buf = append(buf[:0], text(rank, peer, Tag(i%2), i/2)...)
					if err := job[rank].Send(ctx, peer, Tag(i%2), buf); err != nil {
						return err
					}
				}
			}
			for peer := range job {
				for i, tag := range []Tag{1, 1, 0, 0} {
					got, err := job[rank].Recv(ctx, peer, tag)
					if err != nil {
						return err
					}
					assert.Equal(t, text(peer, rank, tag, i%2), string(got))
				}
			}
			return nil
		})
	})
}

func TestExchange(t *testing.T) {
	for _, size := range []int{1, 2, 3, 5, 8, 35} {
		ctx, job := testContext(t), joinAll(t, configs(t, size))
		links := job[0].linkCount()
		all(t, size, func(rank int) error {
			for round := range 3 {
				part := func(r int) string { return strings.Repeat(fmt.Sprint(r, ";"), (r+round)%4) }
				parts, err := job[rank].Exchange(ctx, []byte(part(rank)))
				if err != nil {
					return err
				}
				assert.Len(t, parts, size)
				for r, got := range parts {
					assert.Equal(t, part(r), string(got))
				}
			}
			return nil
		})
		assert.Equal(t, links, job[0].linkCount(), "Exchange dialled")
	}
}

func TestBarrierWaitsForTheLast(t *testing.T) {
	bothShapes(t, func(t *testing.T, job []member) {
		ctx, done := testContext(t), make(chan error, len(job))
		for _, m := range job[1:] {
			go func() { done <- m.Barrier(ctx) }()
		}
		time.Sleep(50 * time.Millisecond)
		require.Empty(t, done)
		require.NoError(t, job[0].Barrier(ctx))
		require.NoError(t, job[0].Close()) // no reason for slower ranks to fail
		for range job[1:] {
			require.NoError(t, next(t, done))
		}
	})
}

func TestBacklogHoldsTheSender(t *testing.T) {
	ctx, job := testContext(t), joinAll(t, configs(t, 2))
	big := bytes.Repeat([]byte{7}, MaxMessage)
	for peer := range job {
		for range 3 {
			require.NoError(t, job[0].Send(ctx, peer, 0, big))
		}
		brief, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
		require.ErrorIs(t, job[0].Send(brief, peer, 0, big), context.DeadlineExceeded)
		cancel()
		got, err := job[peer].Recv(ctx, 0, 0)
		require.NoError(t, err)
		assert.True(t, bytes.Equal(big, got))
		require.NoError(t, job[0].Send(ctx, peer, 0, big))
	}
}

func TestBadCalls(t *testing.T) {
	ctx, m := testContext(t), joinAll(t, configs(t, 2))[0]
	require.ErrorContains(t, m.Send(ctx, 2, 0, nil), "peer 2 is not")
	require.ErrorContains(t, m.Send(ctx, 1, 0, make([]byte, MaxMessage+1)), "over the limit")
	_, err := m.Recv(ctx, -1, 0)
	require.ErrorContains(t, err, "peer -1 is not")

	brief, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, m.Barrier(brief), context.DeadlineExceeded)
	require.ErrorIs(t, m.Barrier(ctx), errOutOfStep)

	blocked := make(chan error)
	go func() { _, err := m.Recv(ctx, 1, 0); blocked <- err }()
	time.Sleep(10 * time.Millisecond)
	require.NoError(t, m.Close())
	require.ErrorIs(t, next(t, blocked), net.ErrClosed)
	require.ErrorIs(t, m.Send(ctx, 1, 0, nil), net.ErrClosed)
}

func TestFailThenClose(t *testing.T) {
	bothShapes(t, func(t *testing.T, job []member) {
		ctx, blocked := testContext(t), make(chan error, len(job))
		for _, m := range job[1:] {
			go func() { _, err := m.Recv(ctx, 1, 0); blocked <- err }()
		}
		require.NoError(t, job[0].Send(ctx, 1, 9, []byte("before")))
		job[0].Fail(Failure{Rank: 3, Kind: 7, Text: "bad\x1b[0m\ncount"})
		job[0].Fail(Failure{Rank: 4, Kind: 8, Text: "second"})
		require.NoError(t, job[0].Close())

		want := Failure{Rank: 3, Kind: 7, Text: "bad [0m count"}
		for _, m := range job[1:] {
			assert.Equal(t, want, next(t, m.failures))
			assert.Equal(t, want, next(t, blocked))
			assert.Equal(t, want, m.Send(ctx, 2, 0, nil))
			assert.Equal(t, want, m.Barrier(ctx))
		}
		assert.Equal(t, 0, next(t, job[1].leavers))
		got, err := job[1].Recv(ctx, 0, 9)
		require.NoError(t, err)
		assert.Equal(t, "before", string(got))
		for _, m := range job {
			assert.Empty(t, m.failures)
		}
	})
}

func TestLeaving(t *testing.T) {
	bothShapes(t, func(t *testing.T, job []member) {
		ctx, last := testContext(t), bytes.Repeat([]byte{1}, 256<<10)
		require.NoError(t, job[0].Send(ctx, 3, 0, last))
		require.NoError(t, job[0].Close())
		got, err := job[3].Recv(ctx, 0, 0)
		require.NoError(t, err)
		assert.True(t, bytes.Equal(last, got))

		for _, m := range job[1:] {
			assert.Equal(t, 0, next(t, m.leavers))
			_, err := m.Recv(ctx, 0, 0)
			require.EqualError(t, err, "rank 0 has left the job")
			require.ErrorIs(t, m.Send(ctx, 0, 0, nil), ErrLeft)
			_, err = m.Exchange(ctx, nil)
			require.EqualError(t, err, "rank 0 has left the job")
			assert.Empty(t, m.failures)
			assert.Empty(t, m.leavers)
		}

		// The links outlive rank 0.
		require.NoError(t, job[1].Send(ctx, 4, 0, []byte("still here")))
		got, err = job[4].Recv(ctx, 1, 0)
		require.NoError(t, err)
		assert.Equal(t, "still here", string(got))
		job[2].die()
		for _, m := range slices.Concat(job[1:2], job[3:]) {
			f := next(t, m.failures)
			assert.Equal(t, Lost, f.Kind)
			assert.Equal(t, 2, f.Rank)
		}
	})
}

func TestHearsayWaitsForTheLastMessages(t *testing.T) {
	ctx, job := testContext(t), joinAll(t, configs(t, 35))
	require.NoError(t, job[0].Send(ctx, 3, 0, nil))
	job[3].heardGoodbye(nil, frame{frameLeft, 0, wire.AppendUint64(nil, 1)})
	assert.Empty(t, job[3].leavers)
	require.NoError(t, job[0].Close())
	assert.Equal(t, 0, next(t, job[3].leavers))
}

func TestRankWithoutNeighboursSeesADeath(t *testing.T) {
	ctx, job := testContext(t), joinAll(t, configs(t, 35))
	all(t, len(job), func(i int) error {
		if i == 0 || i == 5 {
			return nil
		}
		return job[i].Close()
	})
	require.Eventually(t, func() bool { return job[0].linkCount()+job[5].linkCount() == 0 }, patience, time.Millisecond)
	_, err := job[0].Recv(ctx, 7, 0)
	require.ErrorContains(t, err, "rank 7")

	blocked := make(chan error)
	go func() { _, err := job[0].Recv(ctx, 5, 0); blocked <- err }()
	require.Eventually(t, func() bool {
		job[0].mu.Lock()
		defer job[0].mu.Unlock()
		out := job[0].peer(5).out
		return out != nil && out.welcomed
	}, patience, time.Millisecond)
	job[5].die()
	require.ErrorContains(t, next(t, blocked), "rank 5 was lost")
}

func TestCloseFromACallback(t *testing.T) {
	cfgs, mesh, closed := configs(t, 2), make(chan *Mesh, 1), make(chan error)
	cfgs[1].OnFail = func(Failure) { closed <- (<-mesh).Close() }
	ctx := testContext(t)
	all(t, 2, func(i int) error {
		m, err := Join(ctx, cfgs[i])
		if err != nil {
			return err
		}
		if i == 1 {
			mesh <- m
			return nil
		}
		m.Fail(Failure{Kind: 1})
		return m.Close()
	})
	require.NoError(t, next(t, closed))
}

// child is rank 0 of 3, until its standard input ends.
func child(addr string) int {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if _, err := Join(ctx, Config{Size: 3, Addr: addr, Secret: jobSecret}); err != nil {
		return 1
	}
	_, _ = io.Copy(io.Discard, os.Stdin)
	return 0
}

func TestStoppedThenKilledProcess(t *testing.T) {
	ctx, cfgs := testContext(t), configs(t, 3)
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(ctx, self)
	cmd.Env = append(os.Environ(), childEnv+"="+cfgs[0].Addr)
	_, err = cmd.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	job := joinAll(t, cfgs[1:])

	require.NoError(t, cmd.Process.Signal(unix.SIGSTOP))
	for range 3 { // more than the socket holds
		require.NoError(t, job[0].Send(ctx, 0, 0, make([]byte, MaxMessage)))
	}
	start := time.Now()
	require.NoError(t, job[0].Close())
	assert.Less(t, time.Since(start), 5*time.Second)
	assert.Equal(t, 1, next(t, job[1].leavers))

	require.NoError(t, cmd.Process.Kill())
	_, err = job[1].Recv(ctx, 0, 0)
	require.ErrorContains(t, err, "rank 0 was lost")
	assert.Equal(t, err, next(t, job[1].failures))
}
