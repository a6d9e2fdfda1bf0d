package gpu

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
)

const compilerVariable = "IBCHAN_LIBNVRTC"

// ErrNoCompiler reports that the process cannot use NVRTC. It comes wrapped with the reason.
var ErrNoCompiler = errors.New("gpu: NVRTC is unavailable")

// A compiler is the NVRTC that the process has opened.
type compiler struct {
	major, minor int
	path         string
	bytes        int64 // of its file, which tells apart the patches of one version
}

var findCompiler = sync.OnceValues(func() (compiler, error) {
	var reasons []string
	for _, path := range compilerPaths() {
		c, err := openCompiler(path)
		if err != nil {
			reasons = append(reasons, err.Error())
			continue
		}
		if info, err := os.Stat(c.path); err == nil {
			c.bytes = info.Size()
		}
		return c, nil
	}
	return compiler{}, fmt.Errorf("%w: %s (it comes with the CUDA toolkit; set CUDA_HOME, or name its library in %s)",
		ErrNoCompiler, strings.Join(slices.Compact(reasons), "; "), compilerVariable)
})

// compilerPaths returns what to ask the loader for, in order.
func compilerPaths() []string {
	if path := os.Getenv(compilerVariable); path != "" {
		return []string{path}
	}
	sonames := []string{"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"}
	dirs := []string{"/usr/local/cuda/lib64"}
	if home := os.Getenv("CUDA_HOME"); home != "" {
		dirs = slices.Insert(dirs, 0, filepath.Join(home, "lib"), filepath.Join(home, "lib64"))
	}
	paths := slices.Clone(sonames)
	for _, dir := range dirs {
		for _, soname := range sonames {
			// Files that are not there would only crowd the error.
			if _, err := os.Stat(filepath.Join(dir, soname)); err == nil {
				paths = append(paths, filepath.Join(dir, soname))
			}
		}
	}
	return paths
}
