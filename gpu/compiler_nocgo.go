//go:build !cgo

package gpu

import "errors"

var errNoCgo = errors.New("this program was built without cgo (build it with CGO_ENABLED=1)")

func openCompiler(string) (compiler, error)      { return compiler{}, errNoCgo }
func (compiler) compile(*unit) (Compiled, error) { return Compiled{}, errNoCgo }
