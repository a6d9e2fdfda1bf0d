#include "textflag.h"

// func getMode() FloatMode
TEXT ·getMode(SB), NOSPLIT, $8-8
	STMXCSR 0(SP)
	MOVL    0(SP), AX
	MOVQ    AX, ret+0(FP)
	RET

// func setMode(m FloatMode)
TEXT ·setMode(SB), NOSPLIT, $8-8
	MOVQ    m+0(FP), AX
	MOVL    AX, 0(SP)
	LDMXCSR 0(SP)
	RET
