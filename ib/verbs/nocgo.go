//go:build !cgo

package verbs

import (
	"fmt"

	"github.com/ibchan/ibchan/ib"
)

func probe() error {
	return fmt.Errorf("%w: this program was built without cgo (build it with CGO_ENABLED=1)", ErrUnavailable)
}

func open(Settings, ib.Member) ([]ib.NIC, error) { return nil, probe() }
