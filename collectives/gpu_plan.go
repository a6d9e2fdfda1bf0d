package collectives

import (
	"fmt"
	"math"
	"slices"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/private"
	"github.com/ibchan/ibchan/internal/quick"
)

// A gpuJob is the executor's argument: a program, and the call that it runs for.
//
//abigen:export
type gpuJob struct {
	comm          abi.Comm
	call          channel.Fingerprint
	input, output gpuBuffer
	tiling        gpuTiling
	instructions  gpu.Ptr `cuda:"const struct Instruction*"`
	lanes         gpu.Ptr `cuda:"const struct Lane*"`
	// peers has three lists, each of which ends at its peerEnds: the ranks that get this one's fingerprint,
	// the mapped ranks whose fingerprints it reads, and the others whose fingerprints it reads.
	peers gpu.Ptr `cuda:"const u32*"`
	// If peers' buffers are used, gates has a word for each block, by which block 0 says that
	// the ranks agree.
	gates   gpu.Ptr `cuda:"u32*"`
	scratch gpu.Ptr
	// offers is set if the rank has offered its buffers.
	offers      gpu.Ptr             `cuda:"const struct Offers*"`
	fanoutRings [abi.LLRanks]uint64 // by rank
	// fanoutChannel is that of this rank's own fanout, or -1.
	fanoutChannel int32
	// Every block takes fullRounds tiles of the longest chunk, and the first lastTiles blocks one more.
	fullRounds, lastTiles       uint32
	peerEnds                    [3]uint32
	groups, channels, lag       uint32
	scratchChunks, scratchDepth uint32
	misalignment                uint32 // the low bits of all addresses of chunks
	op                          Op
	oneWay                      bool // as in endpoint.Peers
	logs                        bool // whether the call goes into the abi.CallLog
	rotates                     bool // as the program does
	// With roomy, the next kernel may start once the last tile has come, or at once if the call is brief.
	roomy, brief bool
	warpGroups   [maxGroups]gpuWarpGroup
	scalar       private.Scalar
}

// A gpuBuffer is a caller's buffer, and where it lies in its window if it is registered.
type gpuBuffer struct {
	data   gpu.Ptr
	window channel.WindowHandle
	offset uint64
}

// A gpuTiling has the fields of the same names in the call's tiling.
type gpuTiling struct {
	offsets      gpu.Ptr `cuda:"const u64*"`
	shard, chunk uint64
	chunks, tile uint32
	width        uint32
	stride       uint32
}

//abigen:export
const (
	executorWarps = 20    // in all groups together
	groupBytes    = 21504 // of shared memory, which the kernel asserts to be the size of its GroupMemory
)

const maxWorkers = 16

// A gpuProgram is the part of a launch that is the same for every call.
type gpuProgram struct {
	job         gpuJob
	threads     int
	sharedBytes int
}

func (e *gpuExecutor) upload(p *Program, c *code) (*gpuProgram, error) {
	peers, peerEnds := p.peerLists()
	instructions, lanes := abi.AsBytes(c.instructions), abi.AsBytes(c.lanes)
	memory, err := e.allocCopy(slices.Concat(instructions, lanes, abi.AsBytes(peers)))
	if err == nil && p.scratchChunks > 0 {
		err = e.need(&e.scratch, scratchBytes)
	}
	if err == nil && p.registered {
		err = e.need(&e.gates, 4*e.comm.Geometry().Channels)
	}
	if err != nil {
		return nil, err
	}
	g := &gpuProgram{job: gpuJob{
		comm: private.Of(e.comm).PreparedHandle(abi.VCCollective), instructions: memory.Ptr, lanes: memory.Ptr + gpu.Ptr(len(instructions)),
		peers: memory.Ptr + gpu.Ptr(len(instructions)+len(lanes)), peerEnds: peerEnds, oneWay: p.peers.OneWay, logs: !p.owner.allMapped, rotates: p.rotates(), scratch: e.scratch.Ptr,
		groups: uint32(len(p.groups)), channels: uint32(p.channels), lag: uint32(p.lag),
		scratchChunks: uint32(p.scratchChunks), scratchDepth: uint32(p.scratchDepth()),
	}}
	if p.registered {
		g.job.gates = e.gates.Ptr
	}
	copy(g.job.warpGroups[:], c.groups)
	copy(g.job.fanoutRings[:], private.Of(e.comm).Network().FanoutRings)
	g.job.fanoutChannel = int32(p.fanoutChannel())
	return g, g.assignWarps(p, e.comm.Device().SharedBytes())
}

// peerLists returns the peers and peerEnds of a gpuJob.
func (p *Program) peerLists() (peers []uint32, ends [3]uint32) {
	for list, ranks := range [...][]int{p.peers.To, p.peers.From, p.peers.From} {
		for _, peer := range ranks {
			if list == 0 || p.maps(peer) == (list == 1) {
				peers = append(peers, uint32(peer))
			}
		}
		ends[list] = uint32(len(peers))
	}
	return peers, ends
}

// allocCopy returns GPU memory that holds image for as long as the communicator lasts.
func (e *gpuExecutor) allocCopy(image []byte) (gpu.Span, error) {
	var held ibchan.Hold // Close must not free the memory before it has been written.
	defer held.Release()
	_ = held.Add(e.comm, ibchan.Buffer{}) // An empty buffer is never refused.
	memory, err := e.comm.Alloc(max(len(image), 1))
	if err == nil {
		err = memory.Write(image)
	}
	return memory, err
}

// need allocates zeroed memory, unless that has been done.
func (e *gpuExecutor) need(s *gpu.Span, n int) (err error) {
	if s.Len == 0 {
		*s, err = e.comm.Alloc(n)
	}
	return err
}

// assignWarps shares out the warps evenly among the groups that move data, as far as
// shared memory holds the staging of those that reduce.
func (g *gpuProgram) assignWarps(p *Program, sharedLimit int) error {
	moves, reduces := make([]bool, len(p.groups)), make([]bool, len(p.groups))
	for i, steps := range p.groups {
		for _, s := range steps {
			moves[i] = moves[i] || len(s.moves) > 0
			reduces[i] = reduces[i] || slices.ContainsFunc(s.moves, func(m move) bool { return m.action != plan.Copy })
		}
	}
	count := func(flags []bool) int {
		return max(len(slices.DeleteFunc(slices.Clone(flags), func(b bool) bool { return !b })), 1)
	}
	g.sharedBytes = len(p.groups) * groupBytes
	staged := (sharedLimit - fixedSharedBytes - g.sharedBytes) / stagingBytes / count(reduces)
	if staged < 1 {
		return fmt.Errorf("%d groups need more shared memory than the GPU's %d bytes", len(p.groups), sharedLimit)
	}
	// The last poster compares the call before its own sends, unless another warp does. That is worth a worker
	// only if the wait would be for the network.
	warps, free, movers, comparers := 0, executorWarps-controlWarps*len(p.groups), count(moves), 0
	if g.job.peerEnds[2] > g.job.peerEnds[1] || free > movers*maxWorkers {
		free, comparers = free-1, 1
	}
	for i := range p.groups {
		group, workers := &g.job.warpGroups[i], 0
		if moves[i] {
			workers = min(quick.CeilDiv(free, movers), maxWorkers)
			free, movers = free-workers, movers-1
		}
		if reduces[i] {
			workers = min(workers, staged)
			group.staging = uint32(g.sharedBytes)
			g.sharedBytes += workers * stagingBytes
		}
		group.firstWarp, group.workers = uint8(warps), uint8(workers)
		warps += workers + controlWarps
	}
	g.threads = (warps + comparers) * warpThreads
	return nil
}

func (e *gpuExecutor) runPlan(c *call, launch gpu.Launch) error {
	p, tiling := c.program, &c.tiling
	if c.tiles()/tiling.replicas > math.MaxInt32 {
		return fmt.Errorf("%w: %d bytes make too many tiles of %d; use a larger ChannelBytes", ibchan.ErrInvalid, tiling.chunk, tiling.tile)
	}
	description := c.describe(tiling.replicas * p.channels)
	job := p.gpu.job
	job.call, job.input, job.output = description.Fingerprint(), bufferOnGPU(&c.src), bufferOnGPU(&c.dst)
	job.tiling = gpuTiling{shard: uint64(tiling.shard), chunk: uint64(tiling.chunk), chunks: uint32(tiling.chunks), tile: uint32(tiling.tile)}
	job.tiling.width, job.tiling.stride = uint32(tiling.width), uint32(tiling.stride)
	job.fullRounds, job.lastTiles, job.op = uint32(c.tiles()/tiling.replicas), uint32(c.tiles()%tiling.replicas), c.op
	job.scalar = c.scalar
	// Peers' parts of a window are aligned as this rank's is.
	bits := int(job.input.data | job.output.data)
	if c.uneven {
		e.offsets = c.offsets(e.offsets[:0])
		for _, offset := range e.offsets {
			bits |= offset
		}
		if err := e.store(abi.AsBytes(e.offsets), launch.Stream); err != nil {
			return err
		}
		job.tiling.offsets = e.table.Ptr
	} else if max(c.shape.Inputs, c.shape.Outputs) > 1 || p.registered {
		bits |= tiling.shard
	}
	job.misalignment = uint32(bits % wordBytes)

	launch.Blocks, launch.Threads, launch.SharedBytes = tiling.replicas, p.gpu.threads, p.gpu.sharedBytes
	launch.MappedPeers = p.mapsAll
	job.offers, job.roomy, job.brief = e.offersFor(c), e.roomy(tiling.replicas), c.tiles() <= min(tiling.replicas, fewBlocks)
	return e.launchStaged(c, e.execute.of(c), &job.call, launch, gpu.Arg(&job))
}

func bufferOnGPU(b *ibchan.Buffer) gpuBuffer {
	if w, offset := b.Window(); w != nil {
		return gpuBuffer{b.Ptr(), w.Handle(), uint64(offset)}
	}
	return gpuBuffer{data: b.Ptr()}
}
