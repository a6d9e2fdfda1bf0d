// Package job starts the examples' ranks, so that each example runs both alone
// and under `ibchan run`.
package job

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sync/errgroup"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/internal/place"
)

// A Body is what each rank does.
type Body func(context.Context, *ibchan.Comm) error

// Run runs this process's rank under a launcher, and is otherwise [Local].
func Run(cfg ibchan.Config, body Body) error {
	if !launched() {
		return Local(cfg, body)
	}
	ctx := context.Background()
	comm, err := ibchan.Connect(ctx, cfg)
	if err != nil {
		return err
	}
	return body.run(ctx, comm)
}

// Local runs a job of four ranks, each a goroutine.
func Local(cfg ibchan.Config, body Body) error {
	ctx := context.Background()
	comms, err := ibchan.Local(ctx, 4, cfg)
	if err != nil {
		return err
	}
	var ranks errgroup.Group
	for _, comm := range comms {
		ranks.Go(func() error { return body.run(ctx, comm) })
	}
	return ranks.Wait()
}

func (body Body) run(ctx context.Context, comm *ibchan.Comm) error {
	err := body(ctx, comm)
	if err != nil {
		comm.Abort(err) // Ranks that wait for this one return, and say why.
	}
	return errors.Join(err, comm.Close())
}

func launched() bool {
	p, err := place.Find()
	return err != nil || p.Launcher != "" // Connect reports the error.
}

// Ranks of one process that share a GPU need independent streams, or one's kernel
// could queue behind another's that is waiting for it. CUDA reads this as it starts.
func init() {
	const connections = "CUDA_DEVICE_MAX_CONNECTIONS"
	if !launched() && os.Getenv(connections) == "" {
		_ = os.Setenv(connections, "32") // The name is valid.
	}
}
