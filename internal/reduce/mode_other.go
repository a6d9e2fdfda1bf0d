//go:build !amd64 && !arm64

package reduce

const modeControls, defaultMode floatMode = 0, 0

func getMode() floatMode { return defaultMode }
func setMode(floatMode)  {}
