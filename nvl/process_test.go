package nvl

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/ibchan/ibchan/gpu"
)

const (
	// ownerEnv makes the test binary the owner of a segment: "host", or a GPU's ordinal.
	ownerEnv = "NVL_TEST_OWNER"
	// sharedBytes is no whole number of host or GPU pages.
	sharedBytes = 2<<20 + 13
)

func pattern(seed byte) []byte {
	b := make([]byte, sharedBytes)
	for i := range b {
		b[i] = byte(i%251) + seed
	}
	return b
}

func store(seg *Segment, b []byte) error {
	if seg.Bytes() == nil {
		return seg.Span().Write(b)
	}
	copy(seg.Bytes(), b)
	return nil
}

func expect(seg *Segment, want []byte) error {
	got := seg.Bytes()
	if got == nil {
		got = bytes.Repeat([]byte{0xa5}, seg.Span().Len)
		if err := seg.Span().Read(got); err != nil {
			return err
		}
	}
	if !bytes.Equal(want, got) {
		return errors.New("the segment holds other bytes")
	}
	return nil
}

func ownerMain(kind string) int {
	if err := own(kind); err != nil {
		fmt.Fprintln(os.Stderr, "owner:", err)
		return 1
	}
	return 0
}

// own offers pattern 1 and prints its address. For each line that it reads it
// prints whether the segment holds pattern 2.
func own(kind string) (err error) {
	var device *gpu.Device
	if kind != "host" {
		if device, err = gpu.Select(kind, 0); err != nil {
			return err
		}
	}
	seg, err := Alloc(sharedBytes, device)
	if err != nil {
		return err
	}
	s, err := Listen(secret)
	if err != nil {
		return err
	}
	if err := errors.Join(store(seg, pattern(1)), s.Offer(1, seg)); err != nil {
		return err
	}
	fmt.Println(s.Address())
	for in := bufio.NewScanner(os.Stdin); in.Scan(); {
		fmt.Println(expect(seg, pattern(2)) == nil)
	}
	return nil
}

// startOwner runs own in another process, and reads its address from lines.
func startOwner(t *testing.T, owner *gpu.Device) (cmd *exec.Cmd, stdin io.Writer, lines *bufio.Scanner) {
	kind := "host"
	if owner != nil {
		kind = strconv.Itoa(owner.Ordinal())
	}
	self, err := os.Executable()
	require.NoError(t, err)
	cmd = exec.CommandContext(testContext(t), self)
	cmd.Env, cmd.Stderr = append(os.Environ(), ownerEnv+"="+kind), os.Stderr
	stdin, err = cmd.StdinPipe()
	require.NoError(t, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	lines = bufio.NewScanner(stdout)
	require.True(t, lines.Scan(), "the owner did not start")
	return cmd, stdin, lines
}

// testAcrossProcesses maps another process's memory on owner for use by user,
// and kills that process. Both are nil for host memory.
func testAcrossProcesses(t *testing.T, owner, user *gpu.Device) {
	cmd, stdin, lines := startOwner(t, owner)
	address := lines.Text()

	seg := mustMap(t, address, user)
	assert.Equal(t, sharedBytes, seg.Len())
	assert.Equal(t, user, seg.Span().Device)
	require.NoError(t, expect(seg, pattern(1)))
	require.NoError(t, store(seg, pattern(2)))
	fmt.Fprintln(stdin)
	require.True(t, lines.Scan())
	assert.Equal(t, "true", lines.Text(), "the owner does not see our stores")

	require.NoError(t, cmd.Process.Kill())
	require.ErrorContains(t, cmd.Wait(), "killed")
	require.NoError(t, expect(seg, pattern(2)))
	require.NoError(t, store(seg, pattern(3)))
	require.NoError(t, expect(seg, pattern(3)))
	require.ErrorIs(t, mapError(t, address, 1, user), ErrNotLocal)
}

func TestHostAcrossProcesses(t *testing.T) { testAcrossProcesses(t, nil, nil) }

func TestMapEndsThoughTheOwnerIsStopped(t *testing.T) {
	cmd, _, lines := startOwner(t, nil)
	address := lines.Text()
	require.NoError(t, cmd.Process.Signal(unix.SIGSTOP))
	require.NoError(t, unix.Waitid(unix.P_PID, cmd.Process.Pid, nil, unix.WSTOPPED, nil))
	requireEnds := func(text string) {
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		defer cancel()
		start := time.Now()
		_, err := Map(ctx, address, secret, 1, nil)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.Regexp(t, text, err.Error())
		require.Less(t, time.Since(start), 5*time.Second)
	}
	requireEnds("handshake")

	// A connection keeps its place in the backlog even when it is closed.
	for {
		conn, err := net.Dial("unix", address)
		if err != nil {
			require.ErrorIs(t, err, unix.EAGAIN)
			break
		}
		require.NoError(t, conn.Close())
	}
	requireEnds("accepts no connection|i/o timeout")

	defer time.AfterFunc(50*time.Millisecond, func() { assert.NoError(t, cmd.Process.Signal(unix.SIGCONT)) }).Stop()
	require.NoError(t, expect(mustMap(t, address, nil), pattern(1)))
}
