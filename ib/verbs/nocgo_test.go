//go:build !cgo

package verbs_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/verbs"
)

func TestWithoutCgo(t *testing.T) {
	_, err := verbs.Fabric{}.Open(t.Context(), ib.Member{})
	require.ErrorIs(t, err, verbs.ErrUnavailable)
	require.ErrorContains(t, err, "CGO_ENABLED=1")
	require.ErrorIs(t, verbs.Probe(), verbs.ErrUnavailable)
}
