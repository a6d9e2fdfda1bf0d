package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// remakeReadme copies the headline ratios from the page of figures to the README beside its folder.
func remakeReadme() error {
	page, err := os.ReadFile(filepath.Join(*docs, "performance.md"))
	if err != nil {
		return err
	}
	file := filepath.Join(*docs, "..", "README.md")
	readme, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	remade, err := summarize(string(readme), string(page))
	if err != nil {
		return fmt.Errorf("%s: %w", file, err)
	}
	return os.WriteFile(file, []byte(remade), 0o644)
}

func summarize(readme, page string) (string, error) {
	readme, err := splice(readme, "gpu", gpuSummary(page))
	if err != nil {
		return "", err
	}
	return splice(readme, "host", hostSummary(page))
}

// gpuSummary puts two surveys side by side.
func gpuSummary(page string) string {
	var t table
	for _, name := range []string{"gpu-all", "gpu-shaped"} {
		rows := rowsOf(page, name)
		t.titles = append(t.titles, rows[""]...)
		for _, collective := range onOneHost {
			cells := make([]string, len(rows[""]))
			copy(cells, rows[code(collective)])
			t.add(code(collective), cells...)
		}
	}
	return t.String()
}

// hostSummary puts the first columns of two paths side by side.
func hostSummary(page string) string {
	t := table{titles: []string{"Shared memory", "TCP"}}
	for _, name := range []string{"host-nvl", "host-tcp"} {
		rows := rowsOf(page, name)
		for _, c := range collectives {
			cell := make([]string, 1)
			copy(cell, rows[code(c.name)])
			t.add(code(c.name), cell...)
		}
	}
	return t.String()
}

// rowsOf returns the cells of the table in one of the page's sections, by label. The titles have the empty label.
func rowsOf(page, name string) map[string][]string {
	opening, closing := marks(name)
	_, rest, _ := strings.Cut(page, opening)
	text, _, _ := strings.Cut(rest, closing)
	rows := make(map[string][]string)
	for line := range strings.Lines(text) {
		if cells := strings.Split(line, "|"); len(cells) > 3 {
			for i := range cells {
				cells[i] = strings.TrimSpace(cells[i])
			}
			rows[cells[1]] = cells[2 : len(cells)-1]
		}
	}
	return rows
}
