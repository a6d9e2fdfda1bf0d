package tcp

import (
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// BBR is for long paths. It paces each flow at the rate that it lately had, and so holds back the bursts of collectives.
// Where it is the site's choice, a connection inside a cluster uses Reno, which every process may choose. Any other choice stands.
//
// A socket that has begun with BBR stays paced whatever it changes to, and one delayed acknowledgement then slows
// it for many calls. So sockets begin with Reno, and those with a long round trip go back to BBR.
// Errors are ignored here, since a connection works with either.

// clusterRTT is more than a round trip takes inside a cluster.
const clusterRTT = time.Millisecond

// avoidBBR is for a socket that listens or has yet to connect. It returns the name of what it replaced, if anything.
func avoidBBR(raw syscall.RawConn) (replaced string) {
	_ = raw.Control(func(fd uintptr) {
		name, err := unix.GetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION)
		if err == nil && strings.HasPrefix(name, "bbr") && socket(fd).setCongestion("reno") == nil {
			replaced = name
		}
	})
	return replaced
}

// restoreCongestion gives a connection what avoidBBR replaced, if its round trip takes at least limit.
func (s socket) restoreCongestion(replaced string, limit time.Duration) {
	info, err := unix.GetsockoptTCPInfo(int(s), unix.IPPROTO_TCP, unix.TCP_INFO)
	if replaced != "" && err == nil && time.Duration(info.Min_rtt)*time.Microsecond >= limit {
		_ = s.setCongestion(replaced)
	}
}

func (s socket) setCongestion(name string) error {
	return unix.SetsockoptString(int(s), unix.IPPROTO_TCP, unix.TCP_CONGESTION, name)
}
