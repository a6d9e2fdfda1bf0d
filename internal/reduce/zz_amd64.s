#include "textflag.h"
TEXT ·prefetchForWrite(SB), NOSPLIT, $0-16
	MOVQ p+0(FP), DI
	MOVQ n+8(FP), CX
line:
	BYTE $0x0f; BYTE $0x0d; BYTE $0x0f
	ADDQ $64, DI
	SUBQ $64, CX
	JGT  line
	RET
TEXT ·prefetchR(SB), NOSPLIT, $0-16
	MOVQ p+0(FP), DI
	MOVQ n+8(FP), CX
line:
	PREFETCHT0 (DI)
	ADDQ $64, DI
	SUBQ $64, CX
	JGT  line
	RET
