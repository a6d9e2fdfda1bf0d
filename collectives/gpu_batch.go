package collectives

import (
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
)

// batchCalls is the most calls of one launch.
const batchCalls = 32

// runBatch deals out the calls' packets to the warps in turn, and compares them with the peers' as one. A call that cannot run beside
// those before it starts another launch. That changes nothing that peers see, so ranks need not agree on it.
func (e *gpuExecutor) runBatch(calls []batchedCall) error {
	var (
		all     [batchCalls]llCall
		packets int
		ragged  bool
		sum     digest
	)
	for i := range calls {
		all[i] = calls[i].llCall
		packets, ragged = packets+all[i].packets(), ragged || all[i].ragged
		sum.add(uint64(calls[i].digest))
	}
	grid := e.llGridFor(packets)
	description := channel.Call{Collective: opBatch, Type: "calls", Count: len(calls), Channels: grid.blocks, Digest: uint32(sum), Protocol: channel.LL}
	// No launch is roomy, since a peer may have more launches to make.
	args := llBatchArgs{comm: e.handle(), fingerprint: description.Fingerprint(), compares: true}
	first, worker := 0, 0
	for i := range calls {
		all[i].firstWorker, worker = uint16(worker), (worker+all[i].packets())%(grid.blocks*grid.workers)
		args.scalars[i-first] = calls[i].scalar
		if i+1 < len(calls) && canJoin(calls[first:i+1], &calls[i+1]) {
			continue
		}
		args.count = uint32(copy(args.calls[:], all[first:i+1]))
		if err := e.comm.Launch(calls[first].general, e.llLaunch(calls[first].launch, grid, ragged), gpu.Arg(&args)); err != nil {
			return err
		}
		if err := calls[i].enqueueWork(); err != nil {
			return err
		}
		first, args.compares = i+1, false
	}
	return nil
}

// canJoin reports whether next has the kernel and the stream of a launch's calls, and does not depend on them.
func canJoin(calls []batchedCall, next *batchedCall) bool {
	if calls[0].launch != next.launch || calls[0].general != next.general {
		return false
	}
	for i := range calls {
		c := &calls[i]
		if c.then != nil || c.disturbs(next) || next.disturbs(c) {
			return false
		}
	}
	return true
}

// addTo adds to a digest what ranks compare of a call.
func (c *call) addTo(d *digest) {
	for _, letter := range c.collective {
		d.add(uint64(letter))
	}
	d.add(uint64(c.shard)<<16 | uint64(c.root)<<8 | uint64(c.algorithm))
	if c.reduces() {
		d.add(uint64(c.typ)<<8 | uint64(c.op))
	}
}
