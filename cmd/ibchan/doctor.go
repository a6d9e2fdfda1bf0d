package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/ibchan/ibchan/internal/doctor"
)

func doctorCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Describe this host's GPUs and NICs, and try each transport",
		Long: `Describe this host's GPUs and NICs, and try each transport between two ranks.

For a transport that does not work it says why, and what to change. That is not
a failure of the command, whose exit status stays 0.

ibgda has not run on ConnectX hardware: make validate-ibgda checks it on a host that has some.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := separateStreams(); err != nil {
				return &exitError{statusFailed, err}
			}
			report := doctor.Examine(cmd.Context())
			write := report.WriteText
			if asJSON {
				write = report.WriteJSON
			}
			if err := write(os.Stdout); err != nil {
				return &exitError{statusFailed, err}
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "write the report as JSON")
	return cmd
}
