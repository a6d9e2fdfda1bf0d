package plan

import "slices"

// CheckWithin is Check with a budget of its own.
var CheckWithin = checkWithin

// The limits.
const (
	MaxRanks    = maxRanks
	MaxGroups   = maxGroups
	MaxSteps    = maxSteps
	MaxOperands = maxOperands
	MaxChannels = maxChannels
	MaxChunks   = maxChunks
	MaxScratch  = maxScratch
	MaxParts    = maxParts
)

// JSONWords lists every key, action and place that a file can spell.
func JSONWords() (keys, actions, places []string) {
	return slices.Concat(planKeys, rankKeys, stepKeys, refKeys, moveKeys), jsonActions, jsonPlaces
}
