package tcp

import (
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestSocketsNeverBeginWithBBR(t *testing.T) {
	text, err := os.ReadFile("/proc/sys/net/ipv4/tcp_congestion_control")
	require.NoError(t, err)
	site := strings.TrimSpace(string(text))
	near, replaced := site, ""
	if strings.HasPrefix(site, "bbr") {
		near, replaced = "reno", site
	}
	n := newHost(t, secret, 8).nic
	require.Equal(t, replaced, n.congestion)

	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer func() { assert.NoError(t, l.Close()) }()
	conn, err := dialer.DialContext(t.Context(), "tcp", l.Addr().String())
	require.NoError(t, err)
	defer func() { assert.NoError(t, conn.Close()) }()
	fd, err := new(nic).duplicateSocket(conn)
	require.NoError(t, err)
	defer fd.close()
	congestion := func() string {
		name, err := unix.GetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION)
		require.NoError(t, err)
		return name
	}
	assert.Equal(t, near, congestion(), "as dialled")
	fd.restoreCongestion(n.congestion, time.Hour)
	assert.Equal(t, near, congestion(), "on a short path")
	fd.restoreCongestion(n.congestion, 0)
	assert.Equal(t, site, congestion(), "on a long path")
}
