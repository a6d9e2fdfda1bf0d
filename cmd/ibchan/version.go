package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"runtime"
	"runtime/debug"

	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/device"
	"github.com/ibchan/ibchan/internal/auth"
)

// writeVersion describes a build. Go gives a commit without a tag a version that ends in its hash.
func writeVersion(w io.Writer, build *debug.BuildInfo) error {
	cgo := "no (so no GPUs, verbs or ibgda)"
	for _, s := range build.Settings {
		if s.Key == "CGO_ENABLED" && s.Value == "1" {
			cgo = "yes"
		}
	}
	planJSON, err := planVersion()
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(w, `ibchan %s
built with:     %s %s/%s
cgo:            %s
wire protocol:  %d
device API:     %d
plan JSON:      %d
`, cmp.Or(build.Main.Version, "(devel)"), runtime.Version(), runtime.GOOS, runtime.GOARCH, cgo, auth.Version, device.Version, planJSON)
	return err
}

// planVersion returns the version that plans are saved with.
func planVersion() (int, error) {
	p, err := plan.Builtin("all_gather/direct", plan.Job{Ranks: 1})
	if err != nil {
		return 0, err
	}
	text, err := json.Marshal(p)
	if err != nil {
		return 0, err
	}
	var saved struct{ Version int }
	err = json.Unmarshal(text, &saved)
	return saved.Version, err
}
