// Package stresstest holds the stress test: jobs drawn from seeds, on a simulated network, in which every call must
// end with the exact result or an error. It has no code but tests.
//
// About half of the jobs suffer a fault. The short run fails unless it has covered every algorithm, path and
// fault. To show that the test can fail, it also builds wrong copies of the protocol, each of which must give a
// wrong result: one signals before the data, one returns a credit before it reads the slot, and one replays a
// signal that has arrived.
package stresstest
