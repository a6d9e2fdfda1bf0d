package transport

import (
	"context"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/internal/fdpass"
)

func TestMalformedMapRequestsAreRefused(t *testing.T) {
	secret := []byte("secret")
	server, err := fdpass.Listen(secret)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, server.Close()) })
	_, err = fdpass.Dial(t.Context(), server.Address(), secret, buffersKey)
	require.ErrorContains(t, err, "accepts no such connection")

	working, end := context.WithCancel(t.Context())
	defer end()
	ls := &Links{cfg: Config{Working: working}}
	server.Accept(buffersKey, ls.serveBuffers)
	conn, err := fdpass.Dial(t.Context(), server.Address(), secret, buffersKey)
	require.NoError(t, err)
	defer conn.Close()
	ls.buffers.peers[1].conn = &conn

	for _, c := range []struct {
		request mapRequest
		f       *os.File
		text    string
	}{
		{mapRequest{}, nil, "malformed"},
		{mapRequest{Op: opAppend, Total: 1, Size: 1}, nil, "malformed"},
		{mapRequest{Op: opAppend, Total: -1, Size: 1}, os.Stdin, "malformed"},
		{mapRequest{Op: opAppend, Total: 1 << 60, Size: 1}, os.Stdin, "out of range"},
	} {
		_, err := ls.ask(1, c.request, c.f)
		require.ErrorContains(t, err, c.text)
	}
	_, err = ls.ask(1, mapRequest{Op: opUnmap, ID: 7}, nil)
	require.NoError(t, err, "a refused mapping is unmapped at every peer, also at one that never had it")
}
