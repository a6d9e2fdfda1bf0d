package plan

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
)

// Version is that of the JSON that this release writes. It reads all up to that, and
// refuses later ones.
const Version = 1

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
	w := new(jsonWriter)
	fmt.Fprintf(w, `{"version": %d`, Version)
	w.text("name", p.Name)
	w.text("collective", string(p.Collective))
	w.number("root", p.Root, 0)
	w.number("inputs", p.Inputs, 0)
	w.number("outputs", p.Outputs, 0)
	w.number("chunks", p.Chunks, 1)
	w.number("channels", p.Channels, 1)
	w.flag("in_place", p.InPlace)
	w.flag("wide", p.Wide)
	w.key("ranks")
	writeLines(w, 0, p.Ranks, w.rank)
	w.WriteByte('}')
	if w.err != nil {
		return nil, invalidf("plan %q: %w", p.Name, w.err)
	}
	return w.Bytes(), nil
}

type jsonWriter struct {
	bytes.Buffer
	err error
}

func (w *jsonWriter) key(name string) {
	if !bytes.HasSuffix(w.Bytes(), []byte("{")) {
		w.WriteString(", ")
	}
	w.WriteString(`"` + name + `": `)
}

func (w *jsonWriter) text(key, value string) {
	quoted, _ := json.Marshal(value) // A string always can be.
	w.key(key)
	w.Write(quoted)
}

// flag leaves out a value that is false.
func (w *jsonWriter) flag(key string, value bool) {
	if value {
		w.key(key)
		w.WriteString("true")
	}
}

// number leaves out a value that is zero, or what zero stands for.
func (w *jsonWriter) number(key string, value, zeroMeans int) {
	if value != 0 && value != zeroMeans {
		w.key(key)
		w.integer(value)
	}
}

func (w *jsonWriter) integer(n int) { w.Write(strconv.AppendInt(w.AvailableBuffer(), int64(n), 10)) }

func writeList[T any](w *jsonWriter, items []T, write func(T)) {
	w.WriteByte('[')
	for i, item := range items {
		if i > 0 {
			w.WriteString(", ")
		}
		write(item)
	}
	w.WriteByte(']')
}

// writeField leaves out an empty list.
func writeField[T any](w *jsonWriter, key string, items []T, write func(T)) {
	if len(items) > 0 {
		w.key(key)
		writeList(w, items, write)
	}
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
	w.WriteByte('{')
	w.number("scratch", r.Scratch, 0)
	writeField(w, "want", r.Want, func(origins []Origin) {
		writeList(w, origins, func(o Origin) { w.operand(PeerIn(o.Rank, o.Chunk)) })
	})
	w.key("groups")
	writeLines(w, 1, r.Groups, func(steps []Step) { writeLines(w, 2, steps, w.step) })
	w.WriteByte('}')
}

func (w *jsonWriter) step(s Step) {
	w.WriteByte('{')
	w.number("channel", s.Channel, 0)
	w.number("lag", s.Lag, 0)
	writeField(w, "after", s.After, func(r Ref) { fmt.Fprintf(w, `{"group": %d, "step": %d}`, r.Group, r.Step) })
	writeField(w, "wait", s.Wait, w.integer)
	writeField(w, "flush", s.Flush, w.integer)
	writeField(w, "moves", s.Moves, w.move)
	writeField(w, "signal", s.Signal, w.integer)
	w.WriteByte('}')
}

func (w *jsonWriter) move(m Move) {
	if int(m.Action) >= len(jsonActions) {
		w.err = fmt.Errorf("a move has the unknown action %d", m.Action)
		return
	}
	w.WriteString(`{"action": "` + jsonActions[m.Action] + `"`)
	writeField(w, "from", m.Sources, w.operand)
	writeField(w, "to", m.Targets, w.operand)
	w.WriteByte('}')
}

func (w *jsonWriter) operand(o Operand) {
	if int(o.Place) >= len(jsonPlaces) {
		w.err = fmt.Errorf("an operand has the unknown place %d", o.Place)
		return
	}
	w.Write(append(appendOperand(append(w.AvailableBuffer(), '"'), o), '"'))
}
