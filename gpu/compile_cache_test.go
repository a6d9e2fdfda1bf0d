//go:build cgo

package gpu_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
)

const answerSource = `__device__ char answer[42]; __global__ void k() { int idle; }`

// cached compiles answerSource, checks the result and reports whether it came from the cache.
func cached(t *testing.T, dir string) bool {
	t.Helper()
	c := must(gpu.Compile(answerSource, gpu.CompileOptions{Arch: "sm_80", CacheDir: dir}))(t)
	require.Equal(t, 42, gputest.Symbols(t, c.Image)["answer"])
	require.Contains(t, c.Log, `"idle"`)
	return c.Cached
}

func onlyEntry(t *testing.T, dir string) string {
	t.Helper()
	entries := must(os.ReadDir(dir))(t)
	require.Len(t, entries, 1)
	return filepath.Join(dir, entries[0].Name())
}

func TestCacheMissesWhenAnythingChanges(t *testing.T) {
	gputest.RequireNVRTC(t)
	include, linked := t.TempDir(), t.TempDir()
	onDisk := func(text string) { require.NoError(t, os.WriteFile(filepath.Join(linked, "b.h"), []byte(text), 0o600)) }
	onDisk("#define B 1")
	require.NoError(t, os.Symlink(linked, filepath.Join(include, "link")))
	require.NoError(t, os.Symlink(include, filepath.Join(linked, "loop")))
	source := "#include <a.h>\n#include <link/b.h>\n__device__ char sum[A + B + C + D + sizeof(__FILE__) + __CUDA_ARCH__];"
	opts := gpu.CompileOptions{
		Name: "k", Arch: "sm_80", Headers: header("a.h", "#define A 1"), IncludeDirs: []string{include},
		Defines: map[string]string{"C": "1", "Y": "", "Z": ""}, Flags: []string{"-DD=1"}, CacheDir: t.TempDir(),
	}
	for _, c := range []struct {
		name   string
		change func()
		sum    int
	}{
		{"nothing", func() {}, 806},
		{"source", func() { source = source[:len(source)-2] + " + 1];" }, 807},
		{"header", func() { opts.Headers = header("a.h", "#define A 2") }, 808},
		{"file on disk", func() { onDisk("#define B (2)") }, 809},
		{"define", func() { opts.Defines["C"] = "2" }, 810},
		{"flag", func() { opts.Flags = []string{"-DD=2"} }, 811},
		{"name", func() { opts.Name = "kk" }, 812},
		{"architecture", func() { opts.Arch = "sm_90" }, 912},
	} {
		c.change()
		first, second := must(gpu.Compile(source, opts))(t), must(gpu.Compile(source, opts))(t)
		assert.False(t, first.Cached, c.name)
		assert.True(t, second.Cached, c.name)
		assert.Equal(t, c.sum, gputest.Symbols(t, second.Image)["sum"], c.name)
		assert.Same(t, &first.Image[0], &second.Image[0], "Load goes by the address")
	}
}

func TestAChangeInAnyIncludedFileIsCompiled(t *testing.T) {
	gputest.RequireNVRTC(t)
	dir := t.TempDir()
	file, below := filepath.Join(dir, "size.h"), filepath.Join(dir, "below")
	require.NoError(t, os.Mkdir(below, 0o700))
	for name, text := range map[string]string{
		"absolute.h": `#include "` + file + `"`,
		"parent.h":   "/* a\n comment */ # /* another */ incl\\\nude <../size.h>",
		"macro.h":    `#define FILE "` + file + `"` + "\n#include FILE",
	} {
		require.NoError(t, os.WriteFile(filepath.Join(below, name), []byte(text), 0o600))
	}
	inBelow := gpu.CompileOptions{IncludeDirs: []string{below}}
	for name, c := range map[string]struct {
		include string
		opts    gpu.CompileOptions
		cached  bool
	}{
		"a plain name":             {`#include <size.h>`, gpu.CompileOptions{IncludeDirs: []string{dir}}, true},
		"an absolute path":         {`#include "` + file + `"`, gpu.CompileOptions{}, true},
		"a parent folder":          {`#include <../size.h>`, inBelow, true},
		"a header":                 {`#include "mine.h"`, gpu.CompileOptions{Headers: header("mine.h", `#include "`+file+`"`)}, true},
		"an absolute path on disk": {`#include <absolute.h>`, inBelow, true},
		"a parent folder on disk":  {`#include <parent.h>`, inBelow, true},
		"a macro on disk":          {`#include <macro.h>`, inBelow, false},
		"a macro":                  {`#include FILE`, gpu.CompileOptions{Defines: map[string]string{"FILE": `"` + file + `"`}}, false},
		"a flag":                   {"", gpu.CompileOptions{Flags: []string{"--pre-include=" + file}}, false},
	} {
		c.opts.Arch, c.opts.CacheDir = "sm_80", t.TempDir()
		for i, size := range []int{1, 2, 2} {
			require.NoError(t, os.WriteFile(file, []byte("#define SIZE "+strconv.Itoa(size)), 0o600))
			require.NoError(t, os.Chtimes(file, time.Time{}, time.Unix(1, 0))) // as in an image that is built reproducibly
			compiled := must(gpu.Compile(c.include+"\n__device__ char sized[SIZE];", c.opts))(t)
			assert.Equal(t, size, gputest.Symbols(t, compiled.Image)["sized"], name)
			assert.Equal(t, c.cached && i == 2, compiled.Cached, name)
		}
	}
}

func TestToolkitsHeadersAreCached(t *testing.T) {
	gputest.RequireNVRTC(t)
	found := must(filepath.Glob(os.Getenv("CUDA_HOME") + "/targets/*/include/cuda_bf16.h"))(t)
	if len(found) == 0 {
		t.Skip("needs the toolkit's headers in $CUDA_HOME")
	}
	opts := gpu.CompileOptions{Arch: "sm_80", IncludeDirs: []string{filepath.Dir(found[0])}, CacheDir: t.TempDir()}
	for _, want := range []bool{false, true} {
		require.Equal(t, want, must(gpu.Compile("#include <cuda_bf16.h>\n#include <ibchan/ibchan.cuh>", opts))(t).Cached)
	}
}

func TestCacheKeyCoversNVRTC(t *testing.T) {
	keys := map[[32]byte]bool{}
	for _, c := range [][3]int{{13, 0, 100}, {13, 0, 100}, {12, 0, 100}, {13, 1, 100}, {13, 0, 101}} {
		keys[gpu.KeyFor(c[0], c[1], int64(c[2]))] = true
	}
	assert.Len(t, keys, 4)
}

func TestDamagedCacheCostsACompile(t *testing.T) {
	gputest.RequireNVRTC(t)
	dir, elsewhere := t.TempDir(), t.TempDir()
	require.False(t, cached(t, dir))
	path := onlyEntry(t, dir)
	good := must(os.ReadFile(path))(t)
	must(gpu.Compile("", gpu.CompileOptions{Arch: "sm_80", CacheDir: elsewhere}))(t)
	for name, damage := range map[string]func() error{
		"empty":     func() error { return os.Truncate(path, 0) },
		"truncated": func() error { return os.Truncate(path, int64(len(good)-1)) },
		"one bit": func() error {
			good[len(good)/2] ^= 1
			return os.WriteFile(path, good, 0o600)
		},
		"another source's":   func() error { return os.Rename(onlyEntry(t, elsewhere), path) },
		"writable by others": func() error { return os.Chmod(path, 0o666) },
		"a FIFO": func() error {
			require.NoError(t, os.Remove(path))
			return syscall.Mkfifo(path, 0o600)
		},
	} {
		require.NoError(t, damage(), name)
		assert.False(t, cached(t, dir), name)
		assert.True(t, cached(t, dir), "mended after being %s", name)
	}
}

func TestUnwritableCacheCostsACompile(t *testing.T) {
	gputest.RequireNVRTC(t)
	dir := t.TempDir()
	cached(t, dir)
	path := onlyEntry(t, dir)
	for range 2 {
		assert.False(t, cached(t, filepath.Join(path, "under a file")))
	}
	require.NoError(t, os.Remove(path))
	require.NoError(t, os.Mkdir(path, 0o700))
	assert.False(t, cached(t, dir))
	assert.Equal(t, path, onlyEntry(t, dir), "no temporary file is left")
}

func TestCacheFolder(t *testing.T) {
	gputest.RequireNVRTC(t)
	root := t.TempDir()
	t.Chdir(root)
	t.Setenv("XDG_CACHE_HOME", root)
	t.Setenv("IBCHAN_CACHE_DIR", gpu.NoCache)
	for range 2 {
		assert.False(t, cached(t, ""))
	}
	assert.Empty(t, must(os.ReadDir(root))(t))

	for _, c := range []struct{ variable, option, want string }{{"", "", "ibchan"}, {"a/b", "", "a/b"}, {"a/b", "c", "c"}} {
		t.Setenv("IBCHAN_CACHE_DIR", c.variable)
		assert.False(t, cached(t, c.option))
		assert.Equal(t, fs.ModeDir|0o700, must(os.Stat(c.want))(t).Mode()&^fs.ModeSetgid)
		assert.Equal(t, fs.FileMode(0o600), must(os.Stat(onlyEntry(t, c.want)))(t).Mode())
	}
	assert.False(t, cached(t, gpu.NoCache))
}

func TestRanksShareTheCache(t *testing.T) {
	gputest.RequireNVRTC(t)
	var ranks errgroup.Group
	if os.Getenv(childVariable) != "" {
		results := make([]gpu.Compiled, 4)
		for i := range results {
			ranks.Go(func() (err error) {
				results[i], err = gpu.Compile(answerSource, gpu.CompileOptions{Arch: "sm_80"})
				return err
			})
		}
		require.NoError(t, ranks.Wait())
		for _, c := range results {
			assert.Equal(t, 42, gputest.Symbols(t, c.Image)["answer"])
			assert.Same(t, &results[0].Image[0], &c.Image[0])
		}
		return
	}
	dir := t.TempDir()
	for range 4 {
		cmd := child(t, "IBCHAN_CACHE_DIR="+dir)
		ranks.Go(func() error {
			output, err := cmd.CombinedOutput()
			assert.Contains(t, string(output), "--- PASS")
			return err
		})
	}
	require.NoError(t, ranks.Wait())
	onlyEntry(t, dir)
	assert.True(t, cached(t, dir))
}
