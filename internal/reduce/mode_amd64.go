package reduce

// These are bits of MXCSR. The lowest six only record exceptions.
const (
	modeControls floatMode = 0xffc0
	defaultMode  floatMode = 0x1f80
)

func getMode() floatMode
func setMode(m floatMode)
