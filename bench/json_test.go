package bench

import (
	"bytes"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
)

// frozenReports returns reports as sweeps wrote them, by file. Users keep such files, so never
// change one: a new field takes a new file. Their times mean nothing, and in posed_settings
// and peer_blocks stand-ins played the settings of NCCL.
func frozenReports(t *testing.T) map[string][]byte {
	paths, err := filepath.Glob("testdata/version*/*.json")
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	texts := make(map[string][]byte)
	for _, path := range paths {
		texts[path], err = os.ReadFile(path)
		require.NoError(t, err)
	}
	return texts
}

func TestFrozenReportsOpenWhole(t *testing.T) {
	type fields Report // A decoder's strictness does not reach into UnmarshalJSON.
	for path, text := range frozenReports(t) {
		strict := json.NewDecoder(bytes.NewReader(text))
		strict.DisallowUnknownFields()
		require.NoError(t, strict.Decode(new(fields)), path)

		var report Report
		require.NoError(t, json.Unmarshal(text, &report), path)
		again, err := json.MarshalIndent(report, "", "  ")
		require.NoError(t, err)
		assert.JSONEq(t, string(text), string(again), path)
		assert.NoError(t, report.Plot(io.Discard, "svg"), path)
	}
}

func TestEveryFieldIsInAFrozenReport(t *testing.T) {
	var all strings.Builder
	for _, text := range frozenReports(t) {
		all.Write(text)
	}
	for _, typ := range []reflect.Type{reflect.TypeFor[Report](), reflect.TypeFor[Geometry](), reflect.TypeFor[Counters](), reflect.TypeFor[Row]()} {
		for _, field := range reflect.VisibleFields(typ) {
			key, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			assert.True(t, field.Anonymous || strings.Contains(all.String(), `"`+key+`":`), "%v.%s", typ, field.Name)
		}
	}
}

func TestALaterVersionIsRefused(t *testing.T) {
	report, err := job(t, ibchan.HostMemory, small(AllGather), func(*runner) {})
	require.NoError(t, err)
	require.Equal(t, 1, report.Version)
	err = json.Unmarshal([]byte(`{"rows": "of another kind", "version": 2}`), report)
	require.ErrorIs(t, err, ibchan.ErrInvalid)
	require.ErrorContains(t, err, "the report has version 2, and this ibchan reads up to version 1")
}
