// Package channel moves bytes between two ranks over fixed channels, from
// goroutines. The headers of package device do the same from GPU kernels.
//
// A channel is a numbered lane with a [Sender] at one rank and a [Receiver] at
// the other. A communicator of package ibchan hands out both. One goroutine at a
// time may use each; a second is refused.
//
// # Messages
//
// Send, Recv, Forward and [Step] move messages through the channel's ring of
// Depth slots. A message takes whole slots, so both ends must give the same
// length, which Recv and Forward check. A sender waits only while the ring is full, and only a running receive
// empties it: ranks that all send more than a ring holds before any of them
// receives wait for each other. Alternate between the two a slot at a time, or
// receive on another goroutine.
//
// The calls of package collectives have rings and signals of their own, so messages and
// signals may be unread when one begins. But no Sender or Receiver may be in use during it.
// A collective of your own shares these rings, and so its Agreement fails unless every
// earlier message between two ranks has been received.
//
// # Puts and signals
//
// Put writes into the peer's part of a [Window] with no help from the peer. When
// Wait has counted a signal, all that was put on that channel before the signal
// is visible. It promises nothing about other channels, or about messages.
//
// # Errors
//
// A bad argument is refused before anything is sent, and harms nothing. Any other
// error, the end of a call's context included, leaves the ends of a channel out
// of step, and so fails the whole communicator on every rank.
package channel
