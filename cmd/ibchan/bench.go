package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/bench"
	"github.com/ibchan/ibchan/internal/cli/launch"
	"github.com/ibchan/ibchan/internal/env"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/private"
	"github.com/ibchan/ibchan/internal/stderr"
)

const (
	// childVariable marks a rank that ibchan bench started.
	childVariable = "IBCHAN_BENCH_CHILD"
	// A child has a status of its own for bad usage, since a Go crash also gives 2.
	statusChildUsage = 64
	// closeTime bounds the closing of a failed job, whose GPU may never come to rest.
	closeTime = 5 * time.Second
)

func isChild() bool { return os.Getenv(childVariable) != "" }

// start does work in each process of the job, once the first has checked that its files can be written.
func (b *benchmark) start(ctx context.Context, checkOutputs func() error, work func(context.Context) error) error {
	if isChild() && b.options.Peer == bench.MPI {
		if err := takeMPIRank(); err != nil {
			return failed(err)
		}
	}
	if b.first() {
		if err := checkOutputs(); err != nil {
			return err
		}
	}
	if b.ranks > 0 && !b.inProcess && !isChild() {
		return b.spawn(ctx)
	}
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	err := work(ctx)
	if err == nil {
		return nil
	}
	return b.exitFor(err, ctx.Err() != nil)
}

func (b *benchmark) exitFor(err error, interrupted bool) *exitError {
	exit := &exitError{status: statusFailed, cause: b.withRank(err), rank: b.failure}
	exit.rank.interrupted = interrupted
	usage := errors.Is(err, ibchan.ErrInvalid) && !errors.Is(err, bench.ErrWrong)
	if usage && isChild() {
		exit.status = statusChildUsage
	} else if usage {
		exit.status = statusUsage
	}
	return exit
}

// spawn runs this same command line once for each process of the job.
func (b *benchmark) spawn(ctx context.Context) error {
	self, err := os.Executable()
	job := launch.Job{
		Ranks: b.ranks / b.perProcess, Path: self, Args: os.Args[1:], Stdout: os.Stdout, Stderr: os.Stderr,
		Env: []string{childVariable + "=1"},
	}
	if err == nil && b.options.Peer == bench.MPI {
		job, err = b.underMPIRun(job)
	}
	if err == nil {
		err = launch.Run(ctx, job)
	}
	rank, exited := errors.AsType[*launch.ExitError](err)
	switch {
	case exited && rank.Code() == statusChildUsage:
		return &exitError{status: statusUsage}
	case exited && rank.Code() == statusFailed:
		return &exitError{status: statusFailed}
	}
	return failed(err)
}

func (b *benchmark) sweep(ctx context.Context) error {
	reports, err := b.measure(ctx)
	if b.first() && slices.ContainsFunc(reports, func(r *bench.Report) bool { return len(r.Rows) > 0 }) {
		failure := b.writeOutputs(reports)
		b.failure.own, err = b.failure.own || failure != nil, errors.Join(err, failure)
	}
	return err
}

// measure runs this process's ranks and returns the reports of the first.
func (b *benchmark) measure(ctx context.Context) ([]*bench.Report, error) {
	if err := b.prepareProcess(); err != nil {
		return nil, err
	}
	comms, err := b.connect(ctx, b.config)
	if err != nil {
		return nil, b.suggestModel(err)
	}
	// No kernel waits until all of these are connected and loaded, and none is
	// closed until every rank is done.
	groups, err := b.split(ctx, comms)
	if err == nil {
		err = b.makeBuiltin(slices.Concat(groups, comms)[0].Topology().Hosts)
	}
	if err == nil && b.flaps > 0 {
		_, err = onEach(comms, func(_ int, comm *ibchan.Comm) (struct{}, error) { return struct{}{}, checkFlaps(ctx, comm) })
	}
	if err != nil {
		return nil, closeAll(slices.Concat(groups, comms), err)
	}
	var peers []*ibchan.Comm
	if b.options.Peer == bench.IBRC {
		if peers, err = b.connect(ctx, b.peerConfig()); err != nil {
			return nil, closeAll(comms, fmt.Errorf("--vs ibrc: %w", err))
		}
	}
	var flapping sync.WaitGroup
	sweeping, stopFlaps := context.WithCancel(ctx)
	if b.first() && b.flaps > 0 {
		flapping.Go(func() {
			if private.Of(comms[0]).FlapPorts(sweeping, b.flaps) == 0 {
				stderr.Printf("--flaps took no port down, since the sweep sent too little through a NIC: raise -n")
			}
		})
	}
	reports, err := onEach(comms, func(i int, comm *ibchan.Comm) ([]*bench.Report, error) {
		suite := b.suite()
		if peers != nil {
			suite.PeerComm = peers[i]
		}
		if groups == nil {
			return bench.RunSuite(ctx, comm, suite)
		}
		if suite.Parent = comm; comm.Rank() != 0 {
			suite.Table, suite.Progress = nil, nil
		}
		reports, err := bench.RunSuite(ctx, groups[i], suite)
		return reports, rejoin(ctx, comm, err)
	})
	stopFlaps()
	flapping.Wait()
	b.failure.shared = reachedRank0(comms[0], err)
	failure := b.saveTrace(ctx, comms, err)
	b.failure.own = b.first() && failure != nil
	return reports, closeAll(slices.Concat(groups, comms, peers), errors.Join(err, failure))
}

// checkFlaps refuses --flaps on every rank if rank 0 has no link to take down.
func checkFlaps(ctx context.Context, comm *ibchan.Comm) error {
	var refusal []byte
	if !private.Of(comm).CanFailOver() {
		refusal = []byte("--flaps needs a link that can fail over, and rank 0 has none: use --transport ibrc, and leave IBCHAN_FAILOVER on")
	}
	all, err := comm.Exchange(ctx, refusal)
	if err == nil && len(all[0]) > 0 {
		return fault.New(ibchan.ErrInvalid, "%s", all[0])
	}
	return err
}

// onEach calls f for all of this process's ranks at once, and returns the result of the first and the first error.
func onEach[T any](comms []*ibchan.Comm, f func(i int, comm *ibchan.Comm) (T, error)) (T, error) {
	results, errs := make([]T, len(comms)), make([]error, len(comms))
	var wg sync.WaitGroup
	for i, comm := range comms {
		wg.Go(func() { results[i], errs[i] = f(i, comm) })
	}
	wg.Wait()
	return results[0], cmp.Or(errs...)
}

func (b *benchmark) connect(ctx context.Context, cfg ibchan.Config) ([]*ibchan.Comm, error) {
	if !env.Verbose() { // With no logger, the library then prints its paths as well.
		cfg.Logger = stderr.Warnings()
	}
	if b.inProcess {
		return ibchan.Local(ctx, b.size(), cfg)
	}
	comms := make([]*ibchan.Comm, b.perProcess)
	ranks, ctx := errgroup.WithContext(ctx)
	for i := range comms {
		cfg := cfg
		private.OptionsOf(&cfg).PerProcess, private.OptionsOf(&cfg).InProcess = len(comms), i
		ranks.Go(func() (err error) {
			comms[i], err = ibchan.Connect(ctx, cfg)
			return err
		})
	}
	if err := ranks.Wait(); err != nil {
		return nil, closeAll(comms, err)
	}
	return comms, nil
}

// closeAll returns the job's error, or else the first from closing. It skips the communicators that were never made.
func closeAll(comms []*ibchan.Comm, err error) error {
	comms = slices.DeleteFunc(slices.Clone(comms), func(c *ibchan.Comm) bool { return c == nil })
	closed := make(chan error, len(comms))
	for _, comm := range comms {
		go func() { closed <- comm.Close() }()
	}
	var giveUp <-chan time.Time
	if err != nil {
		giveUp = time.After(closeTime)
	}
	for range comms {
		select {
		case failure := <-closed:
			err = cmp.Or(err, failure)
		case <-giveUp:
			return err
		}
	}
	return err
}
