package plan

import "reflect"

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
	for _, object := range []any{fileJSON{}, Rank{}, Step{}, Ref{}, Move{}} {
		keys = append(keys, jsonKeys(reflect.TypeOf(object))...)
	}
	return keys, jsonActions, jsonPlaces
}
