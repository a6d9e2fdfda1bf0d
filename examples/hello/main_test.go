package main

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/examples/internal/jobtest"
)

func TestMain(m *testing.M) { jobtest.Main(m, main) }

func TestProgram(t *testing.T) {
	require.Equal(t, "rank 0 has [1 0]\n", jobtest.Alone(t))
	require.Equal(t,
		[]string{"rank 0 has [4 6]\n", "rank 1 has [4 6]\n", "rank 2 has [4 6]\n", "rank 3 has [4 6]\n"},
		slices.Sorted(strings.Lines(jobtest.Launched(t, 4))))
}
