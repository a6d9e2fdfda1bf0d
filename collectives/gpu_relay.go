package collectives

import (
	"slices"

	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/private"
)

// The relay kernel's table holds the schedule's offsets.
//
//abigen:export
type relayArgs struct {
	comm     abi.Comm
	call     channel.Fingerprint
	dst, src gpu.Ptr
	messages gpu.Ptr `cuda:"const struct RelayedMessage*"`
	peers    gpu.Ptr `cuda:"const u32*"`
	table    gpu.Ptr `cuda:"const u64*"` // or zero if the table fits words
	// The first nearPeers of the peers are on this host.
	peerCount, nearPeers uint32
	firstMessage         [relayFlows + 1]uint32 // by flow
	words                [256]uint64
}

// flowThreads is the size of the group that serves a flow.
//
//abigen:export
const flowThreads = 128

func (e *gpuExecutor) uploadRelays(s *relaySchedule) (*relayArgs, error) {
	args := &relayArgs{comm: private.Of(e.comm).PreparedHandle(abi.VCCollective), peerCount: uint32(len(s.peers)), nearPeers: uint32(s.nearPeers)}
	var messages []relayedMessage
	for i, flow := range s.flows {
		messages = append(messages, flow...)
		args.firstMessage[i+1] = uint32(len(messages))
	}
	var peers []uint32
	for _, peer := range s.peers {
		peers = append(peers, uint32(peer))
	}
	memory, err := e.allocCopy(slices.Concat(abi.AsBytes(messages), abi.AsBytes(peers)))
	if err != nil {
		return nil, err
	}
	args.messages, args.peers = memory.Ptr, memory.Ptr+gpu.Ptr(len(abi.AsBytes(messages)))
	return args, nil
}

// runRelay launches a block for every channel, since other ranks' messages may need them all.
func (e *gpuExecutor) runRelay(call *channel.Call, s *relaySchedule, dst, src gpu.Ptr, launch gpu.Launch) (err error) {
	args := *s.gpu
	args.call, args.dst, args.src = call.Fingerprint(), dst, src
	if args.table, err = e.place(abi.AsBytes(s.offsets), args.words[:], launch.Stream); err != nil {
		return err
	}
	launch.Blocks, launch.Threads = e.comm.Geometry().Channels, relayFlows*flowThreads
	return e.comm.Launch(e.relay, launch, gpu.Arg(&args))
}
