// Package rdmatest holds the tests that need the guest of scripts/rxe-guest: they
// count on its two Soft-RoCE devices, and drop packets and links between them.
// Anywhere else they skip. Run them with make test-rdma.
//
// Soft-RoCE differs from hardware in ways that shape these tests:
//
//   - What a device sends to itself never reaches the link. Ranks with both NICs would pair like with like, so
//     the tests reverse one rank's NICs.
//   - A retry count of 7 means for ever. Any other count is restored only by an acknowledgement, which a long
//     write asks for every 64 packets. So under 2% loss, about one write of 1 MiB in thirty runs out of six
//     retries. Tests use 7, unless they wait for the NIC to give up.
//   - A timeout that expires while replies are on their way can end a stream of long writes with "invalid
//     request". Tests wait 268 ms, which a busy host can still exceed.
//   - A request fails at once if its own link is down, and after the retries if the far link is.
//   - No NIC can resend the last reply of a queue pair that then breaks or closes, so those cases lose only
//     requests. Soft-RoCE may never complete a request that it resends as the source is revoked, so that case
//     loses nothing. Its link has netem removed, since netem reorders even at 0% loss.
package rdmatest
