package cma_test

import (
	"bytes"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/cma"
)

const childVariable, text = "CMA_TEST_CHILD", "what only the child has"

// An offer is what the child prints.
type offer struct {
	cma.Identity
	Addr uint64
}

var secret []byte

func TestMain(m *testing.M) {
	if os.Getenv(childVariable) == "" {
		os.Exit(m.Run())
	}
	secret = []byte(text)
	_ = json.NewEncoder(os.Stdout).Encode(offer{cma.Self(), abi.Addr(secret)})
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func sentinels(n int) []byte { return bytes.Repeat([]byte{0xa5}, n) }

// Yama lets a process read its own child.
func TestReadsAChildUntilItEnds(t *testing.T) {
	child := exec.CommandContext(t.Context(), os.Args[0])
	child.Env = append(os.Environ(), childVariable+"=1")
	stdin, err := child.StdinPipe()
	require.NoError(t, err)
	stdout, err := child.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, child.Start())
	var o offer
	require.NoError(t, json.NewDecoder(stdout).Decode(&o))

	p, err := cma.Open(o.Identity)
	require.NoError(t, err)
	got := sentinels(len(text))
	require.NoError(t, p.Read(got, o.Addr))
	require.Equal(t, text, string(got))

	require.NoError(t, stdin.Close())
	require.NoError(t, child.Wait())
	require.ErrorIs(t, p.Read(got, o.Addr), unix.ESRCH)
}

func TestOpenRefusesAProcessThatIsNotThePeer(t *testing.T) {
	for want, change := range map[string]func(*cma.Identity){
		"is not the peer": func(id *cma.Identity) { id.Token[0]++ },
		"PID namespace":   func(id *cma.Identity) { id.Namespace += "x" },
		"bad address":     func(id *cma.Identity) { id.TokenAddr = 0 },
	} {
		id := cma.Self()
		change(&id)
		_, err := cma.Open(id)
		require.ErrorContains(t, err, want)
	}
}

func TestPartialReadFailsAndLeavesNothing(t *testing.T) {
	page := os.Getpagesize()
	memory, err := unix.Mmap(-1, 0, 2*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	defer func() { require.NoError(t, unix.Munmap(memory)) }()
	memory[0] = 1
	require.NoError(t, unix.Mprotect(memory[page:], unix.PROT_NONE))
	p, err := cma.Open(cma.Self())
	require.NoError(t, err)

	got := sentinels(2 * page)
	require.ErrorContains(t, p.Read(got, abi.Addr(memory)), "bytes could be read")
	require.Equal(t, make([]byte, 2*page), got)
}
