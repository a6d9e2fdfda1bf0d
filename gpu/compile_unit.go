package gpu

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/ibchan/ibchan/device"
)

// A unit is all that NVRTC is given.
type unit struct {
	name, source             string
	headerNames, headerTexts []string
	flags                    []string
	dirs                     []string // which flags name too
}

var (
	archName  = regexp.MustCompile(`^sm_\d+[a-z]?$`)
	macroName = regexp.MustCompile(`^[A-Za-z_]\w*$`)
	// These flags would bypass the cache's key or the other options.
	reservedFlag = regexp.MustCompile(`^\s*(-I|--include-path|-arch|--gpu-architecture)`)
	// These name files that the cache's key does not cover.
	includeFlag = regexp.MustCompile(`^\s*(-include|--pre-include)`)
)

// newUnit checks the options. Even with an error, the unit has its name.
func newUnit(source string, opts CompileOptions) (*unit, error) {
	u := &unit{name: cmp.Or(opts.Name, "kernel.cu"), source: source, dirs: opts.IncludeDirs}
	if strings.ContainsRune(u.name+source, 0) {
		return u, errors.New("the source or its name holds a NUL")
	}
	if err := u.addFlags(opts); err != nil {
		return u, err
	}
	if err := u.addHeaders(device.Headers()); err != nil || opts.Headers == nil {
		return u, err
	}
	return u, u.addHeaders(opts.Headers)
}

func (u *unit) addFlags(opts CompileOptions) error {
	arch := opts.Arch
	switch {
	case arch == "" && opts.Device == nil:
		return errors.New("set Device or Arch")
	case arch == "":
		major, minor := opts.Device.Capability()
		arch = fmt.Sprintf("sm_%d%d", major, minor)
	case !archName.MatchString(arch):
		return fmt.Errorf("the architecture is %q; it must be a real one, such as sm_90", arch)
	}
	// Without -default-device a generic lambda is host code. Without -no-source-include, NVRTC would also
	// find files in the working directory, of which the cache knows nothing.
	u.flags = []string{"-arch=" + arch, "-default-device", "-no-source-include"}
	for _, name := range slices.Sorted(maps.Keys(opts.Defines)) {
		value := opts.Defines[name]
		if !macroName.MatchString(name) || strings.ContainsAny(value, "\r\n") {
			return fmt.Errorf("cannot define %q as %q: a macro is an identifier, and its value one line", name, value)
		}
		u.flags = append(u.flags, "-D"+name+"="+value)
	}
	for _, dir := range u.dirs {
		if info, err := os.Stat(dir); err != nil || !info.IsDir() {
			return fmt.Errorf("IncludeDirs has %q, which is not a folder", dir)
		}
		u.flags = append(u.flags, "-I"+dir)
	}
	if i := slices.IndexFunc(opts.Flags, reservedFlag.MatchString); i >= 0 {
		return fmt.Errorf("use IncludeDirs or Arch instead of the flag %q", opts.Flags[i])
	}
	u.flags = append(u.flags, opts.Flags...)
	for _, flag := range u.flags {
		if strings.ContainsRune(flag, 0) {
			return fmt.Errorf("the flag %q holds a NUL", flag)
		}
	}
	return nil
}

func (u *unit) addHeaders(files fs.FS) error {
	return fs.WalkDir(files, ".", func(name string, d fs.DirEntry, err error) error {
		if err != nil || d.IsDir() {
			return err
		}
		text, err := fs.ReadFile(files, name)
		switch {
		case err != nil:
			return err
		case slices.Contains(u.headerNames, name):
			return fmt.Errorf("the header %q is one of ibchan's own", name)
		case slices.Contains(text, 0):
			return fmt.Errorf("the header %q holds a NUL", name)
		}
		u.headerNames, u.headerTexts = append(u.headerNames, name), append(u.headerTexts, string(text))
		return nil
	})
}

// key returns a digest of what decides what c makes of the unit, and reports whether that is all.
func (u *unit) key(c compiler) (_ [sha256.Size]byte, complete bool) {
	sum := sha256.New()
	fmt.Fprintf(sum, "%d %d %d %q %q %q %q %q\n", c.major, c.minor, c.bytes, u.name, u.source, u.headerNames, u.headerTexts, u.flags)
	walk := includeWalk{out: sum, dirs: u.dirs, seen: map[string]bool{}}
	walk.follow(u.name, u.source)
	for i, name := range u.headerNames {
		walk.follow(name, u.headerTexts[i])
	}
	return [sha256.Size]byte(sum.Sum(nil)), !walk.incomplete && !slices.ContainsFunc(u.flags, includeFlag.MatchString)
}
