package apitest

import (
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/internal/site"
)

// variablesIn returns the variables that begin with start and that the packages name, or the C library does.
func variablesIn(t *testing.T, start string, includes func(name string) bool) Record {
	variable := regexp.MustCompile(`"(` + start + `[A-Z0-9_]*[A-Z0-9])["=]`)
	// A file that has a prefix completes it with its other strings of capitals.
	prefix := regexp.MustCompile(`"(` + start + `[A-Z0-9_]+_)"`)
	suffix := regexp.MustCompile(`"([A-Z][A-Z0-9_]*[A-Z0-9])"`)

	paths, err := filepath.Glob(filepath.Join(root(t), "capi/shim/*.c"))
	require.NoError(t, err)
	for name, p := range load(t, "1").shipped() {
		for _, file := range slices.Concat(p.GoFiles, p.CgoFiles, p.CFiles) {
			if includes(name + "/" + file) {
				paths = append(paths, filepath.Join(p.Dir, file))
			}
		}
	}
	r := Record{}
	for _, path := range paths {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		for _, name := range variable.FindAllSubmatch(text, -1) {
			r[string(name[1])] = ""
		}
		for _, start := range prefix.FindAllSubmatch(text, -1) {
			for _, end := range suffix.FindAllSubmatch(text, -1) {
				r[string(start[1])+string(end[1])] = ""
			}
		}
	}
	return r
}

func TestRecordOfVariables(t *testing.T) {
	r := variablesIn(t, "IBCHAN_", func(string) bool { return true })
	delete(r, "IBCHAN_BENCH_CHILD") // The command sets these for itself.
	delete(r, "IBCHAN_RUN_FAILURES")
	delete(r, "IBCHAN_RUN_GUARD")
	Check(t, "variables.txt", r)
}

// The doctor says of all of NCCL's other variables that they have no effect.
func TestListOfHeededVariables(t *testing.T) {
	forNCCLItself := regexp.MustCompile(`^(bench|cmd|internal/(benchutil|cmd|testutil))/|^internal/(site/heeded|cli/doctor/validate).go$`)
	read := variablesIn(t, "NCCL_", func(file string) bool { return !forNCCLItself.MatchString(file) })
	require.ElementsMatch(t, slices.Collect(maps.Keys(read)), site.Heeded())
}
