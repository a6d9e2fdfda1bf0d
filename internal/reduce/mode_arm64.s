#include "textflag.h"

// func getMode() FloatMode
TEXT ·getMode(SB), NOSPLIT, $0-8
	MOVD FPCR, R0
	MOVD R0, ret+0(FP)
	RET

// func setMode(m FloatMode)
TEXT ·setMode(SB), NOSPLIT, $0-8
	MOVD m+0(FP), R0
	MOVD R0, FPCR
	RET
