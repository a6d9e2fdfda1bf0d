package main

import (
	"bytes"
	"context"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
)

// fake is a command whose n'th sweep of a collective has the peer take 2, 8 and 1 times as long at the first
// size, and 8 times that at the second.
const fake = `#!/bin/sh
for collective in $(echo "$4" | tr , ' '); do
	echo "$*" >>"$0.$collective"
	ratio=$(echo 2 8 1 | cut -d' ' -f $(( ($(wc -l <"$0.$collective") - 1) % 3 + 1 )))
	all=${all:+$all,}$(cat <<END
{"version": 1, "processes": 1, "hosts": 1, "machines": 1, "root": -1, "sharing": 1, "iters": 1, "graph_replays": 0, "rounds": 1,
	"geometry": {"channels": 1, "channel_bytes": 1, "depth": 1, "qps_per_connection": 1, "queue_depth": 1},
	"collective": "$collective", "ranks": 2, "hardware": "a box", "peer": "MPI 1", "rows": [
	{"bytes": 1024, "count": 1, "iters": 1, "algbw": 1, "time_us": 1.25, "busbw": 1, "peer_time_us": $((ratio * 125))e-2},
	{"bytes": 3145728, "count": 1, "iters": 1, "algbw": 1, "time_us": 100000, "busbw": 1, "peer_time_us": $((ratio * 800000))}]}
END
)
done
case $4 in *,*) echo "[$all]" ;; *) echo "$all" ;; esac >"$3"
`

func setUp(t *testing.T, script, page string) (read func() string) {
	t.Helper()
	dir := t.TempDir()
	*docs, *command = dir, filepath.Join(dir, "ibchan")
	require.NoError(t, os.Mkdir(filepath.Join(dir, "plots"), 0o700))
	require.NoError(t, os.WriteFile(*command, []byte(script), 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "performance.md"), []byte(page), 0o600))
	return func() string {
		text, err := os.ReadFile(filepath.Join(dir, "performance.md"))
		require.NoError(t, err)
		return string(text)
	}
}

var sample = path{
	name: "some", flags: "--flag", floor: func(l load) (float64, error) { return float64(l.sent), nil },
	ranks: pair, types: hostTypes, runs: 3,
}

func (p path) remake(ctx context.Context) error { return section{p.name, p.make}.remake(ctx) }

// plain drops the backquotes, which a raw string cannot hold.
func plain(page string) string { return strings.ReplaceAll(page, "`", "") }

func TestATableOfSeveralRanksAndTypes(t *testing.T) {
	read := setUp(t, fake, "<!-- some -->\n<!-- /some -->\n")
	p := sample
	p.ranks, p.types, p.runs = []int{2, 4}, gpuTypes, 1
	require.NoError(t, p.remake(t.Context()))
	require.Contains(t, read(), "ibchan bench reduce_scatter --ranks 2 --flag -d float\n")
	require.Contains(t, plain(read()), `
| | 2 ranks | 4 ranks |
|---|--:|--:|
| reduce_scatter | 5.66 (2.00) | 2.83 (1.00) |
| reduce_scatter, bfloat16 | 22.63 (8.00) | 5.66 (2.00) |
| all_gather | 5.66 (2.00) | 2.83 (1.00) |
`)
	require.Contains(t, plain(read()), "With 4 ranks, all_reduce takes 1.2 µs at 1 KiB (peer 1.2, floor 1,536) and")
	calls, err := os.ReadFile(*command + ".all_reduce")
	require.NoError(t, err)
	require.Regexp(t, `\nbench -J \S+ reduce_scatter,all_gather,all_reduce --ranks 4 --flag -d bfloat16\n$`, string(calls))
}

func TestKernelsCompile(t *testing.T) {
	gputest.RequireNVRTC(t)
	_, err := gpu.Compile(kernelSource, gpu.CompileOptions{Arch: "sm_90", CacheDir: gpu.NoCache})
	require.NoError(t, err)
}

func TestTheFloorWritesAllItsBytesOnGPU(t *testing.T) {
	device := gputest.Require(t)
	gputest.RequireNVRTC(t)
	for _, n := range [][2]int{{16, 5<<20 + 16}, {9 << 20, 3<<20 + 32}} {
		read, written := n[0], n[1]
		memory, err := device.AllocPinned(read + written + wordBytes)
		require.NoError(t, err)
		rest := memory.Bytes()[read:]
		copy(rest, bytes.Repeat([]byte{0xa5}, len(rest)))
		require.NoError(t, withKernel("touch", func(kernel *gpu.Kernel, stream gpu.Stream) error {
			_, err := touch(kernel, stream, 1, memory.Ptr(), read, written)
			return err
		}))
		require.Equal(t, written, bytes.IndexByte(rest, 0xa5))
		require.NoError(t, memory.Close())
	}
}

func TestTheMedianSweepIsPublished(t *testing.T) {
	read := setUp(t, fake, "before\n<!-- some -->\nold\n<!-- /some -->\nafter\n")
	require.NoError(t, sample.remake(t.Context()))
	require.Equal(t, `before
<!-- some -->

ibchan bench reduce_scatter --ranks 2 --flag


| | 2 ranks | Range of 3 sweeps |
|---|--:|--:|
| reduce_scatter | 5.66 (2.00) | 2.83 to 22.63 |
| all_gather | 5.66 (2.00) | 2.83 to 22.63 |
| all_reduce | 5.66 (2.00) | 2.83 to 22.63 |

On a box, against MPI 1. With 2 ranks, all_reduce takes 1.2 µs at 1 KiB (peer 2.5, floor 1,024) and 100,000 µs at 3 MiB (peer 1,600,000, floor 3,145,728).
[Plot](plots/some.png)
<!-- /some -->
after
`, plain(read()))
	plot, err := os.ReadFile(filepath.Join(*docs, "plots", "some.png"))
	require.NoError(t, err)
	require.True(t, bytes.HasPrefix(plot, []byte("\x89PNG")))
}

func TestASurveyShowsTheJobThatFailed(t *testing.T) {
	read := setUp(t, fake+`[ "$7" != 4 ]`, "<!-- some -->\n<!-- /some -->\n")
	s := survey{name: "some", flags: "--flag", jobs: []string{"2", "4", "8"}, collectives: surveyed[:3]}
	require.ErrorContains(t, section{s.name, s.make}.remake(t.Context()), "all_gather,all_reduce of 4 ranks: exit status 1")
	require.Contains(t, read(), "ibchan bench reduce_scatter --flag --ranks 2\n")
	require.Contains(t, plain(read()), "| all_gather | 5.66 (2.00) | failed | 2.83 (1.00) |\n")
	require.Contains(t, plain(read()), "all_reduce takes 1.2 µs at 1 KiB (peer 1.2) and 100,000 µs at 3 MiB (peer 800,000).")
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
	require.ErrorContains(t, remakeAll(t.Context(), []string{"host-nvl", "other"}), `no section "other"`)
}

func TestEveryPathHasItsPlace(t *testing.T) {
	page, err := os.ReadFile("../../../docs/performance.md")
	require.NoError(t, err)
	for _, s := range sections() {
		_, err := splice(string(page), s.name, "")
		require.NoError(t, err)
	}
	for _, p := range paths {
		args := p.args(p.ranks[0], p.types[0])
		require.True(t, bytes.Contains(page, []byte(strings.Join(args, " ")+"\n")), "the table of %s is of another method", p.name)
	}
}

func TestReadmeHasThePagesRatios(t *testing.T) {
	const page = "<!-- gpu-shaped -->\n| | 2x4 | 4x2 |\n| `reduce` | 0.94 (0.56) | 0.61 (0.26) |\n<!-- /gpu-shaped -->\n" +
		"<!-- host-tcp -->\n| `all_gather` | 1.1 (0.9) | 1.0 to 1.2 |\n<!-- /host-tcp -->\n"
	require.Contains(t, gpuSummary(page), "| `reduce` | 0.94 (0.56) | 0.61 (0.26) |\n| `gather` |  |  |\n")
	require.Contains(t, hostSummary(page), "| `all_gather` |  | 1.1 (0.9) |\n")

	published, err := os.ReadFile("../../../docs/performance.md")
	require.NoError(t, err)
	readme, err := os.ReadFile("../../../README.md")
	require.NoError(t, err)
	want, err := summarize(string(readme), string(published))
	require.NoError(t, err)
	require.Equal(t, want, string(readme), "run `go run ./internal/cmd/figures`")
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

// fakeTorchrun has NCCL take 2 and 8 times as long as ibchan, for one collective of one case.
const fakeTorchrun = `#!/bin/sh
for file; do :; done
case "$6 $LD_PRELOAD" in
"ibchan /"*/libibchan_nccl.so) set 1 10 ;;
"nccl /absent/libnccl.so.2") set 2 80 ;;
*) exit 1 ;;
esac
cat >"$file" <<END
{"hardware": "a box", "library": "library $1", "rows": [
	{"case": "3,int8,odd", "collective": "all_reduce", "bytes": 1024, "time_us": $1},
	{"case": "3,int8,odd", "collective": "all_reduce", "bytes": 2048, "time_us": $2}]}
END
`

func TestPyTorchsJobsArePaired(t *testing.T) {
	read := setUp(t, fakeTorchrun, "<!-- some -->\n<!-- /some -->\n")
	*torchrun = *command
	t.Setenv("IBCHAN_LIBNCCL", "/absent/libnccl.so.2")
	require.NoError(t, section{"some", pytorchSection}.remake(t.Context()))
	require.Contains(t, read(), "| | 2 ranks, float32, eager | 3 ranks, int8, odd |")
	require.Contains(t, plain(read()), "| all_reduce |  | 4.00 (2.00) |  |  |  |\n")
	require.Contains(t, plain(read()), "On a box, against library 2. With 3 ranks, all_reduce takes 1.0 µs at 1 KiB (peer 2.0) and 10.0 µs at 2 KiB (peer 80.0).")

	t.Setenv("IBCHAN_LIBNCCL", "/absent/other.so")
	require.ErrorContains(t, section{"some", pytorchSection}.remake(t.Context()), "on nccl: exit status 1")
}
