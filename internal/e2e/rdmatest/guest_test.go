package rdmatest

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/ibchan/ibchan/ib/verbs"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

func TestMain(m *testing.M) {
	if os.Getenv(serverVariable) != "" {
		serve()
	}
	goleak.VerifyTestMain(m)
}

// A port is one of the guest's devices, and the end of the veth pair under it.
type port struct{ device, link, gid string }

var (
	ports = [2]port{{"rxe0", "d0", "10.77.0.1"}, {"rxe1", "d1", "10.77.0.2"}}
	// secondRail is another veth pair, which addSecondRail makes.
	secondRail = [2]port{{"rxe2", "d2", "10.78.0.1"}, {"rxe3", "d3", "10.78.0.2"}}
)

// requireGuest keeps a test off any real host, whose links are not ours to break.
func requireGuest(t *testing.T) {
	t.Helper()
	ranktest.RequireGuest(t)
}

// patient resends after 268 ms, which outlasts a busy emulator's pauses, and gives up on a
// peer in two seconds. An early resend of long writes can break a Soft-RoCE queue pair.
func patient() verbs.Settings { return verbs.Settings{Timeout: new(16), RetryCount: new(6)} }

// tireless is patient, and on Soft-RoCE never gives up. Under loss any other count runs
// out now and then, even while a long write is making progress.
func tireless() verbs.Settings { return verbs.Settings{Timeout: new(16), RetryCount: new(7)} }

func (p port) fabric(s verbs.Settings) verbs.Fabric {
	s.HCA = "=" + p.device
	return verbs.Fabric{Settings: s}
}

// command runs a program that may change the guest's network.
func command(t *testing.T, name string, args ...string) []byte {
	t.Helper()
	requireGuest(t)
	output, err := exec.Command(name, args...).CombinedOutput()
	require.NoError(t, err, "%s %v: %s", name, args, output)
	return output
}

func readNumber(t *testing.T, file string) int {
	t.Helper()
	text, err := os.ReadFile(file)
	require.NoError(t, err)
	n, err := strconv.Atoi(strings.TrimSpace(string(text)))
	require.NoError(t, err)
	return n
}

// traffic is what a port has carried.
type traffic struct {
	// Sent and Received are packets, by the device's count.
	Sent, Received int
	// Gaps counts packets that came after a lost one, and Resends requests made again.
	Gaps, Resends int
	// LinkBytes left by the link. What a device sends to itself does not.
	LinkBytes int
}

func (p port) traffic(t *testing.T) traffic {
	t.Helper()
	counter := func(name string) int {
		return readNumber(t, fmt.Sprintf("/sys/class/infiniband/%s/ports/1/hw_counters/%s", p.device, name))
	}
	time.Sleep(2 * time.Duration(counter("lifespan")) * time.Millisecond) // The kernel caches them.
	return traffic{
		Sent: counter("sent_pkts"), Received: counter("rcvd_pkts"),
		Gaps: counter("out_of_seq_request"), Resends: counter("completer_retry_err"),
		LinkBytes: readNumber(t, "/sys/class/net/"+p.link+"/statistics/tx_bytes"),
	}
}

// meter returns a function that tells what each port has carried since.
func meter(t *testing.T) func() [2]traffic {
	t.Helper()
	return meterOn(t, ports)
}

func meterOn(t *testing.T, ports [2]port) func() [2]traffic {
	t.Helper()
	before := [2]traffic{ports[0].traffic(t), ports[1].traffic(t)}
	return func() (since [2]traffic) {
		for i, p := range ports {
			a, b := before[i], p.traffic(t)
			since[i] = traffic{b.Sent - a.Sent, b.Received - a.Received, b.Gaps - a.Gaps, b.Resends - a.Resends, b.LinkBytes - a.LinkBytes}
		}
		t.Logf("traffic: %+v", since)
		return since
	}
}

// requireCrossed fails unless n bytes or more went from a port to the other.
func requireCrossed(t *testing.T, carried [2]traffic, from, n int) {
	t.Helper()
	const mtu = 4096
	require.GreaterOrEqual(t, carried[from].Sent, n/mtu, "packets sent by %s", ports[from].device)
	require.GreaterOrEqual(t, carried[from].LinkBytes, n, "bytes sent through %s", ports[from].link)
	require.GreaterOrEqual(t, carried[1-from].Received, n/mtu, "packets received by %s", ports[1-from].device)
}

// down takes a port's link down until the test ends.
func (p port) down(t *testing.T) {
	t.Helper()
	command(t, "ip", "link", "set", p.link, "down")
	t.Cleanup(func() {
		command(t, "ip", "link", "set", p.link, "up")
		rail := ports
		if !slices.Contains(rail[:], p) {
			rail = secondRail
		}
		for i, end := range rail {
			end.awaitActive(t)
			end.resolve(t, rail[1-i])
		}
	})
}

// resolve replaces a neighbour entry that failed while the link was down. A flush would not do: it
// gives up if traffic keeps making entries.
func (p port) resolve(t *testing.T, peer port) {
	t.Helper()
	link, err := net.InterfaceByName(peer.link)
	require.NoError(t, err)
	command(t, "ip", "neighbour", "replace", peer.gid, "lladdr", link.HardwareAddr.String(), "dev", p.link, "nud", "reachable")
}

func (p port) awaitActive(t *testing.T) {
	t.Helper()
	require.Eventually(t, func() bool {
		state, err := os.ReadFile("/sys/class/infiniband/" + p.device + "/ports/1/state")
		return err == nil && strings.Contains(string(state), "ACTIVE")
	}, time.Minute, 10*time.Millisecond, "%s did not come up", p.device)
}

// self returns a command that runs this binary again, and ends with the test.
func self(t *testing.T, env []string, args ...string) *exec.Cmd {
	t.Helper()
	path, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.Command(path, args...)
	cmd.Env, cmd.Stderr = append(os.Environ(), env...), os.Stderr
	t.Cleanup(func() {
		if cmd.Process != nil && cmd.ProcessState == nil {
			kill(t, cmd)
		}
	})
	return cmd
}

func kill(t *testing.T, cmd *exec.Cmd) {
	t.Helper()
	require.NoError(t, cmd.Process.Kill())
	require.EqualError(t, cmd.Wait(), "signal: killed")
}
