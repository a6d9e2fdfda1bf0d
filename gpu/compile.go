package gpu

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"sync"

	"golang.org/x/sync/singleflight"
)

// CompileOptions say how to compile a source. One of Device and Arch must be set.
type CompileOptions struct {
	// Name is the source's name in messages. The default is "kernel.cu".
	Name string
	// Device is the GPU to compile for. Arch, such as "sm_90" or "sm_90a", is used instead if it is set,
	// and needs neither a GPU nor a driver.
	Device *Device
	Arch   string
	// Defines are macros and their values.
	Defines map[string]string
	// Headers holds more files, which the source includes by their paths in it.
	Headers fs.FS
	// IncludeDirs are folders on disk to search too, such as the toolkit's for <cuda_fp16.h>.
	IncludeDirs []string
	// Flags are more options for NVRTC, such as "-lineinfo".
	Flags []string
	// CacheDir is the folder of the cache, or [NoCache]. The default is $IBCHAN_CACHE_DIR, and then ibchan
	// in [os.UserCacheDir].
	CacheDir string
}

// Compiled is what [Compile] made of a source.
type Compiled struct {
	// Image is a cubin for [Device.Load], and must not be changed. Equal images are one slice for the life of
	// the process, so however often a source is compiled, a device loads it once.
	Image []byte
	// Log holds NVRTC's warnings.
	Log string
	// Cached reports that the image came from the disk, and NVRTC did not run.
	Cached bool
}

// A CompileError is NVRTC's refusal of a source or an option.
type CompileError struct {
	Name   string // the source's
	Result string // NVRTC's name for the failure, such as "NVRTC_ERROR_COMPILATION"
	Log    string // its messages
}

func (e *CompileError) Error() string {
	return fmt.Sprintf("gpu: compiling %q: %s\n%s", e.Name, e.Result, e.Log)
}

var (
	// compiling lets the ranks of a process share one run of NVRTC.
	compiling singleflight.Group
	// images holds a []byte for each digest.
	images sync.Map
)

// Compile compiles CUDA C++ with NVRTC. The source can include <ibchan/ibchan.cuh>, and its kernels should be
// extern "C" so that [Module.Kernel] finds them by name. A mistake in it is a [*CompileError].
//
// NVRTC is opened at run time: $IBCHAN_LIBNVRTC, or else libnvrtc from the loader's path, $CUDA_HOME or
// /usr/local/cuda. Without it the error wraps [ErrNoCompiler].
//
// Results are kept on disk, where any number of processes can share them. A cache that is damaged or cannot
// be written costs a compile, and is no error. The cache covers the contents of all included files. If a macro or a
// flag names one of them, the source is compiled every time.
func Compile(source string, opts CompileOptions) (Compiled, error) {
	u, err := newUnit(source, opts)
	if err != nil {
		return Compiled{}, fmt.Errorf("gpu: compiling %q: %w", u.name, err)
	}
	c, err := findCompiler()
	if err != nil {
		return Compiled{}, err
	}
	key, complete := u.key(c)
	e := entry{cacheDir(opts.CacheDir), key}
	if !complete {
		e.dir = NoCache
	}
	result, err, _ := compiling.Do(e.path(), func() (any, error) { return c.through(e, u) })
	return result.(Compiled), err
}

// through compiles u, unless the cache has the result.
func (c compiler) through(e entry, u *unit) (_ Compiled, err error) {
	result, ok := e.read()
	if !ok {
		if result, err = c.compile(u); err != nil {
			return Compiled{}, err
		}
		if len(result.Image) == 0 {
			return Compiled{}, fmt.Errorf("gpu: compiling %q: NVRTC makes no cubin with the flags %q", u.name, u.flags)
		}
		// If a header changed during the compile, NVRTC may have read either version, so the result is not cached.
		if key, _ := u.key(c); key == e.key {
			e.write(result)
		}
	}
	image, _ := images.LoadOrStore(sha256.Sum256(result.Image), result.Image)
	result.Image = image.([]byte)
	return result, nil
}
