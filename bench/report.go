package bench

import (
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/internal/bytesize"
)

// A Report says what really ran and what was measured. It is meant for encoding/json.
// It is the caller's own, and may be read and plotted concurrently.
type Report struct {
	Version int `json:"version"`
	// Release is the version of ibchan on rank 0, and Date when the sweep began there. Earlier reports have neither.
	Release    string     `json:"release,omitempty"`
	Date       time.Time  `json:"date,omitzero"`
	Collective Collective `json:"collective"`
	// Algorithm is the one that was asked for, such as "auto", or "plan" and the name of one. Earlier reports have none.
	Algorithm string `json:"algorithm,omitempty"`
	// Wire, if set, is the type in which ibchan sent the rows' elements.
	Wire string `json:"wire,omitempty"`
	// CLibrary says that ibchan was called through its C library. The report then has no counters.
	CLibrary bool `json:"c_library,omitempty"`
	Ranks    int  `json:"ranks"`
	// Groups, if above 0, counts the communicators of [Options.Parent] that ran this sweep at once.
	Groups    int `json:"groups,omitempty"`
	Processes int `json:"processes"`
	// Hosts counts those that the ranks see. It is above Machines if some are posed.
	Hosts      int           `json:"hosts"`
	Machines   int           `json:"machines"`
	Root       int           `json:"root"` // -1 if there is none
	Registered bool          `json:"registered"`
	Memory     ibchan.Memory `json:"memory"`
	Hardware   string        `json:"hardware"`
	// Sharing is the most ranks on one GPU or, with host memory, on one host.
	Sharing int `json:"sharing"`
	// Transport, NIC, Rings and Doorbell are each "none", or the names in use joined by "+".
	Transport string `json:"transport"`
	NIC       string `json:"nic"`
	Rings     string `json:"rings"`
	Doorbell  string `json:"doorbell"`
	// Modelled says that software played the mlx5 NIC of IBGDA.
	Modelled bool     `json:"modelled"`
	Geometry Geometry `json:"geometry"`
	Iters    int      `json:"iters"`
	// AggIters, if above 0, is the calls that each of Iters stands for, made as a group.
	AggIters int `json:"agg_iters,omitempty"`
	// Pages, if above 0, is those in each of Iters. A row's size and time are those of one page.
	Pages int `json:"pages,omitempty"`
	// Hidden, Experts and TopK are as in [Options], with the defaults filled in, for the collectives that have them.
	Hidden  int `json:"hidden,omitempty"`
	Experts int `json:"experts,omitempty"`
	TopK    int `json:"top_k,omitempty"`
	Replays int `json:"graph_replays"` // of a round's calls; 0 without graphs
	Rounds  int `json:"rounds"`
	// These three are as in [Options].
	Average    Average  `json:"average,omitempty"`
	Blocking   Blocking `json:"blocking,omitempty"`
	NullStream bool     `json:"null_stream,omitempty"`

	Peer    string   `json:"peer,omitempty"`     // "ibrc", or a library's name and version
	PeerEnv []string `json:"peer_env,omitempty"` // that library's variables on this rank
	// PeerRegistered says that the peer's buffers are in windows on this rank.
	PeerRegistered bool `json:"peer_registered,omitempty"`
	// PeerRefused says why NCCL would not run in a setting, for some type or operator.
	PeerRefused map[PeerAlgorithm]string `json:"peer_refused,omitempty"`
	// Counters is nil if the sweep ended early. PeerCounters is for the peer "ibrc".
	Counters     *Counters `json:"counters,omitempty"`
	PeerCounters *Counters `json:"peer_counters,omitempty"`
	Rows         []Row     `json:"rows"`
	Error        string    `json:"error,omitempty"` // why rows are missing
}

// Geometry is the [ibchan.Geometry] that a sweep ran with.
type Geometry struct {
	Channels         int `json:"channels"`
	ChannelBytes     int `json:"channel_bytes"`
	Depth            int `json:"depth"`
	QPsPerConnection int `json:"qps_per_connection"` //nolint:revive // QPs is a plural, not queries per second.
	QueueDepth       int `json:"queue_depth"`
}

// A Row is one size, type and operator.
type Row struct {
	Bytes int    `json:"bytes"`
	Count int    `json:"count"` // elements in a rank's block, or their mean
	Type  string `json:"type"`
	Op    string `json:"redop"`
	Algo  string `json:"algo"`
	Iters int    `json:"iters"` // calls in a round, or groups of them
	// Protocol is "simple", "ll" or "zero_copy". Puts, signals and earlier reports have none.
	Protocol string `json:"protocol,omitempty"`
	// NICBytes is the payload that all ranks send through NICs in one call out of place, by their links'
	// counters. It is nil if the job uses no NIC, and in earlier reports.
	NICBytes *int `json:"nic_bytes,omitempty"`

	Result          // out of place
	InPlace *Result `json:"in_place,omitempty"` // nil for what cannot run so

	PeerMicros float64 `json:"peer_time_us,omitempty"` // out of place
	PeerWrong  *int    `json:"peer_wrong,omitempty"`   // out of place and, if it can run so, in place
	// PeerTimes has NCCL's time by each algorithm that ran, with its best blocks. PeerAlgo names the fastest.
	PeerTimes map[PeerAlgorithm]float64 `json:"peer_times_us,omitempty"`
	PeerAlgo  PeerAlgorithm             `json:"peer_algo,omitempty"`
	// PeerBlocks names the blocks of PeerMicros: a number, a range such as "1-64" that NCCL chose
	// from, or "env" if a variable of NCCL's set them. Earlier reports have none.
	PeerBlocks string `json:"peer_blocks,omitempty"`
	// PeerTimesByBlocks has all of NCCL's times, by such a name and then by algorithm.
	PeerTimesByBlocks map[string]map[PeerAlgorithm]float64 `json:"peer_times_by_blocks_us,omitempty"`
}

// kind names the type, and the operator if there is one.
func (r *Row) kind() string { return strings.TrimSuffix(r.Type+" "+r.Op, " "+string(noOp)) }

func (r *Row) addPeer(setting PeerAlgorithm, blocks string, micros float64) {
	if r.PeerMicros == 0 || micros < r.PeerMicros {
		r.PeerMicros, r.PeerAlgo, r.PeerBlocks = micros, setting, blocks
	}
	if setting == "" {
		return
	}
	if best, ran := r.PeerTimes[setting]; !ran || micros < best {
		r.PeerTimes = with(r.PeerTimes, setting, micros)
	}
	r.PeerTimesByBlocks = with(r.PeerTimesByBlocks, blocks, with(r.PeerTimesByBlocks[blocks], setting, micros))
}

// with sets a key of a map, which it makes if that is nil.
func with[K comparable, V any](m map[K]V, key K, value V) map[K]V {
	if m == nil {
		m = make(map[K]V)
	}
	m[key] = value
	return m
}

// A Result is the time of a call, its bandwidths in 10⁹ bytes a second, and
// the wrong elements on all ranks.
type Result struct {
	Micros float64 `json:"time_us"`
	AlgBW  float64 `json:"algbw"`
	BusBW  float64 `json:"busbw"`
	Wrong  *int    `json:"wrong"` // nil if nothing was checked
	// CPUMicros is the part of Micros that it took to queue a call, with [Options.CPUTime].
	CPUMicros float64 `json:"cpu_time_us,omitempty"`
	// Iterations is nil without [Options.PerIteration].
	Iterations *Spread `json:"iterations,omitempty"`
}

func (r *Report) wrong() (ours, theirs int) {
	add := func(sum, n *int) {
		if n != nil {
			*sum += *n
		}
	}
	for _, row := range r.Rows {
		add(&ours, row.Wrong)
		add(&theirs, row.PeerWrong)
		if row.InPlace != nil {
			add(&ours, row.InPlace.Wrong)
		}
	}
	return ours, theirs
}

func (r *Report) meanBusBW() float64 {
	var sum, n float64
	for _, row := range r.Rows {
		sum, n = sum+row.BusBW, n+1
		if row.InPlace != nil {
			sum, n = sum+row.InPlace.BusBW, n+1
		}
	}
	return sum / n
}

// MeanRatio returns the geometric mean of the peer's time over ours, and the
// rows in it. Empty calls are left out. Without such rows the mean is NaN.
func (r *Report) MeanRatio() (mean float64, rows int) {
	for _, row := range r.Rows {
		if (row.Bytes > 0 || r.Collective == Barrier) && row.PeerMicros > 0 {
			mean, rows = mean+math.Log(row.PeerMicros/row.Micros), rows+1
		}
	}
	return math.Exp(mean / float64(rows)), rows
}

// name tells a sweep from the others of a suite.
func (r *Report) name() string { return string(r.Collective) + r.variant() }

// variant names the algorithm, the wire and the root, where they are not the usual ones.
func (r *Report) variant() (text string) {
	if r.Algorithm != "" && r.Algorithm != "auto" {
		text = " by " + r.Algorithm
	}
	if r.Wire != "" {
		text += " as " + r.Wire
	}
	if r.Root > 0 {
		text += fmt.Sprint(" with root ", r.Root)
	}
	return text
}

func (r *Report) geometry() string {
	g := r.Geometry
	return fmt.Sprintf("%s of %s, depth %d, %s a connection, queue depth %d",
		counted(g.Channels, "channel", "s"), bytesize.Format(g.ChannelBytes), g.Depth, counted(g.QPsPerConnection, "QP", "s"), g.QueueDepth)
}

// timingNotes has a label and a remark for each way in which the calls were not timed as by default.
func (r *Report) timingNotes() (notes [][2]string) {
	note := func(applies bool, label, text string) {
		if applies {
			notes = append(notes, [2]string{label, text})
		}
	}
	note(r.Pages > 0, "pages", fmt.Sprintf("%d scattered in each request; a size and a time are those of one page, and the algorithm is their path", r.Pages))
	note(r.Wire != "", "wire", "ibchan sends "+r.Wire+", rounded stochastically, and adds in float32")
	note(r.CLibrary, "interface", "ibchan is called through its C library, which does not say what algorithm it chooses")
	note(r.Hidden > 0, "tokens", fmt.Sprintf("of %d elements; a size is a rank's input", r.Hidden))
	note(r.Experts > 0, "experts", fmt.Sprintf("each token names %d of %d at random; a time is that of a dispatch and a combine", r.TopK, r.Experts))
	note(r.AggIters > 1, "groups", fmt.Sprintf("each of those is a group of %d calls; a time is that of one call", r.AggIters))
	note(r.Replays > 0, "graphs", fmt.Sprintf("a round is %s of a graph of its calls; checked calls are replayed too", counted(r.Replays, "replay", "s")))
	note(r.Blocking == WaitOnly, "blocking", "each iteration is waited for")
	note(r.Blocking == WaitAndBarrier, "blocking", "each iteration is waited for, and followed by a barrier that is in the time")
	note(r.Blocking == WaitAndUntimedBarrier, "blocking", "each iteration is waited for, and followed by a barrier that is not in the time")
	note(r.Average == Rank0, "average", "a round's time is rank 0's")
	note(r.Average == Fastest, "average", "a round's time is the fastest rank's")
	note(r.Average == Slowest, "average", "a round's time is the slowest rank's")
	note(r.NullStream, "stream", "the calls are on the null stream")
	note(r.Groups > 0, "split", fmt.Sprintf("%d groups of ranks ran at once", r.Groups))
	return notes
}

// hardware and path say in words where the figures come from.
func (r *Report) hardware() string {
	place := "host"
	if r.Memory == ibchan.GPUMemory {
		place = "GPU"
	}
	text := r.Hardware
	if r.Sharing > 1 {
		text += fmt.Sprintf(" (%d ranks share one %s)", r.Sharing, place)
	}
	if r.Hosts > r.Machines {
		text += fmt.Sprintf(", posing as %d hosts", r.Hosts)
	} else if r.Hosts > 1 {
		text += fmt.Sprintf(", on %d hosts", r.Hosts)
	}
	return text
}

func (r *Report) path() string {
	if r.NIC == "none" {
		return r.Transport
	}
	nic := r.NIC
	if strings.Contains(nic, "sim") {
		nic += " (simulated)"
	} else if strings.Contains(nic, "tcp") {
		nic += " (software, not RDMA)"
	}
	transport := r.transport()
	if r.Doorbell != "none" {
		transport += ", " + r.Doorbell + " doorbell"
	}
	return fmt.Sprintf("%s, NIC %s, rings in %s memory", transport, nic, r.Rings)
}

func (r *Report) transport() string {
	if r.Modelled {
		return r.Transport + " (modelled)"
	}
	return r.Transport
}

const modelWarning = "software plays the mlx5 NIC, so these times say nothing of ConnectX"
