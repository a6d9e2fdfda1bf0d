package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/ibchan/ibchan/internal/cli/launch"
)

func runCommand() *cobra.Command {
	job := launch.Job{Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr, Adopt: true}
	cmd := &cobra.Command{
		Use:   "run -n N [--keep-going] [--] PROGRAM [ARG...]",
		Short: "Run a program as N ranks on this host",
		Long: `Run a program as N ranks on this host.

Each gets IBCHAN_RANK, IBCHAN_SIZE, IBCHAN_LOCAL_RANK, IBCHAN_ADDR and
IBCHAN_SECRET, from which ibchan.Connect finds the others. The first rank to
fail ends the job and gives it its exit status. With --keep-going the other
ranks run on, so that they can call Shrink.`,
		Example:               "  ibchan run -n 4 ./train --epochs 3",
		DisableFlagsInUseLine: true,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := checkRanks("-n", job.Ranks); err != nil {
				return err
			}
			if len(args) == 0 {
				return errors.New("name the program to run")
			}
			job.Path, job.Args = args[0], args[1:]
			if _, err := exec.LookPath(job.Path); err != nil {
				return err
			}
			if !launch.IsGuarded() {
				return guardJob()
			}
			err := launch.Run(cmd.Context(), job)
			if rank, ok := errors.AsType[*launch.ExitError](err); ok {
				return &exitError{status: rank.Code(), cause: err}
			}
			return failed(err)
		},
	}
	cmd.Flags().SetInterspersed(false) // Flags after the program are its own.
	cmd.Flags().IntVarP(&job.Ranks, "ranks", "n", 0, "start `N` ranks (required)")
	cmd.Flags().BoolVar(&job.KeepGoing, "keep-going", false, "leave the other ranks running when one fails")
	return cmd
}

// guardJob has a second process run the job, and exits as that does.
func guardJob() error {
	status, err := launch.Guard()
	if err != nil || status == 0 {
		return failed(err)
	}
	exit := &exitError{status: launch.Code(status)}
	if status.Signaled() {
		exit.cause = fmt.Errorf("the process that watched the ranks was ended by %s", unix.SignalName(status.Signal()))
	}
	return exit
}

func checkRanks(flag string, n int) error {
	if n < 1 || n > launch.MaxRanks {
		return fmt.Errorf("give %s a number of ranks from 1 to %d, not %d", flag, launch.MaxRanks, n)
	}
	return nil
}
