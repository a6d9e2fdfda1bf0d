//go:build cgo

package gpu

// #cgo CFLAGS: -Wall
// #cgo LDFLAGS: -ldl
// #include <stdlib.h>
// #include "compiler.h"
import "C"

import (
	"bytes"
	"errors"
	"strings"
	"unsafe"
)

func openCompiler(path string) (compiler, error) {
	name := C.CString(path)
	defer C.free(unsafe.Pointer(name))
	var library C.ibrtc_library
	var why [512]C.char
	if !C.ibrtc_open(name, &library, &why[0], C.size_t(len(why))) {
		return compiler{}, errors.New(C.GoString(&why[0]))
	}
	return compiler{major: int(library.major), minor: int(library.minor), path: C.GoString(library.path)}, nil
}

func (compiler) compile(u *unit) (Compiled, error) {
	var all []*C.char
	defer func() {
		for _, s := range all {
			C.free(unsafe.Pointer(s))
		}
	}()
	array := func(texts ...string) **C.char {
		start := len(all)
		for _, text := range texts {
			all = append(all, C.CString(text))
		}
		return unsafe.SliceData(all[start:])
	}
	out := C.ibrtc_compile(*array(u.name), *array(u.source),
		C.int(len(u.headerNames)), array(u.headerNames...), array(u.headerTexts...), C.int(len(u.flags)), array(u.flags...))
	all = append(all, out.log, out.cubin)

	log := strings.TrimSpace(C.GoString(out.log))
	if out.failure != nil {
		return Compiled{}, &CompileError{Name: u.name, Result: C.GoString(out.failure), Log: log}
	}
	return Compiled{Image: bytes.Clone(unsafe.Slice((*byte)(unsafe.Pointer(out.cubin)), out.cubin_size)), Log: log}, nil
}
