package reduce

// These are bits of MXCSR. The lowest six only record exceptions.
const (
	modeControls FloatMode = 0xffc0
	defaultMode  FloatMode = 0x1f80
)

func getMode() FloatMode
func setMode(m FloatMode)
