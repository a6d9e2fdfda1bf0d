package main

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/ibchan/ibchan/bench"
	"github.com/ibchan/ibchan/internal/bytesize"
)

const (
	shapedRig = "scripts/shaped-hosts"
	// The links are slow enough that they bound a long call, even where all ranks share two cores.
	shapedRate      = "1gbit"
	shapedByteRate  = 125 // bytes in a microsecond
	shapedFlags     = "--memory host -b 1M -e 16M -f 16 -n 5 -w 1 --rounds 3"
	shapedRankCount = 8
)

// shapedSection sweeps each collective on hosts whose links are the bottleneck.
func shapedSection(ctx context.Context) (string, []byte, error) {
	var table strings.Builder
	var hardware string
	for _, hosts := range []int{2, 4} {
		layout := fmt.Sprintf("%dx%d", hosts, shapedRankCount/hosts)
		for _, c := range collectives {
			report, err := runBench(ctx, nil, slices.Concat([]string{c.name}, strings.Fields(shapedFlags)), shapedRig, layout, shapedRate)
			if err != nil {
				return "", nil, fmt.Errorf("%s on %s: %w", c.name, layout, err)
			}
			if report.Hosts != hosts {
				return "", nil, fmt.Errorf("%s on %s: the ranks saw %d hosts", c.name, layout, report.Hosts)
			}
			hardware = report.Hardware
			for _, row := range report.Rows {
				fmt.Fprintf(&table, "| %s | %s | %s |\n", layout, c.title, shapedCells(c, hosts, row))
			}
		}
	}
	return fmt.Sprintf("```\n%s 2x4 %s ibchan bench %s %s\n```\n\nOn %s.\n\n", shapedRig, shapedRate, collectives[0].name, shapedFlags, hardware) +
		"| Hosts x ranks | Collective | Size | µs a call | Bytes by NIC, over the least | Share of the link's rate |\n| --- | --- | --: | --: | --: | --: |\n" +
		table.String(), nil, nil
}

// shapedCells compares a row with the least that a host must send, which is what a rank must send in a job of a rank a host.
func shapedCells(c collective, hosts int, row bench.Row) string {
	least := float64(c.load(hosts, row.Bytes).sent)
	return fmt.Sprintf("%s | %s | %.2f | %.0f%%", bytesize.Format(row.Bytes), micros(row.Micros),
		float64(*row.NICBytes)/float64(hosts)/least, 100*least/shapedByteRate/row.Micros)
}
