package bench

import (
	"bytes"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/ibchan/ibchan"
)

// frozenReports returns reports as sweeps wrote them, by file. Users keep such files, so never
// change one: a new field takes a new file. Their times mean nothing, and in posed_settings
// and peer_blocks stand-ins played the settings of NCCL. In timing and c_library one played the GPU.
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

		reports, err := ReadJSON(bytes.NewReader(text))
		require.NoError(t, err, path)
		var again strings.Builder
		require.NoError(t, WriteJSON(&again, reports...))
		assert.JSONEq(t, string(text), again.String(), path)
		assert.NoError(t, reports[0].Plot(io.Discard, "svg"), path)
	}
}

func TestEveryFieldIsInAFrozenReport(t *testing.T) {
	var all strings.Builder
	for _, text := range frozenReports(t) {
		all.Write(text)
	}
	for _, typ := range []reflect.Type{reflect.TypeFor[Report](), reflect.TypeFor[Geometry](), reflect.TypeFor[Counters](), reflect.TypeFor[Row](), reflect.TypeFor[Spread]()} {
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

func TestNoNumberPassesForZero(t *testing.T) {
	number := regexp.MustCompile(`"([\w-]+)": (-?\d[\d.e+-]*)`)
	mayBeNull := map[string]bool{"wrong": true, "peer_wrong": true, "nic_bytes": true} // They are pointers, and stay nil.
	tried := map[string]bool{}
	for path, text := range frozenReports(t) {
		for _, m := range number.FindAllSubmatchIndex(text, -1) {
			key := string(text[m[2]:m[3]])
			if tried[path+key] {
				continue
			}
			tried[path+key] = true
			err := json.Unmarshal([]byte(string(text[:m[4]])+"null"+string(text[m[5]:])), new(Report))
			if mayBeNull[key] {
				require.NoError(t, err, key)
			} else {
				require.ErrorIs(t, err, ibchan.ErrInvalid, key)
				require.Regexp(t, key+`("\])? is null`, err.Error())
			}
		}
	}
	assert.Greater(t, len(tried), 200)
}

func TestDamagedReports(t *testing.T) {
	var saved strings.Builder
	require.NoError(t, WriteJSON(&saved, sampleReport()))
	with := func(old, text string) string { return strings.Replace(saved.String(), old, text, 1) }
	for text, want := range map[string]string{
		with(`"time_us": 100,`, `"time_us": null,`):       "rows[1].time_us is null",
		with(`"time_us": 100,`, ``):                       "rows[1].time_us is missing",
		with(`"time_us": 100,`, `"time_us": "N/A",`):      `rows[1].time_us is "N/A", which is no JSON number`,
		with(`"time_us": 100,`, `"time_us": 0,`):          "rows[1] has a size below 0 or a time that is not above 0",
		with(`"rows": [`, `"rows": [null,`):               "rows[0] is null",
		with(`"geometry": {`, `"geometry": null, "x": {`): "geometry is null",
		with(`"version": 1`, `"version": 1.0`):            "number 1.0",
		"[" + saved.String() + ",null]":                   "report 2: it is no report",
		`{"version": 2, "sweeps": []}`:                    "has version 2",
		`{"version": 1, "name": "a plan"}`:                "it is no report",
		"collective,bytes\n":                              "not JSON",
		"{\n\n  \"version\": 1,":                          "line 3",
		"":                                                "not JSON",
		"[]":                                              "no reports",
	} {
		_, err := ReadJSON(strings.NewReader(text))
		require.ErrorIs(t, err, ibchan.ErrInvalid, want)
		assert.ErrorContains(t, err, want)
	}
}

func TestSeveralReportsAsWindowsSavesThem(t *testing.T) {
	want := []*Report{sampleReport(), sampleReport()}
	want[1].Algorithm = "ring"
	var saved bytes.Buffer
	require.NoError(t, WriteJSON(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().Writer(&saved), want...))
	got, err := ReadJSON(&saved)
	require.NoError(t, err)
	assert.Equal(t, want, got)
}
