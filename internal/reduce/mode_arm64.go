package reduce

// These are bits of FPCR.
const (
	modeControls floatMode = 1<<32 - 1
	defaultMode  floatMode = 0
)

func getMode() floatMode
func setMode(m floatMode)
