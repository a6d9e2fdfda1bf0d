// Command ibchan examines a host, checks plans, starts the ranks of a job and
// benchmarks the library.
//
// It exits with status 0 on success, 1 after a wrong result or a failed run, and
// 2 for bad usage.
package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
)

const (
	statusFailed = 1
	statusUsage  = 2
)

// An exitError ends the command with a status. Any other error is bad usage.
type exitError struct {
	status int
	cause  error // nil if it has been reported
}

func (e *exitError) Error() string { return fmt.Sprint(e.cause) }

func main() {
	root := &cobra.Command{
		Use:           "ibchan",
		Short:         "Collectives over fixed channels, between GPUs and hosts",
		SilenceErrors: true,
		SilenceUsage:  true,
		Args:          cobra.ArbitraryArgs,
		RunE: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 {
				return fmt.Errorf("unknown command %q: use bench, check, doctor or run", args[0])
			}
			return errors.New("name a command: bench, check, doctor or run")
		},
	}
	root.CompletionOptions.DisableDefaultCmd = true
	root.AddCommand(benchCommand(), checkCommand(), doctorCommand(), runCommand())
	cmd, err := root.ExecuteC()
	if err == nil {
		return
	}
	exit, ok := errors.AsType[*exitError](err)
	if !ok {
		exit = &exitError{statusUsage, fmt.Errorf("%w\nSee '%s --help'", err, cmd.CommandPath())}
	}
	if exit.cause != nil {
		fmt.Fprintln(os.Stderr, "ibchan:", strings.TrimPrefix(exit.Error(), "ibchan: "))
	}
	os.Exit(exit.status)
}
