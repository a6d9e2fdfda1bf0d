package trace_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"regexp"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/trace"
)

// Three ranks share a recorder, and one of them is late. Ranks that are processes would
// each have a recorder, and end with [trace.Recording.Gather].
func ExampleRecorder() {
	ctx := context.Background()
	var recorder trace.Recorder
	comms, err := ibchan.Local(ctx, 3, ibchan.Config{Profiler: &recorder})
	if err != nil {
		log.Fatal(err)
	}
	var ranks errgroup.Group
	for _, comm := range comms {
		ranks.Go(func() error {
			group, err := collectives.New(comm)
			if err != nil {
				return err
			}
			if comm.Rank() == 1 {
				time.Sleep(500 * time.Millisecond)
			}
			grads := ibchan.Host(make([]float32, 1024))
			if err := group.AllReduce(ctx, grads, grads, collectives.Sum); err != nil {
				return err
			}
			return comm.FlushEvents(ctx)
		})
	}
	if err := ranks.Wait(); err != nil {
		log.Fatal(err)
	}
	for _, comm := range comms {
		if err := comm.Close(); err != nil {
			log.Fatal(err)
		}
	}

	recording := recorder.Recording()
	if err := recording.WriteTimeline(io.Discard); err != nil { // or to a file, for ui.perfetto.dev
		log.Fatal(err)
	}
	var summary strings.Builder
	if err := recording.WriteSummary(&summary); err != nil {
		log.Fatal(err)
	}
	fmt.Println(regexp.MustCompile(`The slowest is rank \d+`).FindString(summary.String()))
	// Output: The slowest is rank 1
}
