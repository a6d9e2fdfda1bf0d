package plan

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// mostEmptyObjects bounds the memory that a file can take: the three bytes of an
// empty step become over a hundred.
const mostEmptyObjects = 1 << 18

// A jsonReader reads token by token, since json.Unmarshal takes repeated and
// miscased fields and does not say where an unknown one is. After its first error it
// reads nothing more, and returns zeros.
type jsonReader struct {
	text    []byte
	decoder *json.Decoder
	// start is where the last token starts.
	start        int
	emptyObjects int
	err          error
}

func newJSONReader(text []byte) *jsonReader {
	r := &jsonReader{text: text, decoder: json.NewDecoder(bytes.NewReader(text))}
	r.decoder.UseNumber()
	return r
}

func (r *jsonReader) fail(format string, args ...any) { r.failAt(r.start, format, args...) }

func (r *jsonReader) failAt(offset int, format string, args ...any) {
	if r.err != nil {
		return
	}
	before := r.text[:offset]
	line, column := bytes.Count(before, []byte("\n")), utf8.RuneCount(before[bytes.LastIndexByte(before, '\n')+1:])
	r.err = fmt.Errorf("line %d, column %d: %s", line+1, column+1, fmt.Sprintf(format, args...))
}

func (r *jsonReader) token() json.Token {
	if r.err != nil {
		return nil
	}
	r.start = len(r.text) - len(bytes.TrimLeft(r.text[r.decoder.InputOffset():], " \t\r\n,:"))
	token, err := r.decoder.Token()
	if err != nil {
		r.fail("%v", err)
	}
	return token
}

// lastText returns the last token as it was written.
func (r *jsonReader) lastText() []byte { return r.text[r.start:r.decoder.InputOffset()] }

// expect fails unless the last token was what ok says.
func (r *jsonReader) expect(ok bool, what string) {
	if !ok && r.err == nil {
		r.fail("expected %s, not %#.40q", what, r.lastText())
	}
}

func (r *jsonReader) integer() int {
	number, _ := r.token().(json.Number)
	n, err := strconv.Atoi(string(number))
	r.expect(err == nil, "an integer")
	return n
}

func (r *jsonReader) boolean() bool {
	b, ok := r.token().(bool)
	r.expect(ok, "true or false")
	return b
}

func (r *jsonReader) string() string {
	s, ok := r.token().(string)
	r.expect(ok, "a string")
	if r.err == nil && !utf8.Valid(r.lastText()) {
		r.fail("the string is not UTF-8")
	}
	return s
}

func (r *jsonReader) more() bool { return r.err == nil && r.decoder.More() }

// object calls value to read that of each field. The first few keys are required.
func (r *jsonReader) object(keys []string, required int, value func(key string)) {
	r.expect(r.token() == json.Delim('{'), "an object")
	start, seen := r.start, 0
	for r.more() {
		key := r.string()
		switch i := slices.Index(keys, key); {
		case i < 0:
			r.fail("unknown field %.40q: use %s", key, strings.Join(keys, ", "))
		case seen&(1<<i) != 0:
			r.fail("the field %q is repeated", key)
		default:
			seen |= 1 << i
			value(key)
		}
	}
	if r.token(); seen == 0 {
		if r.emptyObjects++; r.emptyObjects > mostEmptyObjects {
			r.fail("the plan has more than the limit of %d empty ranks and steps", mostEmptyObjects)
		}
	}
	for i, key := range keys[:required] {
		if seen&(1<<i) == 0 {
			r.failAt(start, "the field %q is missing", key)
		}
	}
}

func readList[T any](r *jsonReader, item func() T) (items []T) {
	r.expect(r.token() == json.Delim('['), "a list")
	for r.more() {
		items = append(items, item())
	}
	r.token()
	return items
}
