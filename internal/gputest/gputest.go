// Package gputest gives tests a GPU: a real one, or a stand-in driver with as many as they like.
package gputest

import (
	"os"
	"testing"

	"github.com/ibchan/ibchan/gpu"
)

// Require returns the first real GPU. Without one it skips the test, or fails it if IBCHAN_TEST_REQUIRE_GPU is 1.
func Require(tb testing.TB) *gpu.Device {
	tb.Helper()
	d, err := gpu.Select("", 0)
	if err == nil && d.Name() != standInName {
		// On a busy host, making the context takes longer than some tests allow for connecting.
		if err := d.Do(func() error { return nil }); err != nil {
			tb.Fatal(err)
		}
		return d
	}
	why := "the driver is the stand-in"
	if err != nil {
		why = err.Error()
	}
	if os.Getenv("IBCHAN_TEST_REQUIRE_GPU") == "1" {
		tb.Fatalf("IBCHAN_TEST_REQUIRE_GPU is set, but there is no GPU: %s", why)
	}
	tb.Skipf("needs a GPU: %s", why)
	return nil
}
