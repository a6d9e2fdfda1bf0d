package rdmatest

import (
	"path"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/ibtest"
)

// lastWords are the cases that check the reply after which a queue pair breaks or
// closes. No NIC can send that one again, so they lose only requests.
var lastWords = []string{"BadRequests", "RevokedRegion", "RevokedInFlight", "FlushAfterError", "DeliveredBeforeClose"}

// The suite posts from rxe0 in this process to rxe1 in another.
func TestRDMAConformanceBetweenProcesses(t *testing.T) {
	requireGuest(t)
	withAndWithoutLoss(t, func(t *testing.T) {
		fabric, lossy := newRemote(t, brisk()), strings.HasSuffix(t.Name(), "/lossy")
		ibtest.Run(t, func(t *testing.T) ib.Fabric {
			runtime.GC() // It is off while pages may move.
			name := path.Base(t.Name())
			if lossy && slices.Contains(lastWords, name) {
				ports[1].spare(t)
			}
			// Soft-RoCE may never complete a request that loses both a packet and its source.
			if lossy && name == "SourceRevokedInFlight" {
				ports[0].spare(t)
				ports[1].spare(t)
			}
			// Their many writes wait for each other for longer than brisk allows.
			if fabric.settings = brisk(); strings.HasSuffix(name, "RevokedInFlight") {
				fabric.settings = patient()
			}
			// A message of megabytes can lose more than six rounds.
			if lossy && (name == "BothWays" || name == "Sizes") {
				fabric.settings.RetryCount = new(7)
			}
			return fabric
		})
	})
}
