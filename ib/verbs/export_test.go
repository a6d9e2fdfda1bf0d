//go:build cgo

package verbs

import (
	"testing"

	"github.com/ibchan/ibchan/internal/fabric"
)

// SetChoose replaces discovery until the test ends.
func SetChoose(tb testing.TB, f func(fabric.Resolved, fabric.Request) ([]fabric.Choice, error)) {
	old := choose
	choose = f
	tb.Cleanup(func() { choose = old })
}

// SetSysfs replaces the folder in which a device's driver is looked up, until the test ends.
func SetSysfs(tb testing.TB, dir string) {
	old := sysfs
	sysfs = fabric.Sysfs(dir)
	tb.Cleanup(func() { sysfs = old })
}
