package bench

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/moe"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/quick"
)

// dispatchCombine is the model of [DispatchCombine].
type dispatchCombine struct{}

func (o Options) experts() int { return cmp.Or(o.Experts, 256) }
func (o Options) topK() int    { return cmp.Or(o.TopK, min(8, o.experts())) }

func (o Options) dispatcherConfig() moe.Config {
	return moe.Config{Experts: o.experts(), TopK: o.topK(), Hidden: o.hidden(), MaxTokens: o.mostTokens(ibchan.BFloat16), Packed: true}
}

func (dispatchCombine) defaults() (int, []ibchan.DataType) {
	return 7168, []ibchan.DataType{ibchan.BFloat16}
}

func (dispatchCombine) validate(o Options, ranks int) error {
	if err := o.dispatcherConfig().Validate(ranks); err != nil {
		return badOptions("%s: %w", o.Collective, err)
	}
	if o.topK() > o.experts() {
		return badOptions("a token cannot name %d (--top-k) of %d experts (--experts)", o.topK(), o.experts())
	}
	return nil
}

// need counts the tokens and their sums, the experts' inputs and results, and the dispatcher's own memory.
func (dispatchCombine) need(r *runner) int {
	ranks, tokens := r.comm.Size(), r.mostTokens(ibchan.BFloat16)
	rows := ranks * tokens * r.topK() * quick.CeilDiv(r.experts(), ranks) / r.experts()
	return (2*tokens + 2*rows + 2*ranks*tokens) * (2*r.hidden() + 16*r.topK())
}

func (dispatchCombine) enter(ctx context.Context, r *runner, comm *ibchan.Comm, stream gpu.Stream) (*entrant, error) {
	cfg := r.dispatcherConfig()
	d, err := moe.New(ctx, comm, cfg)
	if err != nil {
		return nil, err
	}
	r.closers = append(r.closers, d)
	r.report.Hidden, r.report.Experts, r.report.TopK = cfg.Hidden, cfg.Experts, cfg.TopK
	w := &routed{cfg: cfg, comm: comm, mem: r.mem, dispatcher: d.On(stream), routing: newRouting(cfg, r.seat(), d.LocalExperts())}
	// A token goes through a relay on each other host.
	return &entrant{work: w, timed: w.run, checked: w.run, method: always(method{algorithm: "relay", protocol: channel.Simple})}, w.alloc()
}

// A pick is the k'th expert of a source's token.
type pick struct{ source, token, k int }

// A routing has each token name distinct experts, evenly at random. A size uses each rank's first tokens.
type routing struct {
	// experts and weights are this rank's.
	experts, weights []float64
	// picks has those of each local expert, in the order of its rows.
	picks [][]pick
}

func newRouting(cfg moe.Config, at seat, localExperts int) routing {
	r, random := routing{picks: make([][]pick, localExperts)}, rand.New(rand.NewPCG(1, 2))
	var experts []int
	for source := range at.ranks {
		for token := range cfg.MaxTokens {
			for experts = experts[:0]; len(experts) < cfg.TopK; {
				if expert := random.IntN(cfg.Experts); !slices.Contains(experts, expert) {
					experts = append(experts, expert)
				}
			}
			for k, expert := range experts {
				weight := [...]float64{-2, -1, 1, 2}[random.IntN(4)]
				if source == at.rank {
					r.experts, r.weights = append(r.experts, float64(expert)), append(r.weights, weight)
				}
				if expert/localExperts == at.rank {
					r.picks[expert%localExperts] = append(r.picks[expert%localExperts], pick{source, token, k})
				}
			}
		}
	}
	return r
}

// rows returns the pick of each row of a dispatch's output, and each local expert's count.
func (r *routing) rows(tokens int) (rows []pick, counts []float64) {
	for _, picks := range r.picks {
		picks = slices.DeleteFunc(slices.Clone(picks), func(p pick) bool { return p.token >= tokens })
		rows, counts = append(rows, picks...), append(counts, float64(len(picks)))
	}
	return rows, counts
}
