package plan

import (
	"bytes"
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// Version is that of the JSON that this release writes. It reads all up to that, and
// refuses later ones.
const Version = 1

// A fileJSON is a plan behind its version. A planJSON lacks the methods of a Plan.
type (
	fileJSON struct {
		Version versionJSON `json:"version"`
		planJSON
	}
	planJSON Plan
)

var jsonActions = []string{Copy: "copy", Accumulate: "accumulate", Reduce: "reduce", Post: "post"}

// jsonPlaces spell operands, with C for the chunk and R for the rank.
var jsonPlaces = []string{
	Input: "in[C]", Output: "out[C]", Scratch: "scratch[C]", Slot: "slot@R",
	PeerInput: "in[C]@R", PeerOutput: "out[C]@R", AllOutputs: "out[C]@all",
}

func appendOperand(text []byte, o Operand) []byte {
	for _, c := range []byte(jsonPlaces[o.Place]) {
		switch c {
		case 'C':
			text = strconv.AppendInt(text, int64(o.Chunk), 10)
		case 'R':
			text = strconv.AppendInt(text, int64(o.Rank), 10)
		default:
			text = append(text, c)
		}
	}
	return text
}

// parseOperand takes only the spelling that appendOperand gives.
func parseOperand(text string) (o Operand, ok bool) {
	local, rank, _ := strings.Cut(text, "@")
	_, chunk, _ := strings.Cut(strings.TrimSuffix(local, "]"), "[")
	// What is not a number is absent, or else fails the comparison.
	o.Rank, _ = strconv.Atoi(rank)
	o.Chunk, _ = strconv.Atoi(chunk)
	var spelled [64]byte
	for place := range jsonPlaces {
		o.Place = Place(place)
		if string(appendOperand(spelled[:0], o)) == text {
			return o, true
		}
	}
	return Operand{}, false
}

// MarshalJSON writes [Version] of the format, with a line for each step and without
// fields that have their defaults. The same plan always gives the same text.
func (p Plan) MarshalJSON() ([]byte, error) {
	header := fileJSON{Version, planJSON(p)}
	header.Ranks = nil
	for _, count := range []*int{&header.Chunks, &header.Channels} {
		if *count == 1 {
			*count = 0
		}
	}
	w := newJSONWriter()
	w.object(header, "ranks", func() { writeLines(w, 0, p.Ranks, w.rank) })
	if w.err != nil {
		return nil, invalidf("plan %q: %w", p.Name, w.err)
	}
	return w.Bytes(), nil
}

// A jsonWriter breaks the lines, and leaves what is on each to package json.
type jsonWriter struct {
	bytes.Buffer
	options json.Options
	err     error
}

func newJSONWriter() *jsonWriter {
	w := new(jsonWriter)
	w.options = json.JoinOptions(
		jsontext.SpaceAfterColon(true), jsontext.SpaceAfterComma(true),
		jsontext.AllowInvalidUTF8(true), jsontext.EscapeForHTML(true), jsontext.EscapeForJS(true),
		json.WithMarshalers(json.JoinMarshalers(
			json.MarshalFunc(w.action),
			json.MarshalFunc(w.operand),
			json.MarshalFunc(func(o Origin) ([]byte, error) { return w.operand(PeerIn(o.Rank, o.Chunk)) }))))
	return w
}

func (w *jsonWriter) value(v any) {
	err := json.MarshalWrite(&w.Buffer, v, w.options)
	w.err = cmp.Or(w.err, err)
}

// object writes the fields of v, and then one more, whose value comes from last.
func (w *jsonWriter) object(v any, key string, last func()) {
	w.value(v)
	w.Truncate(w.Len() - len("}"))
	if !bytes.HasSuffix(w.Bytes(), []byte("{")) {
		w.WriteString(", ")
	}
	w.WriteString(`"` + key + `": `)
	last()
	w.WriteByte('}')
}

// writeLines writes a list with a line for each item.
func writeLines[T any](w *jsonWriter, depth int, items []T, write func(T)) {
	newline := "\n" + strings.Repeat("  ", depth)
	w.WriteByte('[')
	for i, item := range items {
		if i > 0 {
			w.WriteByte(',')
		}
		w.WriteString(newline + "  ")
		write(item)
	}
	if len(items) > 0 {
		w.WriteString(newline)
	}
	w.WriteByte(']')
}

func (w *jsonWriter) rank(r Rank) {
	w.object(Rank{Scratch: r.Scratch, Want: r.Want}, "groups", func() {
		writeLines(w, 1, r.Groups, func(steps []Step) { writeLines(w, 2, steps, func(s Step) { w.value(s) }) })
	})
}

func (w *jsonWriter) action(a Action) ([]byte, error) {
	if int(a) >= len(jsonActions) {
		w.err = fmt.Errorf("a move has the unknown action %d", a)
		return nil, w.err
	}
	return jsontext.AppendQuote(nil, jsonActions[a])
}

func (w *jsonWriter) operand(o Operand) ([]byte, error) {
	if int(o.Place) >= len(jsonPlaces) {
		w.err = fmt.Errorf("an operand has the unknown place %d", o.Place)
		return nil, w.err
	}
	return jsontext.AppendQuote(nil, appendOperand(nil, o))
}
