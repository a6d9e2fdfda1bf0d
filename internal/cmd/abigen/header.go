package main

import (
	"cmp"
	"fmt"
	"go/constant"
	"go/types"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/ibchan/ibchan/internal/dtype"
)

// Every supported architecture has these sizes.
var sizes = types.SizesFor("gc", "amd64")

// A header collects the declarations of one package, each after those that it uses.
type header struct {
	pkg *types.Package
	// The public header is C, with a prefix on each name. The others are C++.
	public                   bool
	declared                 map[types.Object]bool
	constants, decls, checks strings.Builder
	err                      error
}

const publicFormat = `// Code generated from %s, which explains each field. DO NOT EDIT.
#pragma once

#include <ibchan/version.h>

enum {
%s};
%s
// NVRTC has no standard headers; it lays structs out as nvcc does.
#ifndef __CUDACC_RTC__
#include <assert.h>
#include <stddef.h>

%s#endif
`

const kernelsFormat = `// Code generated from the Go declarations in %s, which explain each field. DO NOT EDIT.
#pragma once

#include <stddef.h>

#include <ibchan/ibchan.cuh>

namespace ibchan::kernels {

%s%s
%s
}  // namespace ibchan::kernels
`

func (h *header) text(source string) string {
	format := publicFormat
	if !h.public {
		format = kernelsFormat
	}
	if slices.Contains(perType, source) {
		h.listElements()
	}
	return fmt.Sprintf(format, source, &h.constants, &h.decls, &h.checks)
}

// listElements gives the data types to the kernels of a package, which must import their list.
func (h *header) listElements() {
	for _, pkg := range h.pkg.Imports() {
		if pkg.Name() != "dtype" {
			continue
		}
		h.decls.WriteString("\n// Calls X(name, Element) for each data type.\n#define IBCHAN_EACH_ELEMENT(X)")
		for _, c := range constantsOf(pkg.Scope().Lookup("Type")) {
			fmt.Fprintf(&h.decls, " \\\n  X(%v, %s)", dtype.Type(valueOf(c)), c.Name())
		}
		h.decls.WriteString("\n")
	}
}

func (h *header) declare(o types.Object) {
	if h.declared[o] {
		return
	}
	h.declared[o] = true
	c, isConstant := o.(*types.Const)
	s, isStruct := o.Type().Underlying().(*types.Struct)
	switch {
	case isConstant && h.public:
		fmt.Fprintf(&h.constants, "  IBCHAN_%s = %s,\n", strings.ToUpper(snake(c.Name())), c.Val())
	case isConstant:
		fmt.Fprintf(&h.constants, "constexpr int k%s = %s;\n", title(c.Name()), c.Val())
	case isStruct:
		h.declareStruct(h.nameOf(o), s)
	default:
		fmt.Fprintf(&h.decls, "\nenum class %s : %s {\n", h.nameOf(o), h.typeOf(o.Type().Underlying()))
		for _, c := range constantsOf(o) {
			fmt.Fprintf(&h.decls, "  k%s = %s,\n", strings.TrimPrefix(title(c.Name()), h.nameOf(o)), c.Val())
		}
		h.decls.WriteString("};\n")
	}
}

// constantsOf lists the constants of a named type by their values.
func constantsOf(named types.Object) (list []*types.Const) {
	scope := named.Pkg().Scope()
	for _, name := range scope.Names() {
		if c, ok := scope.Lookup(name).(*types.Const); ok && c.Type() == named.Type() {
			list = append(list, c)
		}
	}
	slices.SortStableFunc(list, func(a, b *types.Const) int { return cmp.Compare(valueOf(a), valueOf(b)) })
	return list
}

func valueOf(c *types.Const) int64 {
	value, _ := constant.Int64Val(c.Val())
	return value
}

func (h *header) declareStruct(name string, s *types.Struct) {
	fields := slices.Collect(s.Fields())
	var body, checks strings.Builder
	fmt.Fprintf(&checks, "static_assert(sizeof(%s) == %d, \"size\");\n", name, sizes.Sizeof(s))
	head := "struct " + strings.TrimPrefix(name, "struct ")
	for i, offset := range sizes.Offsetsof(fields) {
		field, tag := snake(fields[i].Name()), reflect.StructTag(s.Tag(i))
		if align := tag.Get("align"); align != "" {
			head = fmt.Sprintf("struct alignas(%s) %s", align, name)
		}
		if field == "_" {
			if !h.public {
				continue // The struct's alignment pads it.
			}
			field = fmt.Sprint("padding_", offset)
		}
		typ, tagged := tag.Lookup("cuda")
		if !tagged {
			typ = h.typeOf(fields[i].Type())
		}
		element, length, isArray := strings.Cut(typ, "[")
		if isArray {
			length = "[" + length
		}
		fmt.Fprintf(&body, "  %s %s%s;\n", element, field, length)
		if i > 0 { // The language puts the first member at zero.
			fmt.Fprintf(&checks, "static_assert(offsetof(%s, %s) == %d, \"offset\");\n", name, field, offset)
		}
	}
	fmt.Fprintf(&h.decls, "\n%s {\n%s};\n", head, &body)
	h.checks.WriteString(checks.String())
}

// known has the types that a header need not declare.
var known = map[string]string{
	"bool": "bool", "uint8": "unsigned char", "byte": "unsigned char", "uint16": "unsigned short",
	"int32": "int", "uint32": "unsigned int", "uint64": "unsigned long long", "int64": "long long", "float32": "float",
	"gpu.Ptr": "char*", "channel.Fingerprint": "Fingerprint", "channel.WindowHandle": "Window",
	"abi.Comm": "Comm", "ibchan.Handle": "Comm", "abi.Descriptor": "ibchan_descriptor",
}

func (h *header) typeOf(t types.Type) string {
	t = types.Unalias(t)
	goName := types.TypeString(t, (*types.Package).Name)
	if name, ok := known[goName]; ok {
		return name
	}
	if array, ok := t.(*types.Array); ok {
		return fmt.Sprintf("%s[%d]", h.typeOf(array.Elem()), array.Len())
	}
	named, ok := t.(*types.Named)
	if !ok {
		h.err = fmt.Errorf("package %s exports a field of type %s, which C has no name for", h.pkg.Name(), goName)
		return ""
	}
	if basic, ok := t.Underlying().(*types.Basic); ok && h.public {
		return h.typeOf(basic)
	}
	h.declare(named.Obj())
	return h.nameOf(named.Obj())
}

func (h *header) nameOf(o types.Object) string {
	if h.public {
		return "struct ibchan_" + snake(o.Name())
	}
	return title(strings.TrimPrefix(o.Name(), "gpu"))
}

func title(name string) string {
	if rest, ok := strings.CutPrefix(name, "ll"); ok {
		return "LL" + rest
	}
	return strings.ToUpper(name[:1]) + name[1:]
}

var wordStart = regexp.MustCompile(`([a-z]|[A-Z]{2,})([A-Z][a-z]{2}|[A-Z]{3,}$)`)

func snake(name string) string { return strings.ToLower(wordStart.ReplaceAllString(name, "${1}_$2")) }
