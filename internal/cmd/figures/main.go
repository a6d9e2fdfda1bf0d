// Command figures measures what docs/performance.md publishes, and rewrites its tables and plots, and the README's
// summary of them. Run it in the repository's root, with the starts of some sections' names, or with none for the summary alone.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// A section is a part of the page that lies between marks of its name.
type section struct {
	name string
	// make returns the text, and the plot if there is one. A text that comes with an error says what is missing.
	make func(context.Context) (text string, plot []byte, err error)
}

func sections() (all []section) {
	for _, p := range paths {
		all = append(all, section{p.name, p.make})
	}
	for _, s := range surveys {
		all = append(all, section{s.name, s.make})
	}
	return append(all, section{"host-shaped", shapedSection}, section{"gpu-signal", signalSection},
		section{"gpu-connect", connectSection}, section{"gpu-pytorch", pytorchSection})
}

var (
	command  = flag.String("ibchan", "bin/ibchan", "the command")
	docs     = flag.String("docs", "docs", "the folder of performance.md")
	torchrun = flag.String("torchrun", "torchrun", "PyTorch's launcher")
	library  = flag.String("connect", "", "act as a rank that times this library's start")
)

func main() {
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	var err error
	if *library != "" {
		err = connectRank(ctx, *library)
	} else {
		err = remakeAll(ctx, flag.Args())
	}
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "figures:", err)
		os.Exit(1)
	}
}

func remakeAll(ctx context.Context, names []string) (err error) {
	var chosen []section
	for _, name := range names {
		some := slices.DeleteFunc(sections(), func(s section) bool { return !strings.HasPrefix(s.name, name) })
		if len(some) == 0 {
			return fmt.Errorf("there is no section %q", name)
		}
		chosen = append(chosen, some...)
	}
	defer func() { err = errors.Join(err, remakeReadme()) }()
	for _, s := range chosen {
		if err := s.remake(ctx); err != nil {
			return fmt.Errorf("%s: %w", s.name, err)
		}
	}
	return nil
}

func (s section) remake(ctx context.Context) error {
	text, plot, failure := s.make(ctx)
	if text == "" {
		return failure
	}
	file := filepath.Join(*docs, "performance.md")
	page, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	remade, err := splice(string(page), s.name, text)
	if err != nil {
		return fmt.Errorf("%s: %w", file, err)
	}
	if plot != nil {
		if err := os.WriteFile(filepath.Join(*docs, "plots", s.name+".png"), plot, 0o644); err != nil {
			return err
		}
	}
	return errors.Join(failure, os.WriteFile(file, []byte(remade), 0o644))
}

func marks(name string) (opening, closing string) {
	return "<!-- " + name + " -->\n", "<!-- /" + name + " -->\n"
}

// splice replaces what lies between a page's marks of a name.
func splice(page, name, text string) (string, error) {
	opening, closing := marks(name)
	before, rest, _ := strings.Cut(page, opening)
	_, after, found := strings.Cut(rest, closing)
	if !found {
		return "", fmt.Errorf("it lacks the lines %q and then %q", opening, closing)
	}
	return before + opening + text + closing + after, nil
}
