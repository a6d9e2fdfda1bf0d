package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/collectives/plan"
)

const shortSweep = " --memory host --channels 2 -b 1K -e 1M -f 32 -n 2 --rounds 1 -T 30 -J out.json"

func TestRowsSayWhatRan(t *testing.T) {
	for line, want := range map[string]struct{ algos, protocol, transport, header string }{
		"all_reduce --ranks 3":                                         {"one_shot two_shot", "ll, simple from 1 MiB", "nvl", "# algorithm  one_shot, two_shot from 1 MiB\n"},
		"reduce_scatter --ranks 2 -R 1":                                {"zero_copy", "zero_copy", "nvl", "# buffers    registered\n"},
		"all_reduce --ranks 4 --hosts 2 --algo hierarchical":           {"hierarchical", "simple", "nvl+ibrc", ", posing as 2 hosts\n"},
		"reduce --ranks 3 --hosts 3 --nic sim -r 2 --plan reduce/tree": {"plan reduce/tree", "simple", "ibrc", ", posing as 3 hosts\n"},
		"all_gather --ranks 2 -R 1 --plan all_gather/zero_copy":        {"plan all_gather/zero_copy", "zero_copy", "nvl", "# buffers    registered\n"},
	} {
		o := run(t, 0, "bench "+line+shortSweep)
		r := o.report(t)
		assert.Equal(t, want.algos+" over "+want.transport, r.algos()+" over "+r.Transport)
		assert.Contains(t, o.stdout, want.header)
		assert.Contains(t, o.stdout, "# protocol   "+want.protocol+"\n")
		first, _, _ := strings.Cut(want.protocol, ",")
		assert.Equal(t, first, r.Rows[0].Protocol)
	}
}

func TestPlanFromAFile(t *testing.T) {
	p, err := plan.Builtin("broadcast/ring", plan.Job{Ranks: 3, Root: 2})
	require.NoError(t, err)
	p.Name = "mine\x1b"
	text, err := json.Marshal(p)
	require.NoError(t, err)
	file := filepath.Join(t.TempDir(), "mine.json")
	require.NoError(t, os.WriteFile(file, text, 0o600))

	o := run(t, 0, "bench broadcast --ranks 3"+shortSweep, "--plan", file)
	assert.Equal(t, "plan mine ", o.report(t).algos())
	assert.Equal(t, "2", o.rows()[0][4])
	assert.Contains(t, run(t, statusUsage, "bench broadcast --ranks 3 -r 0", "--plan", file).stderr, "has the root 2, not 0")
	assert.Contains(t, run(t, statusUsage, "bench broadcast --ranks 4", "--plan", file).stderr, "is for 3 ranks, not 4")

	require.NoError(t, os.WriteFile(file, text[:len(text)/2], 0o600))
	assert.Contains(t, run(t, statusUsage, "bench broadcast --ranks 3", "--plan", file).stderr, "mine.json: ")
}
