package main

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// fake is a command whose n'th sweep has the peer take 2, 8 and 1 times as long at the first
// size, and 8 times that at the second.
const fake = `#!/bin/sh
echo "$2" >>"$0.calls"
set -- "$4" $(echo 2 8 1 | cut -d' ' -f $(( ($(wc -l <"$0.calls") - 1) % 3 + 1 )))
cat >"$1" <<END
{"collective": "all_gather", "ranks": 2, "hardware": "a box", "peer": "MPI 1", "rows": [
	{"bytes": 1024, "time_us": 1.25, "busbw": 1, "peer_time_us": $(($2 * 125))e-2},
	{"bytes": 3145728, "time_us": 100000, "busbw": 1, "peer_time_us": $(($2 * 800000))}]}
END
`

func setUp(t *testing.T, script, page string) (read func() string) {
	t.Helper()
	dir := t.TempDir()
	*docs, *ibchan, *runs = dir, filepath.Join(dir, "ibchan"), 3
	require.NoError(t, os.Mkdir(filepath.Join(dir, "plots"), 0o700))
	require.NoError(t, os.WriteFile(*ibchan, []byte(script), 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "performance.md"), []byte(page), 0o600))
	return func() string {
		text, err := os.ReadFile(filepath.Join(dir, "performance.md"))
		require.NoError(t, err)
		return string(text)
	}
}

var sample = path{"some", "--flag", func(c collective, size int) (float64, error) { return c.sent * float64(size), nil }}

func TestTheMedianSweepIsPublished(t *testing.T) {
	read := setUp(t, fake, "before\n<!-- some -->\nold\n<!-- /some -->\nafter\n")
	require.NoError(t, sample.remake(t.Context()))
	require.Equal(t, "before\n<!-- some -->\n```\nibchan bench reduce_scatter --flag\n```\n"+`
On a box. A cell is ibchan / MPI 1 / the floor, in µs a call.

| Size | Reduce-scatter | Allgather | Allreduce |
|---|--:|--:|--:|
| 1 KiB | 1.2 / 2.5 / 512 | 1.2 / 2.5 / 512 | 1.2 / 2.5 / 1,024 |
| 3 MiB | 100,000 / 1,600,000 / 1,572,864 | 100,000 / 1,600,000 / 1,572,864 | 100,000 / 1,600,000 / 3,145,728 |
| **peer / ibchan, geometric mean** | **5.66** | **5.66** | **5.66** |
| worst size | 2.00 | 2.00 | 2.00 |
| the mean in 3 sweeps | 2.83 to 22.63 | 2.83 to 22.63 | 2.83 to 22.63 |

![Time and bandwidth of all_gather by size](plots/some.png)
<!-- /some -->
after
`, read())
	plot, err := os.ReadFile(filepath.Join(*docs, "plots", "some.png"))
	require.NoError(t, err)
	require.True(t, bytes.HasPrefix(plot, []byte("\x89PNG")))
}

func TestAFailureLeavesThePage(t *testing.T) {
	for want, c := range map[string]struct{ script, page string }{
		"exit status 1":   {fake + "exit 1\n", "<!-- some -->\nold\n<!-- /some -->\n"},
		"lacks the lines": {fake, "<!-- /some -->\nold\n<!-- some -->\n"},
	} {
		read := setUp(t, c.script, c.page)
		require.ErrorContains(t, sample.remake(t.Context()), want)
		require.Equal(t, c.page, read())
	}
	require.ErrorContains(t, remakeAll(t.Context(), []string{"host-nvl", "other"}), `no path "other"`)
}

func TestEveryPathHasItsPlace(t *testing.T) {
	page, err := os.ReadFile("../../docs/performance.md")
	require.NoError(t, err)
	for _, p := range paths {
		_, err := splice(string(page), p.name, "")
		require.NoError(t, err)
		require.True(t, bytes.Contains(page, []byte(p.flags+"\n")), "the table of %s is of another method", p.name)
	}
}

func TestExchangeMovesAllItsBytes(t *testing.T) {
	const n = 10 << 20
	ends, err := loopback()
	require.NoError(t, err)
	far := os.NewFile(uintptr(ends[1]), "far")
	var peer errgroup.Group
	var got int64
	peer.Go(func() error { _, err := far.Write(make([]byte, n+3)); return err })
	peer.Go(func() (err error) { got, err = io.Copy(io.Discard, far); return err })

	require.NoError(t, exchange(ends[0], make([]byte, 70000), n))
	require.NoError(t, unix.Shutdown(ends[0], unix.SHUT_WR))
	require.NoError(t, peer.Wait())
	require.NoError(t, far.Close())
	near := os.NewFile(uintptr(ends[0]), "near")
	rest, err := io.ReadAll(near)
	require.NoError(t, err)
	require.NoError(t, near.Close())
	require.Equal(t, []int{n, 3}, []int{int(got), len(rest)})
}
