#include "textflag.h"

// The assembler has no PREFETCHW. This is the one for offset(DI), with offset below 65536.
#define PREFETCHW_DI(offset) BYTE $0x0f; BYTE $0x0d; BYTE $0x87; WORD $(offset); WORD $0

// func copyAVX2(dst, src *byte, n int)
TEXT ·copyAVX2(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX

step:
	PREFETCHT0 1024(SI)
	PREFETCHT0 1088(SI)
	PREFETCHW_DI(1024)
	PREFETCHW_DI(1088)
	VMOVDQU    (SI), Y0
	VMOVDQU    32(SI), Y1
	VMOVDQU    64(SI), Y2
	VMOVDQU    96(SI), Y3
	VMOVDQU    Y0, (DI)
	VMOVDQU    Y1, 32(DI)
	VMOVDQU    Y2, 64(DI)
	VMOVDQU    Y3, 96(DI)
	ADDQ       $128, SI
	ADDQ       $128, DI
	SUBQ       $128, CX
	JGT        step
	VZEROUPPER
	RET
