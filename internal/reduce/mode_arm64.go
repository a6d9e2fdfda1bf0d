package reduce

// These are bits of FPCR.
const (
	modeControls FloatMode = 1<<32 - 1
	defaultMode  FloatMode = 0
)

func getMode() FloatMode
func setMode(m FloatMode)
