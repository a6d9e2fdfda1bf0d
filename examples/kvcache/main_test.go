package main

import (
	"bufio"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/examples/internal/jobtest"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

func TestMain(m *testing.M) { jobtest.Main(m, main) }

// A scene is the way that the pages must take, and the settings that lead to it.
type scene struct {
	path            string
	pageBytes       int
	gpu, brief      bool
	decode, prefill []string
}

var overTCP = []string{"IBCHAN_TRANSPORT=ibrc", "IBCHAN_NIC=tcp"}

// run starts three prefill processes, kills the first, and starts a fourth, which gets the dead one's pages.
// A brief scene has only the first and the last.
func (s scene) run(t *testing.T) {
	start := func(stdout io.Writer, env []string, args ...string) *os.Process {
		args = append(args, "-page", strconv.Itoa(s.pageBytes), "-gpu="+strconv.FormatBool(s.gpu))
		return jobtest.Start(t, stdout, append(env, "IBCHAN_SECRET=a secret for the test of kvcache"), args...)
	}
	output, stdout, err := os.Pipe()
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, output.Close()) })
	start(stdout, s.decode)
	require.NoError(t, stdout.Close())
	require.NoError(t, output.SetReadDeadline(time.Now().Add(3*time.Minute)))
	lines := bufio.NewScanner(output)
	next := func() string {
		require.True(t, lines.Scan(), "the decode process has stopped: %v", lines.Err())
		return lines.Text()
	}
	address := strings.TrimPrefix(next(), "listening at ")

	var peers, left []string
	requests := make(map[string]int)
	await := func(done func() bool) {
		for !done() {
			line := next()
			if peer, ok := strings.CutSuffix(line, " has left"); ok {
				left = append(left, peer)
				continue
			}
			var peer, prompt, path string
			var sum uint32
			_, err := fmt.Sscanf(line, "%s sent prompt %s by %s %x", &peer, &prompt, &path, &sum)
			require.NoError(t, err, line)
			want := make([]byte, 2000*s.pageBytes)
			_, _ = rand.NewChaCha8([32]byte([]byte(prompt))).Read(want) // It never fails.
			require.Equal(t, crc32.ChecksumIEEE(want), sum, line)
			require.Equal(t, s.path+":", path)
			if requests[peer]++; requests[peer] == 1 {
				peers = append(peers, peer)
			}
		}
	}
	join := func() *os.Process {
		n, process := len(peers), start(nil, s.prefill, "-dial", address)
		await(func() bool { return len(peers) > n })
		return process
	}
	first := join()
	if !s.brief {
		join()
		join()
	}
	require.NoError(t, first.Kill())
	join()
	before := requests[peers[1]]
	await(func() bool { return len(left) > 0 && requests[peers[1]] > before })
	require.Equal(t, peers[:1], left)
}

func TestOnHost(t *testing.T) {
	t.Run("mapped", scene{path: "mapped", pageBytes: 1000}.run)
	t.Run("tcp", scene{path: "tcp", pageBytes: 3000, decode: overTCP, prefill: overTCP}.run)
}

func testGPU(t *testing.T, pageBytes int) {
	t.Run("mapped", scene{path: "mapped", pageBytes: pageBytes, gpu: true}.run)
	t.Run("tcp", scene{path: "tcp", pageBytes: pageBytes, gpu: true, decode: overTCP, prefill: overTCP}.run)
}

// This kills a process that may have a kernel running, which can break an MPS server.
func TestDeadPeerOnGPU(t *testing.T) {
	gputest.Require(t)
	testGPU(t, 4096)
}

func TestOnStandIn(t *testing.T) {
	if gputest.StandIn(t, gputest.Topology{Devices: 1}) {
		testGPU(t, 256)
	}
}

func TestRDMA(t *testing.T) {
	ranktest.RequireGuest(t)
	on := func(device string) []string { return []string{"IBCHAN_TRANSPORT=ibrc", "IBCHAN_IB_HCA==" + device} }
	scene{path: "verbs", pageBytes: 64, brief: true, decode: on("rxe0"), prefill: on("rxe1")}.run(t)
}
