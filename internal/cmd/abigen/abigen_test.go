package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const module = "../../.."

func committed(t *testing.T, path string) string {
	text, err := os.ReadFile(filepath.Join(module, path))
	require.NoError(t, err)
	return string(text)
}

func TestCommittedHeadersAreCurrent(t *testing.T) {
	for path := range sources {
		text, err := generate(module, path)
		require.NoError(t, err)
		require.Equal(t, text, committed(t, path), "run `go generate ./internal/abi`")
	}
}

// The host's compiler lays out structs as nvcc does. It needs only the device API's types.
const deviceAPI = "#define __device__\nstruct { int x; } threadIdx;\n#include <ibchan/types.cuh>"

func TestCAgreesWithGo(t *testing.T) {
	if _, err := exec.LookPath("c++"); err != nil {
		t.Skipf("needs a C++ compiler: %v", err)
	}
	for path := range sources {
		compile := func(source string) (string, error) {
			language := []string{"-std=c++17", "-xc++"}
			if path == publicHeader {
				language = []string{"-std=c11", "-xc"}
			}
			cc := exec.CommandContext(t.Context(), "cc", append(language, "-fsyntax-only", "-I", module+"/device/include", "-")...)
			cc.Stdin = strings.NewReader(strings.Replace(source, "#include <ibchan/ibchan.cuh>", deviceAPI, 1))
			output, err := cc.CombinedOutput()
			return string(output), err
		}
		output, err := compile(committed(t, path))
		require.NoError(t, err, output)

		output, err = compile(strings.Replace(committed(t, path), "\n  unsigned ", "\n  char extra[8];\n  unsigned ", 1))
		require.Error(t, err, "the assertions of %s must notice another field", path)
		require.Contains(t, output, "offset")
	}
}
