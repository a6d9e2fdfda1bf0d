package device_test

import (
	"cmp"
	"io/fs"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/device"
)

// A declaration is one promise of the headers.
type declaration struct{ scope, text string }

var (
	commentOrDirective = regexp.MustCompile(`(?m)//.*|^#.*`)
	// A piece of C++ ends with a brace, a semicolon or an access label.
	piece       = regexp.MustCompile(`(?s)^(.*?)([{};]|\b(?:public|protected|private):)`)
	opensScope  = regexp.MustCompile(`^(?:template <.*> )?(namespace|class|struct) (?:alignas\(\w+\) )?(\w+(?:::\w+)*)`)
	unpromised  = regexp.MustCompile(`__device__ |inline | : .*| = ibchan_\w+`)
	namesFields = regexp.MustCompile(`using (\w+) = (\w+); +// Fields: (.*)\.`)
	macro       = regexp.MustCompile(`(?m)^#define (.*)`)
)

// A scanner finds the public declarations in as much of C++ as the headers use.
type scanner struct {
	rest  string
	found []declaration
}

func (s *scanner) next() (text, end string) {
	m := piece.FindStringSubmatch(s.rest)
	if m == nil {
		return "", "}"
	}
	s.rest = s.rest[len(m[0]):]
	return strings.Join(strings.Fields(m[1]), " "), m[2]
}

// skip passes the rest of a block.
func (s *scanner) skip() {
	for _, end := s.next(); end != "}"; _, end = s.next() {
		if end == "{" {
			s.skip()
		}
	}
}

// scan reads the rest of a namespace or a class.
func (s *scanner) scan(scope string, public bool) {
	add := func(text string) {
		if public && text != "" {
			s.found = append(s.found, declaration{scope, unpromised.ReplaceAllString(text, "")})
		}
	}
	for text, end := s.next(); end != "}"; text, end = s.next() {
		m := opensScope.FindStringSubmatch(text)
		switch {
		case end == ";":
			add(text)
		case end != "{":
			public = end == "public:"
		case !public || m != nil && strings.HasSuffix(m[2], "detail"):
			s.skip()
		case m != nil:
			if m[1] != "namespace" {
				add(text)
			}
			s.scan(strings.TrimPrefix(scope+"::"+m[2], "::"), m[1] != "class")
		case strings.HasPrefix(text, "enum "):
			values, _ := s.next()
			add(text + " { " + values + " }")
		default:
			add(text)
			s.skip()
		}
	}
}

func declarations(source string) []declaration {
	s := scanner{rest: commentOrDirective.ReplaceAllString(source, "")}
	s.scan("", true)
	return s.found
}

func header(t *testing.T, name string) string {
	t.Helper()
	text, err := fs.ReadFile(device.Headers(), name)
	require.NoError(t, err)
	return string(text)
}

// promised returns the device API. Members stay in their order, on which initialisers depend.
func promised(t *testing.T) []declaration {
	t.Helper()
	names, err := fs.Glob(device.Headers(), "ibchan/*.cuh")
	require.NoError(t, err)
	var all []declaration
	for _, m := range macro.FindAllStringSubmatch(header(t, "ibchan/version.h"), -1) {
		all = append(all, declaration{"#define", m[1]})
	}
	layouts := declarations(header(t, "ibchan/layout.h"))
	for _, name := range names {
		text := header(t, name)
		all = append(all, declarations(text)...)
		for _, m := range namesFields.FindAllStringSubmatch(text, -1) {
			for field := range strings.SplitSeq(m[3], ", ") {
				i := slices.IndexFunc(layouts, func(d declaration) bool { return d.scope == m[2] && strings.HasSuffix(d.text, " "+field) })
				require.GreaterOrEqual(t, i, 0, "%s has no field %s", m[2], field)
				all = append(all, declaration{"ibchan::" + m[1], layouts[i].text})
			}
		}
	}
	slices.SortStableFunc(all, func(a, b declaration) int {
		if a.scope == "ibchan" && b.scope == "ibchan" {
			return cmp.Compare(a.text, b.text)
		}
		return cmp.Compare(a.scope, b.scope)
	})
	return all
}

func TestDeclarationsAreThePublicOnes(t *testing.T) {
	require.Equal(t, []declaration{
		{"n", "class C"},
		{"n::C", "enum E { kA, kB }"},
		{"n::C", "C(int a)"},
		{"n", "struct S"},
		{"n::S", "int field"},
		{"n", "template <class T> T f(T a, int b = 1)"},
	}, declarations(`#pragma once
namespace n {
namespace detail { struct Hidden { int a; }; }
class C : detail::Hidden {
  int hidden;
 public:
  enum E { kA, kB };  // int hidden;
  __device__ C(int a) : hidden(a) { if (a) { g(); } }
 private:
  struct Inner { int a; };
};
struct S { int field; };
template <class T>
__device__ inline T f(T a,
                      int b = 1) { return {a}; }
}
namespace n::detail { void g(); }`))
}
