//go:build cgo

package foreign_test

import (
	"encoding/binary"
	"fmt"
	"log/slog"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/gpu/internal/foreign"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/private"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

const segment = foreign.SegmentBytes

// A lender is a rank of a test in which rank 0 has rank 1 map its memory. Both ranks run the whole test.
type lender struct {
	ranktest.Rank
	t                  *testing.T
	standIn, processes bool
	// kernel runs until the test ends it. On a real GPU it reads and writes words.
	kernel *gpu.Kernel
	words  *gpu.Pinned
}

// onPairs runs a test with ranks that are processes and, if asked, with ranks that share one.
// On the stand-in driver each rank has a GPU of its own.
func onPairs(t *testing.T, inProcess bool, test func(*testing.T, *lender)) {
	for _, standIn := range []bool{false, true} {
		for _, processes := range []bool{true, false} {
			if !processes && !inProcess {
				continue
			}
			name := map[bool]string{false: "gpu", true: "stand-in"}[standIn] + map[bool]string{false: ",goroutines", true: ",processes"}[processes]
			t.Run(name, func(t *testing.T) {
				if standIn && !gputest.StandIn(t, gputest.Topology{Devices: 2}) {
					return
				}
				// The log says why a peer has refused.
				log := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelDebug}))
				job := ranktest.Job{Path: ranktest.GPUNVL, Ranks: 2, Processes: processes, Config: ibchan.Config{Logger: log}}
				ranktest.Run(t, job, func(t *testing.T, r ranktest.Rank) {
					l := &lender{Rank: r, t: t, standIn: standIn, processes: processes}
					l.loadKernel()
					r.Barrier(t)
					test(t, l)
					if r.Err() == nil {
						r.LastBarrier(t)
					}
				})
			})
		}
	}
}

func (l *lender) owns() bool { return l.Comm.Rank() == 0 }

// step runs f on one rank, and has the other wait for it.
func (l *lender) step(rank int, f func()) {
	l.t.Helper()
	if l.Comm.Rank() == rank {
		f()
	}
	l.Barrier(l.t)
}

func (l *lender) loadKernel() {
	if l.standIn {
		l.kernel = gputest.Gate(l.t, l.Device())
		return
	}
	module, err := l.Device().Load([]byte(spinPTX))
	require.NoError(l.t, err)
	l.kernel, err = module.Kernel("spin")
	require.NoError(l.t, err)
	l.words, err = l.Device().AllocPinned(16)
	require.NoError(l.t, err)
	l.t.Cleanup(func() { require.NoError(l.t, l.words.Close()) })
}

// The kernel sets its second word, and then waits up to 10 s for the first.
const spinPTX = `.version 7.0
.target sm_70
.address_size 64
.visible .entry spin(.param .u64 arg) {
  .reg .pred %wait;
  .reg .b64 %words, %deadline, %now, %seen;
  ld.param.u64 %words, [arg];
  mov.u64 %deadline, %globaltimer;
  add.u64 %deadline, %deadline, 10000000000;
  st.release.sys.global.u64 [%words+8], 1;
poll:
  ld.acquire.sys.global.u64 %seen, [%words];
  mov.u64 %now, %globaltimer;
  setp.eq.u64 %wait, %seen, 0;
  setp.lt.and.u64 %wait, %now, %deadline, %wait;
  @%wait bra poll;
  ret;
}`

func (l *lender) word(i int) uint64 { return uint64(l.words.Ptr()) + 8*uint64(i) }

func (l *lender) launch() error {
	arg := []byte{byte(l.Comm.Rank())}
	if !l.standIn {
		arg = gpu.Arg(new(l.words.Ptr()))
	}
	return l.Launch(l.kernel, gpu.Launch{Blocks: 1, Threads: 1, Stream: l.Stream}, arg)
}

func (l *lender) spin() {
	if l.standIn {
		require.NoError(l.t, l.launch())
		return
	}
	clear(l.words.Bytes())
	require.NoError(l.t, l.launch())
	require.Eventually(l.t, func() bool { return abi.Counter(l.word(1)).Load() == 1 }, 5*time.Second, time.Millisecond)
}

func (l *lender) endSpin() {
	done, err := l.Stream.Done()
	require.NoError(l.t, err)
	require.False(l.t, done, "the kernel must have waited throughout")
	if l.standIn {
		gputest.OpenGate(byte(l.Comm.Rank()))
	} else {
		abi.Counter(l.word(0)).Store(1)
	}
	require.NoError(l.t, l.Stream.Sync())
}

func (l *lender) alloc(n int) *gpu.Memory {
	m, err := l.Device().Alloc(n)
	require.NoError(l.t, err)
	l.t.Cleanup(func() { require.NoError(l.t, m.Close()) })
	return m
}

func (l *lender) segments(n int) gpu.Span {
	p, err := foreign.Segments(l.Device(), n, 1<<n-1)
	require.NoError(l.t, err)
	return gpu.Span{Device: l.Device(), Ptr: p, Len: n * segment}
}

// shareable returns memory of each kind that the peer can map.
func (l *lender) shareable() []gpu.Span {
	spans := []gpu.Span{l.segments(4)}
	if l.processes || !l.standIn {
		// The two small allocations share a block of the driver's, so that one at least does not start it.
		spans = append(spans, l.alloc(3*segment+12345).Span, l.alloc(70_001).Span, l.alloc(70_001).Span)
	}
	l.Barrier(l.t) // A kernel would hold up the peer's allocations.
	return spans
}

func (l *lender) register(s gpu.Span) *ibchan.Registration {
	r, err := l.RegisterBuffer(s)
	require.NoError(l.t, err)
	return r
}

// call does as a collective does, and returns the peer's address of s, or zero.
func (l *lender) call(s gpu.Span, launches bool) uint64 {
	var held ibchan.Hold
	defer held.Release()
	var addrs [abi.LLRanks]uint64
	ok, err := private.Of(l.Comm).PeerAddresses(l.t.Context(), s, l.Stream, &held, &addrs)
	require.NoError(l.t, err)
	if launches {
		require.NoError(l.t, l.launch())
	}
	if !ok {
		return 0
	}
	require.Equal(l.t, uint64(s.Ptr), addrs[0])
	return addrs[1]
}

func (l *lender) capture(calls func()) *gpu.Graph {
	graph, err := l.Stream.Capture(func() error {
		calls()
		return nil
	})
	require.NoError(l.t, err)
	return graph
}

// requireShared has the owner write to s, and the peer read that at the address that the owner has been given.
func (l *lender) requireShared(s gpu.Span, addr uint64, pattern int) {
	l.t.Helper()
	want := ranktest.PatternOf(pattern).Bytes(s.Len)
	if l.owns() {
		require.NotZero(l.t, addr, "the peer has not mapped the %d bytes at %#x", s.Len, s.Ptr)
		require.NoError(l.t, s.Write(want))
	}
	all, err := l.Exchange(l.t.Context(), binary.BigEndian.AppendUint64(nil, addr))
	require.NoError(l.t, err)
	l.step(1, func() {
		got, mapped := ranktest.Sentinels(s.Len), gpu.Span{Device: l.Device(), Ptr: gpu.Ptr(binary.BigEndian.Uint64(all[0])), Len: s.Len}
		require.NoError(l.t, mapped.Read(got))
		ranktest.RequireBytes(l.t, want, got, fmt.Sprintf("the %d bytes mapped at %#x", s.Len, mapped.Ptr))
	})
}

// requireMappings checks how many of the owner's buffers are mapped, once the background has had up to limit.
func (l *lender) requireMappings(lent, imported int, limit time.Duration) {
	l.t.Helper()
	l.Barrier(l.t)
	want := [2]int{lent, 0}
	if !l.owns() {
		want = [2]int{0, imported}
	}
	if !l.processes && !l.standIn {
		want[1] = 0 // The ranks have the same addresses.
	}
	count := func() (n [2]int) {
		n[0], n[1] = private.Of(l.Comm).Mappings()
		return n
	}
	for deadline := time.Now().Add(limit); count() != want && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
	require.Equal(l.t, want, count(), "mappings, as lent and imported")
	l.Barrier(l.t)
}

func (l *lender) eager(s gpu.Span) (addr uint64) {
	if l.owns() {
		addr = l.call(s, false)
	}
	return addr
}

// patience is for what happens in the background.
const patience = 5 * time.Second

func odd(s gpu.Span) gpu.Span { return s.Slice(s.Len/3|1, s.Len/2) }

func TestPeersMapRegisteredMemory(t *testing.T) {
	onPairs(t, true, func(t *testing.T, l *lender) {
		spans := l.shareable()
		objects := gputest.Objects()
		var all []*ibchan.Registration
		for i, s := range spans {
			require.Zero(t, l.eager(s), "an eager call must not map what is not registered")
			all = append(all, l.register(s.Slice(3, s.Len-8)))
			require.Zero(t, l.eager(s), "the registration does not have all of the span")
			l.requireMappings(i, i, 0)
			l.requireShared(odd(s), l.eager(odd(s)), i)
			l.requireShared(s.Slice(3, s.Len-8), l.eager(s.Slice(3, s.Len-8)), i+10)
			l.requireMappings(i+1, i+1, 0)
		}
		for i, r := range all {
			// Closing one must leave the others, also those of the same block.
			l.requireShared(odd(spans[i]), l.eager(odd(spans[i])), i+20)
			require.NoError(t, r.Close())
			require.NoError(t, r.Close())
			require.Zero(t, l.eager(odd(spans[i])))
			l.requireMappings(len(all)-i-1, len(all)-i-1, patience)
		}
		require.Eventually(t, func() bool { return gputest.Objects() == objects }, patience, time.Millisecond)
	})
}

func TestPeersMapAndUnmapWhileTheirKernelWaits(t *testing.T) {
	onPairs(t, true, func(t *testing.T, l *lender) {
		spans := l.shareable()
		l.step(1, l.spin)
		for i, s := range spans {
			r, began := l.register(s), time.Now()
			addr := l.eager(odd(s))
			t.Logf("mapping %d bytes took %v", s.Len, time.Since(began))
			l.requireShared(odd(s), addr, i)
			require.NoError(t, r.Close())
			l.requireMappings(0, 0, patience)
		}
		// Had the peer called the driver to close an IPC handle, this launch would wait for the kernel.
		l.step(1, func() {
			require.NoError(t, l.launch())
			require.LessOrEqual(t, gputest.Blocked(), 0)
			l.endSpin()
		})
	})
}

func TestMappingsOutlastTheOwnersKernels(t *testing.T) {
	onPairs(t, false, func(t *testing.T, l *lender) {
		s := l.segments(2)
		r := l.register(s)
		addr := l.eager(s)
		l.step(0, l.spin)
		require.NoError(t, r.Close())
		time.Sleep(50 * time.Millisecond) // An unmap that does not wait would happen in this time.
		l.requireMappings(0, 1, 0)
		l.requireShared(s, addr, 1)
		l.step(0, l.endSpin)
		l.requireMappings(0, 0, patience)
	})
}

func TestGraphsKeepTheirMappings(t *testing.T) {
	t.Setenv("NCCL_GRAPH_REGISTER", "1")
	onPairs(t, true, func(t *testing.T, l *lender) {
		for i, s := range l.shareable() {
			var graphs [3]*gpu.Graph
			var addr uint64
			l.step(0, func() {
				graphs[0] = l.capture(func() {
					whole := l.call(s, true)
					addr = l.call(odd(s), true)
					require.Equal(t, whole+uint64(odd(s).Ptr-s.Ptr), addr)
				})
				graphs[1] = l.capture(func() { require.Equal(t, addr, l.call(odd(s), true)) })
				graphs[2] = l.capture(func() { require.NoError(t, l.launch()) })
				require.Zero(t, l.call(s, false), "the call is eager")
				require.NoError(t, graphs[0].Close())
				time.Sleep(30 * time.Millisecond) // An unmap that does not wait would happen in this time.
			})
			l.requireMappings(1, 1, 0)
			l.requireShared(odd(s), addr, i)
			l.step(0, func() { require.NoError(t, graphs[1].Close()) })
			l.requireMappings(0, 0, patience)
			l.step(0, func() { require.NoError(t, graphs[2].Close()) })
		}
	})
}

// A replay would not notice that the program has put other memory at those addresses.
func TestCapturesDoNotMapVirtualMemoryUnasked(t *testing.T) {
	onPairs(t, false, func(t *testing.T, l *lender) {
		s := l.segments(2)
		l.step(0, func() {
			require.NoError(t, l.capture(func() { require.Zero(t, l.call(s, false)) }).Close())
			l.register(s)
			require.NoError(t, l.capture(func() { require.Zero(t, l.call(s, false)) }).Close())
			require.NotZero(t, l.call(s, false), "the call is eager")
		})
	})
}

func TestNewMemoryNeverMatchesAnOldMapping(t *testing.T) {
	t.Setenv("NCCL_GRAPH_REGISTER", "1")
	onPairs(t, false, func(t *testing.T, l *lender) {
		s := l.segments(3)
		l.register(s)
		l.requireShared(s, l.eager(s), 1)
		var old, replaced *gpu.Graph
		var addr uint64
		l.step(0, func() {
			old = l.capture(func() { l.call(s, true) })
			require.NoError(t, foreign.Replace(l.Device(), s.Ptr+segment, true))
			require.Zero(t, l.call(s, false), "the new memory is not registered")
			replaced = l.capture(func() { addr = l.call(s, true) })
		})
		l.requireShared(s, addr, 2)
		l.requireMappings(2, 2, 0)
		l.step(0, func() {
			require.NoError(t, old.Close())
			require.NoError(t, replaced.Close())
		})
		l.requireMappings(0, 0, patience)

		// This memory is freed while it is registered, and its address is then used again.
		m := l.alloc(4 * segment)
		l.register(m.Span)
		l.requireShared(m.Span, l.eager(m.Span), 3)
		require.NoError(t, m.Close())
		again := l.alloc(4 * segment).Span
		t.Logf("freed %#x, and allocated %#x", m.Ptr, again.Ptr)
		require.Zero(t, l.eager(m.Span))
		l.requireMappings(0, 0, patience)
		l.register(again)
		l.requireShared(again, l.eager(again), 4)
	})
}

func TestMemoryThatCannotBeSharedIsDeclined(t *testing.T) {
	onPairs(t, true, func(t *testing.T, l *lender) {
		d := l.Device()
		managed, err := foreign.Managed(d, segment)
		require.NoError(t, err)
		pooled, err := foreign.Pooled(d, segment)
		require.NoError(t, err)
		pinned, err := d.AllocPinned(segment)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, pinned.Close()) })
		mixed := l.segments(2)
		require.NoError(t, foreign.Replace(d, mixed.Ptr+segment, false))
		starts := map[string]gpu.Ptr{"managed": managed, "pooled": pooled, "pinned": pinned.Ptr(), "half exportable": mixed.Ptr + segment/2}
		if l.standIn && !l.processes {
			starts["for another GPU of the process"] = l.alloc(segment).Ptr
		}
		l.Barrier(t)
		l.step(0, func() {
			for name, p := range starts {
				s := gpu.Span{Device: d, Ptr: p, Len: segment}
				require.NoError(t, l.capture(func() { require.Zero(t, l.call(s, true), name) }).Close())
				l.register(s)
				require.Zero(t, l.call(s, false), name)
				requireNoAllocations(t, l, s, false)
			}
		})
		l.requireMappings(0, 0, 0)
	})
}

// requireNoAllocations also shows that no peer is asked, which would allocate.
func requireNoAllocations(t *testing.T, l *lender, s gpu.Span, mapped bool) {
	var held ibchan.Hold
	var addrs [abi.LLRanks]uint64
	require.Zero(t, testing.AllocsPerRun(200, func() {
		if ok, err := private.Of(l.Comm).PeerAddresses(t.Context(), s, l.Stream, &held, &addrs); ok != mapped || err != nil {
			t.Errorf("PeerAddresses returned %v, %v", ok, err)
		}
		held.Release()
	}))
}

func TestPeerAddressesAllocatesNothing(t *testing.T) {
	onPairs(t, false, func(t *testing.T, l *lender) {
		s := l.segments(3)
		l.step(0, func() {
			requireNoAllocations(t, l, s, false)
			l.register(s)
			requireNoAllocations(t, l, s, true)
		})
	})
}

func TestVariablesTurnMappingOff(t *testing.T) {
	for _, variable := range []string{"NCCL_LOCAL_REGISTER", "NCCL_GRAPH_REGISTER"} {
		t.Run(variable, func(t *testing.T) {
			t.Setenv(variable, "0")
			onPairs(t, false, func(t *testing.T, l *lender) {
				registered, captured := l.segments(1), l.alloc(segment).Span
				l.step(0, func() {
					l.register(registered)
					require.Equal(t, os.Getenv("NCCL_LOCAL_REGISTER") == "", l.call(registered, false) != 0)
					require.NoError(t, l.capture(func() {
						require.Equal(t, os.Getenv("NCCL_GRAPH_REGISTER") == "", l.call(captured, true) != 0)
					}).Close())
				})
			})
		})
	}
}

func TestALateAnswerCountsForLaterCalls(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 2}) {
		return
	}
	ranktest.Run(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: 2, Processes: true}, func(t *testing.T, r ranktest.Rank) {
		l := &lender{Rank: r, t: t, standIn: true, processes: true}
		s := l.alloc(segment).Span
		l.register(s)
		l.step(1, func() { gputest.Stall() })
		l.step(0, func() {
			require.Zero(t, l.call(s, false))
			requireNoAllocations(t, l, s, false)
		})
		l.step(1, func() {
			require.Equal(t, 1, gputest.Stall())
			gputest.Resume()
		})
		l.requireMappings(1, 1, patience)
		l.requireShared(s, l.eager(s), 1)
	})
}

func TestPeersUnmapWhenARankEnds(t *testing.T) {
	for name, end := range map[string]struct {
		rank   int
		aborts bool
	}{"owner closes": {0, false}, "owner aborts": {0, true}, "peer closes": {1, false}} {
		t.Run(name, func(t *testing.T) {
			if !gputest.StandIn(t, gputest.Topology{Devices: 2}) {
				return
			}
			job := ranktest.Job{Path: ranktest.GPUNVL, Ranks: 2}
			private.OptionsOf(&job.Config).LossIsLeave = true
			ranks := ranktest.Start(t, job)
			owner, peer := &lender{Rank: ranks[0], t: t, standIn: true}, &lender{Rank: ranks[1], t: t, standIn: true}
			imported := func() int {
				_, n := private.Of(peer.Comm).Mappings()
				return n
			}
			s := owner.segments(2)
			r := owner.register(s)
			require.NotZero(t, owner.call(s, false))
			require.Equal(t, 1, imported())
			if end.aborts {
				// The peer's kernel may be reading the memory, so the owner cannot just leave.
				for _, l := range []*lender{owner, peer} {
					l.loadKernel()
					l.spin()
				}
				owner.Abort(nil)
				require.NoError(t, r.Close())
				require.ErrorIs(t, peer.Failure(t), ibchan.ErrAborted)
				owner.endSpin()
				time.Sleep(50 * time.Millisecond) // An unmap that does not wait would happen in this time.
				require.Equal(t, 1, imported())
				peer.endSpin()
			} else {
				require.NoError(t, ranks[end.rank].Close())
			}
			require.Eventually(t, func() bool { return imported() == 0 }, patience, time.Millisecond)
			var held ibchan.Hold
			defer held.Release()
			ok, err := private.Of(owner.Comm).PeerAddresses(t.Context(), s, owner.Stream, &held, new([abi.LLRanks]uint64))
			require.False(t, ok)
			require.Equal(t, owner.Err(), err)
			require.Equal(t, end.rank == 0, err != nil)
		})
	}
}

// Free memory is the GPU's figure, so no other process may be using it. The stand-in's is that of one process.
func TestMappedMemoryComesBack(t *testing.T) {
	const n, slack = 256 << 20, 32 << 20
	t.Setenv("NCCL_GRAPH_REGISTER", "1")
	ranktest.Run(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: 2, Processes: true}, func(t *testing.T, r ranktest.Rank) {
		l := &lender{Rank: r, t: t, processes: true}
		l.loadKernel()
		r.Barrier(t)
		l.step(0, func() {
			free := func() int {
				bytes, err := l.Device().FreeBytes()
				require.NoError(t, err)
				return bytes
			}
			require.NoError(t, l.capture(func() { require.NoError(t, l.launch()) }).Close())
			for name, alloc := range map[string]func(int) (*gpu.Memory, error){"cuMemAlloc": l.Device().Alloc, "cuMemCreate": l.Device().AllocShared} {
				before := free()
				m, err := alloc(n)
				require.NoError(t, err)
				registration := l.register(m.Span)
				require.NotZero(t, l.call(m.Span, false), name)
				require.Less(t, free(), before-n+slack, name)
				require.NoError(t, registration.Close())
				require.NoError(t, m.Close())
				require.GreaterOrEqual(t, free(), before-slack, "%s, right after deregistering and freeing", name)

				m, err = alloc(n)
				require.NoError(t, err)
				require.NoError(t, l.capture(func() { require.NotZero(t, l.call(m.Span, true), name) }).Close())
				require.NoError(t, m.Close())
				require.Eventually(t, func() bool { return free() >= before-slack }, patience, time.Millisecond, "%s, after the graph", name)
			}
		})
	})
}
