package plan_test

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"io"
	"os"
	"strings"
	"testing"
	"testing/iotest"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/collectives/plan"
)

// sampleText is a file of version 1, which must load for ever. Never change it.
func sampleText(t testing.TB) string {
	text, err := os.ReadFile("testdata/version1.json")
	require.NoError(t, err)
	return string(text)
}

// samplePlan is what the sample says.
func samplePlan() *plan.Plan {
	move := func(action plan.Action, target plan.Operand, sources ...plan.Operand) []plan.Move {
		return []plan.Move{{Action: action, Sources: sources, Targets: []plan.Operand{target}}}
	}
	first, scratch := plan.Operand{Place: plan.Input}, plan.Operand{Place: plan.Scratch}
	return &plan.Plan{Name: `every field, "once"`, Collective: plan.Custom, Inputs: 1, Outputs: 2, Chunks: 2, Channels: 2, Ranks: []plan.Rank{
		{Scratch: 1, Want: [][]plan.Origin{{{}, {Rank: 1}}, {{Rank: 1, Chunk: 1}}, {{Rank: 1}}, {{Chunk: 1}}}, Groups: [][]plan.Step{{
			{Moves: move(plan.Accumulate, scratch, plan.Operand{Place: plan.Slot, Rank: 1}, first)},
			{Moves: move(plan.Copy, plan.Operand{Place: plan.Output, Chunk: 1}, plan.Operand{Place: plan.PeerInput, Rank: 1, Chunk: 1})},
			{Channel: 1, Wait: []int{1}},
		}, {
			{Moves: move(plan.Copy, plan.Operand{Place: plan.AllOutputs, Chunk: 3}, plan.Operand{Place: plan.Input, Chunk: 1})},
			{Lag: 1, After: []plan.Ref{{Step: 1}}, Moves: move(plan.Reduce, plan.Operand{Place: plan.Output}, scratch), Signal: []int{1}},
		}}},
		{Groups: [][]plan.Step{{
			{Moves: move(plan.Post, plan.Operand{Place: plan.Slot}, first)},
			{Channel: 1, Moves: move(plan.Copy, plan.Operand{Place: plan.PeerOutput, Chunk: 2}, first), Signal: []int{0}},
			{Channel: 1, Flush: []int{0}},
			{Lag: 1, Wait: []int{0}},
		}}},
	}}
}

func TestJSONVersion1(t *testing.T) {
	text := sampleText(t)
	wide := func(order binary.ByteOrder) string {
		encoded, err := binary.Append(nil, order, utf16.Encode([]rune("\uFEFF"+text)))
		require.NoError(t, err)
		return string(encoded)
	}
	for _, variant := range []string{text, "\uFEFF" + text, strings.ReplaceAll(text, "\n", "\r\n"), wide(binary.LittleEndian), wide(binary.BigEndian)} {
		p, err := plan.Read(strings.NewReader(variant))
		require.NoError(t, err)
		require.Equal(t, samplePlan(), p)
	}
	require.NoError(t, plan.Check(samplePlan(), plan.Options{Depth: 2}).Err())
	written, err := samplePlan().MarshalJSON()
	require.NoError(t, err)
	assert.Equal(t, text, string(written)+"\n")
}

// The sample is a custom collective, so another frozen file has a root and works in place. A third is wide.
func TestJSONVersion1WithARoot(t *testing.T) {
	text, err := os.ReadFile("testdata/version1_root.json")
	require.NoError(t, err)
	p, err := plan.Read(bytes.NewReader(text))
	require.NoError(t, err)
	assert.Equal(t, plan.Plan{Name: "reduce/tree", Collective: plan.ReduceToRoot, Root: 1, InPlace: true, Ranks: p.Ranks}, *p)
	require.NoError(t, plan.Check(p, plan.Options{}).Err())
	written, err := p.MarshalJSON()
	require.NoError(t, err)
	assert.Equal(t, string(text), string(written)+"\n")

	wide, err := os.ReadFile("testdata/version1_wide.json")
	require.NoError(t, err)
	p, err = plan.Read(bytes.NewReader(wide))
	require.NoError(t, err)
	assert.True(t, p.Wide)
	written, err = p.MarshalJSON()
	require.NoError(t, err)
	assert.Equal(t, string(wide), string(written)+"\n")

	frozen := sampleText(t) + string(text) + string(wide)
	keys, actions, places := plan.JSONWords()
	for _, key := range keys {
		assert.Contains(t, frozen, `"`+key+`":`)
	}
	for _, action := range actions {
		assert.Contains(t, frozen, `"action": "`+action+`"`)
	}
	for _, place := range places {
		assert.Regexp(t, strings.NewReplacer("[C]", `\[\d\]`, "R", `\d`).Replace(`"`+place+`"`), frozen)
	}
}

func TestJSONRoundTrip(t *testing.T) {
	for _, name := range plan.Builtins() {
		p, err := plan.Builtin(name, dealt(6, 2))
		require.NoError(t, err)
		text, err := json.Marshal(*p)
		require.NoError(t, err)
		got := samplePlan()
		require.NoError(t, json.Unmarshal(text, got))
		require.Equal(t, p, got)
	}
}

func TestJSONErrorsNameThePlace(t *testing.T) {
	text := sampleText(t)
	for _, c := range [][3]string{
		{text, " \n", "the plan is empty"},
		{text, "[]", "line 1, column 1: expected an object, not `[`"},
		{text, "null", "line 1, column 1: expected an object"},
		{text, "{\n\"version\": 1", "line 2, column 12: unexpected end"},
		{text, text + "{}", "line 22, column 1: invalid character '{' after top-level value"},
		{text, strings.Repeat("[", 1e5), "exceeded max depth"},
		{`"version": 1, `, ``, `a plan needs "version": 1`},
		{`"version": 1`, `"version": 0`, "line 1, column 13: there is no version 0"},
		{`"version": 1`, `"version": "1"`, "line 1, column 13: expected an integer"},
		{`"version": 1`, `"news": {}, "version": 2`, "the plan has version 2, and this ibchan reads up to version 1"},
		{`"version": 1`, `"version": 1, "Name": ""`, `line 1, column 16: unknown field "Name"`},
		{`"version": 1`, `"version": 1, "in_place": 1`, "expected true or false"},
		{`every`, "\xe9", "line 1, column 25: invalid UTF-8"},
		{`"wait": [1]`, `"wait": [1], "wait": [1]`, `line 6, column 35: the field "wait" is repeated`},
		{`"wait": [1]`, `"wait": [1,]`, "line 6, column 33: invalid character ']'"},
		{`"wait": [1]`, `"wait": null`, "line 6, column 30: expected a list, not `null`"},
		{`"wait": [1]`, `"await": [1]`, `line 6, column 22: unknown field "await": use channel, lag, after, wait, flush, moves, signal`},
		{`"wait": [1]`, `"wait": 1`, "line 6, column 30: expected a list"},
		{`"wait": [1]`, `"wait": [1.5]`, "line 6, column 31: expected an integer, not `1.5`"},
		{`"wait": [1]`, `"wait": [99999999999999999999]`, "line 6, column 31: expected an integer"},
		{`"wait": [1]`, `"wait": [7]`, "rank 0, group 0, step 2"},
		{`"group": 0, `, ``, `line 10, column 28: the field "group" is missing`},
		{`"action": "post", `, ``, `line 15, column 18: the field "action" is missing`},
		{`"post"`, `"\u001b[2J"`, `line 15, column 29: unknown action "\x1b[2J"`},
		{`"slot@0"`, `"slot@00"`, `unknown operand "slot@00"`},
		{`"slot@0"`, `"slot[0]@0"`, `unknown operand "slot[0]@0"`},
		{`"slot@0"`, `null`, "expected a string"},
		{`"in[0]@0"`, `"in[0]"`, `line 2, column 28: unknown origin "in[0]"`},
	} {
		require.Contains(t, text, c[0])
		p, err := plan.Read(strings.NewReader(strings.Replace(text, c[0], c[1], 1)))
		assert.Nil(t, p)
		require.ErrorIs(t, err, plan.ErrInvalid)
		assert.ErrorContains(t, err, c[2])
	}
}

func TestJSONLimits(t *testing.T) {
	_, err := plan.Read(rand.Reader)
	require.ErrorContains(t, err, "limit of 32 MiB")
	_, err = plan.Read(iotest.ErrReader(io.ErrClosedPipe))
	require.ErrorIs(t, err, io.ErrClosedPipe)
	require.NotErrorIs(t, err, plan.ErrInvalid)

	p := samplePlan()
	require.ErrorContains(t, p.UnmarshalJSON(make([]byte, plan.MaxJSONBytes+1)), "limit of 32 MiB")
	require.ErrorContains(t, p.UnmarshalJSON([]byte(`{"version": 1, "ranks": [`+strings.Repeat("{},", 1<<18)+`{}]}`)), "limit of 262144")
	require.NoError(t, p.UnmarshalJSON([]byte("null")))
	require.Equal(t, samplePlan(), p)

	m := &p.Ranks[0].Groups[0][0].Moves[0]
	m.Targets[0].Place = 99
	_, err = json.Marshal(p)
	require.ErrorContains(t, err, "unknown place 99")
	m.Action = 98
	_, err = json.Marshal(p)
	require.ErrorContains(t, err, "unknown action 98")
}

func FuzzRead(f *testing.F) {
	f.Add([]byte(sampleText(f)))
	f.Add([]byte("\xff\xfe{\x00}\x00"))
	for _, name := range plan.Builtins() {
		p, err := plan.Builtin(name, plan.Job{Ranks: 3, Root: 1})
		require.NoError(f, err)
		text, err := json.Marshal(p)
		require.NoError(f, err)
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		p, err := plan.Read(bytes.NewReader(text))
		valid := err == nil
		if !valid {
			p = new(plan.Plan)
			if p.UnmarshalJSON(text) != nil {
				return
			}
		}
		written, err := p.MarshalJSON()
		require.NoError(t, err)
		var again plan.Plan
		require.NoError(t, json.Unmarshal(written, &again))
		again.Chunks, again.Channels = keepOne(again.Chunks, p.Chunks), keepOne(again.Channels, p.Channels)
		require.Equal(t, p, &again)
		err = plan.Check(p, plan.Options{Depth: 2}).Err()
		if !valid {
			require.Error(t, err)
		}
	})
}

// keepOne undoes the writer's leaving out of a 1 that is the default.
func keepOne(read, original int) int {
	if read == 0 && original == 1 {
		return 1
	}
	return read
}
