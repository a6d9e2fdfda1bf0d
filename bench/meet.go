package bench

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/internal/bytesize"
	"github.com/ibchan/ibchan/internal/hostmem"
	"github.com/ibchan/ibchan/internal/stderr"
)

// A hello is what a rank tells the others before a sweep.
type hello struct {
	Options    string
	Process    string
	Machine    string
	Place      string // identifies the GPU or the host whose memory it uses
	Hardware   string
	Release    string
	Date       time.Time
	Need, Free int
	// Multiprocessors is 0 with host memory.
	Multiprocessors int

	Routes, PeerRoutes []route
}

var processID = rand.Text()

func (r *runner) hello() (h hello, err error) {
	algorithm := "algorithm " + r.Algorithm.String()
	if r.Plan != nil {
		algorithm = fmt.Sprintf("plan %.80s", r.Plan.Name)
	}
	h.Options = fmt.Sprintf("%s -b %d -e %d -i %d -f %d -w %d -n %d -m %d -c %d -G %d -u %d -r %d -R %t -d %v -o %v, %d rounds of %d bytes, %s, peer %s %v",
		r.Collective, r.MinBytes, r.MaxBytes, r.StepBytes, r.StepFactor, r.Warmup, r.Iters, r.group(), r.Checks, r.Replays, r.Unalign, r.Root,
		r.Registered, r.Types, r.Ops, r.Rounds, r.RoundBytes, algorithm, cmp.Or(r.Peer, "none"), r.peerSettings())
	h.Process, h.Machine, h.Need = processID, lookUp("/proc/sys/kernel/random/boot_id", `(.+)`), r.need()
	h.Options += fmt.Sprintf(", -N %d -a %q -z %q -C %t -I %t -K %d -y %t, at least %g GB/s",
		r.Cycles, r.Average, r.Blocking, r.CPUTime, r.PerIteration, r.SkipIters, r.NullStream, r.MinBusBW)
	h.Release, h.Date = release(debug.ReadBuildInfo()), time.Now().UTC().Truncate(time.Second)
	if r.paged() {
		h.Options += fmt.Sprintf(", %d pages", r.pages())
	}
	if r.model() != nil {
		h.Options += fmt.Sprintf(", hidden %d", r.hidden())
	}
	if r.Wire != 0 {
		h.Options += ", wire " + r.wireName()
	}
	if r.CLibrary != "" {
		h.Options += ", through the C library"
	}
	if r.Collective == DispatchCombine {
		h.Options += fmt.Sprintf(", top %d of %d", r.topK(), r.experts())
	}
	if r.Peer == NCCL {
		h.Options += fmt.Sprintf(", blocks %d %s", r.PeerBlocks, blocksVariable())
	}
	h.Routes, h.PeerRoutes = routesOf(r.comm), routesOf(r.PeerComm)
	h.Free, err = r.freeBytes()
	r.free[0] = h.Free
	if device := r.comm.Device(); device != nil {
		h.Place, h.Hardware, h.Multiprocessors = device.UUID().String(), device.Name(), device.Multiprocessors()
		return h, err
	}
	h.Place = h.Machine
	h.Hardware = fmt.Sprintf("%s, %d cores", cmp.Or(lookUp("/proc/cpuinfo", `model name\s*: (.+)`), runtime.GOARCH), runtime.NumCPU())
	return h, nil
}

func (r *runner) freeBytes() (int, error) {
	if device := r.comm.Device(); device != nil {
		return device.FreeBytes()
	}
	return hostmem.Free(), nil
}

// meet makes sure that the ranks agree and their buffers fit, and starts the report.
func (r *runner) meet(ctx context.Context) error {
	mine, err := r.hello()
	if err != nil {
		return err
	}
	text, err := json.Marshal(mine)
	if err != nil {
		return err
	}
	texts, err := r.comm.Exchange(ctx, text)
	if err != nil {
		return err
	}
	all := make([]hello, len(texts))
	for rank, text := range texts {
		if err := json.Unmarshal(text, &all[rank]); err != nil {
			return fmt.Errorf("rank %d is not running a sweep: %w", rank, err)
		}
		if all[rank].Options != all[0].Options {
			return badOptions("rank 0 runs %.400q, but rank %d runs %.400q", all[0].Options, rank, all[rank].Options)
		}
	}
	memory := ibchan.HostMemory
	if r.comm.Device() != nil {
		memory = ibchan.GPUMemory
	}
	var processes, machines, hardware []string
	var routes, peerRoutes []route
	need, sharers, mostSharers := map[string]int{}, map[string]int{}, 0
	for rank, h := range all {
		if rank == r.comm.Rank() {
			r.localRank = sharers[h.Place]
		}
		if r.NullStream && slices.ContainsFunc(all[:rank], func(o hello) bool { return o.Process == h.Process && o.Place == h.Place }) {
			return badOptions("ranks that share a process and a GPU cannot share its null stream (-y): each would wait for the other")
		}
		processes, machines, hardware = append(processes, h.Process), append(machines, h.Machine), append(hardware, h.Hardware)
		routes, peerRoutes = append(routes, h.Routes...), append(peerRoutes, h.PeerRoutes...)
		need[h.Place] += h.Need
		sharers[h.Place]++
		mostSharers = max(mostSharers, sharers[h.Place])
	}
	fit := maxPeerBlocks
	for _, h := range all {
		fit = min(fit, r.collective().fittingBlocks(h.Multiprocessors, sharers[h.Place]))
	}
	if r.limits, err = r.blockLimits(fit, r.comm.Geometry().Channels, len(all)); err != nil {
		return err
	}
	for _, h := range all {
		for _, limit := range r.limits {
			need[h.Place] += limit.bytes()
		}
	}
	for rank, h := range all {
		if need[h.Place] > h.Free {
			return badOptions("the sweep needs %s of the %s memory that rank %d uses, but %s is free: lower the last size",
				bytesize.Format(need[h.Place]), memory, rank, bytesize.Format(h.Free))
		}
	}
	path := merge(routes)
	r.report = &Report{
		Version: Version, Release: list([]string{all[0].Release}), Date: all[0].Date,
		Collective: r.Collective, Algorithm: r.algorithmName(), Ranks: len(all), Processes: len(distinct(processes)),
		Hosts: slices.Max(r.comm.Topology().Hosts) + 1, Machines: len(distinct(machines)), Root: -1, Registered: r.Registered || r.collective().oneSided(),
		Memory: memory, Hardware: list(distinct(hardware)), Sharing: mostSharers,
		Transport: path.Transport, NIC: path.NIC, Rings: path.Rings, Doorbell: path.Doorbell, Modelled: path.Modelled,
		Geometry: Geometry(r.comm.Geometry()), Iters: r.Iters, Replays: r.Replays, Rounds: r.Rounds, Rows: []Row{},
		Average: r.Average, Blocking: r.Blocking, NullStream: r.NullStream, Wire: r.wireName(), CLibrary: r.CLibrary != "",
	}
	if r.report.Groups, err = r.meetGroups(ctx); err != nil {
		return err
	}
	if r.group() > 1 {
		r.report.AggIters = r.AggIters
	}
	if r.collective().rooted {
		r.report.Root = r.Root
	}
	if r.Peer != IBRC {
		return nil
	}
	r.report.Peer, r.report.PeerRegistered = string(IBRC), r.report.Registered
	return checkPeerRoute(path, merge(peerRoutes))
}

func distinct(names []string) []string { return slices.Compact(slices.Sorted(slices.Values(names))) }

// list joins names that came from other ranks into a bounded line.
func list(names []string) string {
	return cmp.Or(stderr.Printable(fmt.Sprintf("%.200s", strings.Join(names, "+"))), "none")
}
