//go:build !amd64 && !arm64

package reduce

const modeControls, defaultMode FloatMode = 0, 0

func getMode() FloatMode { return defaultMode }
func setMode(FloatMode)  {}
