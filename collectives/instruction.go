package collectives

import "github.com/ibchan/ibchan/collectives/plan"

// A rank's plan as the GPU executor reads it. The alignments let a warp read a record in wide loads.
//
//abigen:export
type (
	// A gpuInstruction is a step, or as much of one as the lanes of a warp hold.
	gpuInstruction struct {
		firstLane    uint32 `align:"16"`
		index        uint32
		channel      uint16
		lanes, moves uint8
		lag          uint8
		flags        gpuFlag
		// These are the size of the run that this instruction would start.
		runInstructions, runLanes uint8
		// It waits until after[g] of group g's instructions have ended, in the iteration
		// that came ago[g] before its own.
		after [maxGroups]uint32
		ago   [maxGroups]uint8
		_     [12]byte
	}
	// A gpuLane has one entry from each of an instruction's lists, so that a warp reads all
	// the lists at once.
	gpuLane struct {
		from           gpuEnd `align:"16"`
		to             gpuEnd
		source, target gpuOperand
		move           gpuMove
		moveExtent     int32
		// A post, a put or a get has the NIC read nicSource, and the last two write chunk nicTarget.
		nicSource gpuOperand
		nicTarget uint32
		weight    uint16 // how many ranks' inputs the source holds
		moves     uint8  // of the instruction
	}
)

type gpuOperand struct {
	chunk uint32 // or the part of a slot, or the channel of a fanout ring
	rank  uint32 // or the lane that has the slot's end
	place gpuPlace
}

// A gpuEnd is an instruction's use of a sender or a receiver.
type gpuEnd struct {
	peer   uint16
	wide   bool // The last part of a slot to fill is a wide partial result.
	extent int32
	parts  uint16
	usage  gpuUsage
}

type gpuUsage struct {
	use    use `align:"2"`
	signal bool
}

// A gpuMove's sources and targets are ranges of lanes.
type gpuMove struct {
	firstSource                   uint8 `align:"8"`
	sources, firstTarget, targets uint8
	turn                          uint8 //nolint:unused // The kernel sets it to the target that a block writes first.
	position                      uint8 // among the instruction's moves
	input                         uint8 // which of its sources is this rank's input, or their number if none is
	action                        gpuAction
}

// A gpuRun is as many consecutive instructions as the instruction cache holds.
type gpuRun struct {
	first, firstLane    uint32
	instructions, lanes uint8
}

// A gpuWarpGroup is the warps that run one of a plan's groups.
type gpuWarpGroup struct {
	opening                                             gpuRun
	firstInstruction, instructions, closingInstructions uint32
	staging                                             uint32 // an offset in shared memory, if the group reduces
	firstWarp, workers                                  uint8
	direction                                           gpuDirection
	// watched says that some step waits for the group's progress, which takes a fence to publish.
	watched bool
	// keepsEnds says that each end has the same lane in all of the group's instructions.
	keepsEnds bool
}

//abigen:export
const (
	maxGroups = 4
	// wholeExtent is the extent of something that no chunk of a buffer measures.
	wholeExtent = whole //nolint:unused // Only the kernel reads it.
	// A warp group's instruction cache, in shared memory, holds so many instructions and lanes.
	cachedInstructions, cachedLanes = 16, 64
)

// A gpuPlace is a plan.Place or a fanout ring, or none in a lane that has no such operand.
type gpuPlace uint8

const (
	placeNone       = gpuPlace(0)
	placeInput      = gpuPlace(plan.Input + 1)
	placeOutput     = gpuPlace(plan.Output + 1)
	placeScratch    = gpuPlace(plan.Scratch + 1)
	placeSlot       = gpuPlace(plan.Slot + 1)
	placePeerInput  = gpuPlace(plan.PeerInput + 1)
	placePeerOutput = gpuPlace(plan.PeerOutput + 1)
	placeFanout     = placePeerOutput + 1
)

type gpuAction uint8

const (
	actionNone gpuAction = iota
	actionCopy
	actionAccumulate
	actionReduce
	actionMulticast
	// A weighted reduction makes or reads a partial result, which in an average of floats is a mean.
	actionWeightedAccumulate
	actionWeightedReduce
)

type gpuFlag uint8

const (
	flagWaits    gpuFlag = 1 << iota // The instruction is its step's first.
	flagPassesOn                     // It is its step's last, and gives up the slots.
	flagReceives
	flagReceivesByNIC
	flagClosing
	flagFollows // It waits for other instructions.
	flagCopies  // Its moves are copies. Otherwise they are reductions.
)

// A gpuDirection says what a warp group exchanges with its peers.
type gpuDirection uint8

const (
	directionAny gpuDirection = iota
	directionMappedSends
	directionMappedReceives
)
