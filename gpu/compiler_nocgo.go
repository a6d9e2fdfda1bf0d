//go:build !cgo

package gpu

func openCompiler(string) (compiler, error)      { return compiler{}, errNoCgo }
func (compiler) compile(*unit) (Compiled, error) { return Compiled{}, errNoCgo }
