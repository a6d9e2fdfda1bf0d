package gpu

import (
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

var (
	lineSplice   = strings.NewReplacer("\\\r\n", "", "\\\n", "")
	shortComment = regexp.MustCompile(`/\*.*?\*/`)
	// The group is the operand. A directive may follow a byte order mark, or the end of a long comment.
	includeOperand = regexp.MustCompile(`(?:(?:^\x{feff}?|\*/)\s*(?:#|%:)\s*include(?:_next)?\b|\b__has_include(?:_next)?\s*\()\s*("[^"]*"|<[^>]*>|.?)`)
)

// An includeWalk lists all the files on disk that a source may read. It heeds no #if, and takes every place where a name
// may be found, so it lists more than NVRTC reads and never less.
type includeWalk struct {
	out  io.Writer
	dirs []string
	seen map[string]bool
	// incomplete says that some file cannot be told, as when a macro names it.
	incomplete bool
}

// follow lists what the text of the file at path includes.
func (w *includeWalk) follow(path, text string) {
	beside, _ := filepath.Split(path)
	for line := range strings.Lines(lineSplice.Replace(text)) {
		if !strings.Contains(line, "include") {
			continue
		}
		for _, match := range includeOperand.FindAllStringSubmatch(shortComment.ReplaceAllString(line, " "), -1) {
			w.find(beside, match[1])
		}
	}
}

func (w *includeWalk) find(beside, operand string) {
	if !strings.HasSuffix(operand, `"`) && !strings.HasSuffix(operand, ">") || len(operand) < 2 {
		w.incomplete = true
		return
	}
	name := operand[1 : len(operand)-1]
	if filepath.IsAbs(name) {
		w.list(name)
		return
	}
	// The paths are not cleaned, since ".." behind a symbolic link leads to the parent of its target.
	w.list(beside + name)
	for _, dir := range w.dirs {
		w.list(dir + "/" + name)
	}
}

func (w *includeWalk) list(path string) {
	info, err := os.Stat(path)
	if err != nil || info.IsDir() {
		return
	}
	dir, base := filepath.Split(path)
	dir, err = filepath.EvalSymlinks(dir)
	if err != nil || !info.Mode().IsRegular() {
		w.incomplete = true
		return
	}
	target := filepath.Join(dir, base)
	fmt.Fprintf(w.out, "%q %q\n", path, target)
	if w.seen[target] {
		return
	}
	w.seen[target] = true
	text, err := os.ReadFile(target)
	w.incomplete = w.incomplete || err != nil
	fmt.Fprintf(w.out, "%x\n", sha256.Sum256(text))
	w.follow(target, string(text))
}
