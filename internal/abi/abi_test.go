package abi_test

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/internal/abi"
)

var shapes = []abi.Shape{
	{Channels: 1, ChannelBytes: 32, Depth: 2, Lanes: 1, VCs: 3},
	{Channels: 3, ChannelBytes: 192, Depth: 12, Lanes: 5, VCs: 3},
	{Channels: 2, ChannelBytes: 16 << 10, Depth: 1024, Lanes: 2, VCs: 3},
	{Channels: 8, ChannelBytes: 64, Lanes: 1, VCs: 2, LL: true},
	// Their counters end just short of 64 KiB, and just past it.
	{Channels: 169, ChannelBytes: 64, Lanes: 1, VCs: 1},
	{Channels: 127, ChannelBytes: 64, Lanes: 2, VCs: 1},
	{Channels: 4096, ChannelBytes: 256 << 10, Depth: 4, Lanes: 4, VCs: 3},
}

const here, there = 1 << 40, 1 << 44

func TestRangesAreApartAndInTheirRegions(t *testing.T) {
	for _, s := range shapes {
		type span struct{ start, end uint64 }
		var spans []span
		control, rings := uint64(s.ControlBytes()), uint64(s.RingBytes())
		add := func(addr, n, low, high uint64) {
			if addr < here+low || addr+n > here+high {
				t.Fatalf("%+v: %d bytes at %d are outside %d to %d", s, n, addr-here, low, high)
			}
			spans = append(spans, span{addr, addr + n})
		}
		lines := func(addr uint64, n int) {
			require.Zero(t, addr%abi.Line)
			add(addr, uint64(n)*abi.Line, 0, control)
		}
		row := s.Row(here, there, false, 0)
		require.Len(t, row, 2*s.Channels+2)
		require.Zero(t, control%(64<<10))
		lines(here+abi.Probe, 1)
		for i := range len(row) * s.Lanes {
			add(here+s.LaneProbe(i/s.Lanes, i%s.Lanes), 8, 0, control)
		}
		lines(row[2*s.Channels][0].Ring, abi.FingerprintBuffers)
		lines(row[2*s.Channels][0].Counter, 1)
		lines(row[2*s.Channels+1][0].Ring, abi.FingerprintBuffers)
		if s.LL {
			lines(row[2*s.Channels+1][0].Ring+uint64(abi.LLOffset), 2*abi.LLPackets*abi.SizeOf[abi.LLPacket]()/abi.Line)
			lines(row[2*s.Channels+1][0].Ring+uint64(abi.OfferOffset), 1)
		}
		for ring := range s.VCs * s.Channels {
			vc, ch := ring/s.Channels, ring%s.Channels
			send, recv := row[abi.Column(ch, 0)][vc], row[abi.Column(ch, 1)][vc]
			lines(send.Counter, 1)
			lines(recv.Counter, s.Lanes-1)
			add(recv.Counter+uint64(s.Lanes-1)*abi.Line, 8, 0, control)
			for index := uint64(0); vc == int(abi.VCUser) && index < uint64(s.Depth); index++ {
				add(abi.LengthInbox(recv.Counter, recv.Lanes, index), abi.LengthBytes, 0, control)
				add(abi.LengthOutbox(send.Counter, index), abi.LengthBytes, 0, control)
			}
			lines(recv.Signal, 1)
			add(recv.Ring, uint64(s.ChannelBytes), control, control+rings)
			add(send.Ring, uint64(s.ChannelBytes), control+rings, control+2*rings)
		}
		slices.SortFunc(spans, func(a, b span) int { return cmp.Or(cmp.Compare(a.start, b.start), cmp.Compare(a.end, b.end)) })
		for i := 1; i < len(spans); i++ {
			require.LessOrEqual(t, spans[i-1].end, spans[i].start, "%+v", s)
		}
	}
	require.EqualValues(t, abi.Line, abi.FingerprintBufferBytes)
	require.Equal(t, abi.Line, abi.SizeOf[abi.Endpoint]())
}

func TestEachEndWritesWhereTheOtherReads(t *testing.T) {
	for _, s := range shapes[:2] {
		for _, mapped := range []bool{false, true} {
			ours, theirs := s.Row(here, there, mapped, 0), s.Row(there, here, mapped, 0)
			for ring := range s.VCs * s.Channels {
				vc, ch := ring/s.Channels, ring%s.Channels
				send, recv := ours[abi.Column(ch, 0)][vc], theirs[abi.Column(ch, 1)][vc]
				require.Equal(t,
					[]uint64{recv.Ring, recv.Counter, recv.Signal, recv.PeerCounter},
					[]uint64{send.PeerRing, send.PeerCounter, send.Signal, send.Counter})
				require.Equal(t, mapped, send.Ring == recv.Ring)
			}
			send, recv := ours[abi.Column(s.Channels, 0)][0], theirs[abi.Column(s.Channels, 1)][0]
			require.Equal(t, []uint64{recv.Ring, recv.PeerCounter}, []uint64{send.PeerRing, send.Counter})
			require.Equal(t, mapped, send.Ring == recv.Ring)
		}
	}
}

func TestCountersStartAtTheOrigin(t *testing.T) {
	s := shapes[1]
	for _, origin := range []uint64{0, 1<<32 - 1, 1<<63 - 2} {
		block, row := s.Control(origin), s.Row(0, there, false, origin)
		word := func(addr uint64) uint64 { return binary.NativeEndian.Uint64(block[addr:]) }
		for ring := range s.VCs * s.Channels {
			vc, ch := ring/s.Channels, ring%s.Channels
			send, recv := row[abi.Column(ch, 0)][vc], row[abi.Column(ch, 1)][vc]
			for i, got := range []uint64{word(send.Counter), word(recv.Signal), send.Slot, send.Freed, send.Signals, recv.Slot, recv.Signals} {
				require.Equal(t, origin, got, "counter %d", i)
			}
			// Each lane is one step short of announcing its first slot.
			for slot := origin; slot < origin+uint64(s.Lanes); slot++ {
				require.Equal(t, slot, word(recv.Counter+slot%uint64(s.Lanes)*abi.Line))
			}
		}
		require.Equal(t, origin, word(row[abi.Column(s.Channels, 0)][0].Counter))
		inbox := row[abi.Column(s.Channels, 1)][0].Ring
		for call := origin; call != origin+abi.FingerprintBuffers; call++ {
			require.Equal(t, call, word(inbox+call%abi.FingerprintBuffers*abi.FingerprintBufferBytes+abi.FingerprintBytes))
		}
	}
}

func TestReachedAcrossEveryWrap(t *testing.T) {
	for _, n := range []uint64{0, math.MaxUint32, math.MaxInt64, math.MaxUint64} {
		got := []bool{abi.Reached(n, n), abi.Reached(n+1, n), abi.Reached(n, n+1), abi.Reached(n, n+1<<32)}
		require.Equal(t, []bool{true, true, false, false}, got, fmt.Sprint(n))
	}
}
