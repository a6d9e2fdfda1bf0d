package main

import (
	"fmt"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// helpWidth is the column at which the descriptions of flags wrap.
const helpWidth = 110

// usageInSections lists a command's flags under headings, each keyed by the first of its flags.
func usageInSections(headings map[string]string) func(*cobra.Command) error {
	return func(cmd *cobra.Command) error {
		text := fmt.Sprintf("Usage:\n  %s\n\nExamples:\n%s\n", cmd.UseLine(), cmd.Example)
		section := new(pflag.FlagSet)
		cmd.Flags().VisitAll(func(f *pflag.Flag) {
			if heading, ok := headings[f.Name]; ok {
				text += section.FlagUsagesWrapped(helpWidth) + "\n" + heading + ":\n"
				section = new(pflag.FlagSet)
			}
			section.AddFlag(f)
		})
		_, err := fmt.Fprint(cmd.OutOrStderr(), text, section.FlagUsagesWrapped(helpWidth))
		return err
	}
}
