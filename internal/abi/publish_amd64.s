#include "textflag.h"

// func Publish(counter *atomic.Uint64, value uint64)
// Every store of x86-64 is a release.
TEXT ·Publish(SB), NOSPLIT, $0-16
	MOVQ counter+0(FP), AX
	MOVQ value+8(FP), BX
	MOVQ BX, (AX)
	RET
