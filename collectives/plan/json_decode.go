package plan

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// mostEmptyObjects bounds the memory that a file can take: the three bytes of an
// empty step become over a hundred.
const mostEmptyObjects = 1 << 18

// These types let a decoder call package json without being called again for the same value.
type (
	versionJSON int
	refJSON     Ref
	moveJSON    Move
)

func jsonKeys(object reflect.Type) (keys []string) {
	for _, field := range reflect.VisibleFields(object) {
		if !field.Anonymous {
			key, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			keys = append(keys, key)
		}
	}
	return keys
}

// A jsonReader decodes text whose syntax is valid. It uses version 2 of package json, since
// version 1 takes repeated and miscased fields and does not say where an unknown one is.
type jsonReader struct {
	text         []byte
	emptyObjects int
	// err is the objection that ended the decoding, if it was not package json's.
	err error
}

func (r *jsonReader) errorAt(offset int, format string, args ...any) error {
	before := r.text[:offset]
	line, column := bytes.Count(before, []byte("\n")), utf8.RuneCount(before[bytes.LastIndexByte(before, '\n')+1:])
	return fmt.Errorf("line %d, column %d: %s", line+1, column+1, fmt.Sprintf(format, args...))
}

func (r *jsonReader) plan() (*Plan, error) {
	var file fileJSON
	err := json.Unmarshal(r.text, &file, json.RejectUnknownMembers(true), json.WithUnmarshalers(json.UnmarshalFromFunc(r.value)))
	if err != nil {
		return nil, r.explain(err)
	}
	return (*Plan)(&file.planJSON), nil
}

// value sees each value before package json does, and returns ErrUnsupported to leave it to the package.
func (r *jsonReader) value(d *jsontext.Decoder, target any) (err error) {
	rest := bytes.TrimLeft(r.text[d.InputOffset():], " \t\r\n,:")
	inside := bytes.TrimLeft(rest[1:], " \t\r\n")
	// require objects to the value unless it is ok, or has failed to decode already.
	require := func(ok bool, format string, args ...any) {
		if !ok && err == nil {
			r.err = r.errorAt(len(r.text)-len(rest), format, args...)
			err = r.err
		}
	}
	if rest[0] == '{' && inside[0] == '}' {
		r.emptyObjects++
		require(r.emptyObjects <= mostEmptyObjects, "the plan has more than the limit of %d empty ranks and steps", mostEmptyObjects)
		if err != nil {
			return err
		}
	}
	var text string
	switch v := target.(type) {
	case *Ref:
		*v = Ref{math.MinInt, math.MinInt} // A field that is missing keeps this.
		err = json.UnmarshalDecode(d, (*refJSON)(v))
		require(v.Group != math.MinInt, `the field "group" is missing`)
		require(v.Step != math.MinInt, `the field "step" is missing`)
	case *Move:
		v.Action = math.MaxUint8
		err = json.UnmarshalDecode(d, (*moveJSON)(v))
		require(v.Action != math.MaxUint8, `the field "action" is missing`)
	case *versionJSON:
		err = json.UnmarshalDecode(d, (*int)(v))
		require(*v >= 1, "there is no version %d; the first is 1", *v)
	case *Action:
		err = json.UnmarshalDecode(d, &text)
		*v = Action(slices.Index(jsonActions, text))
		require(slices.Contains(jsonActions, text), "unknown action %.40q: use %s", text, strings.Join(jsonActions, ", "))
	case *Operand:
		err = json.UnmarshalDecode(d, &text)
		o, ok := parseOperand(text)
		*v = o
		require(ok, "unknown operand %.40q: use %s, for chunk C and rank R", text, strings.Join(jsonPlaces, ", "))
	case *Origin:
		err = json.UnmarshalDecode(d, &text)
		o, _ := parseOperand(text)
		*v = Origin{o.Rank, o.Chunk}
		require(o.Place == PeerInput, "unknown origin %.40q: use %s, for chunk C and rank R", text, jsonPlaces[PeerInput])
	default:
		typ := reflect.TypeOf(target).Elem()
		if rest[0] == 'n' { // The package would take null for zero.
			return &json.SemanticError{GoType: typ}
		}
		if rest[0] == '[' && inside[0] == ']' && typ.Kind() == reflect.Slice {
			return d.SkipValue() // An empty list stays nil, as an absent one does.
		}
		return errors.ErrUnsupported
	}
	return err
}

var jsonKinds = map[reflect.Kind]string{
	reflect.Int: "an integer", reflect.Bool: "true or false", reflect.String: "a string", reflect.Slice: "a list", reflect.Struct: "an object",
}

// explain puts an error of package json in the terms of the file, where the package names Go's types.
func (r *jsonReader) explain(err error) error {
	if r.err != nil {
		return r.err
	}
	if e, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		if errors.Is(e, jsontext.ErrDuplicateName) {
			return r.errorAt(int(e.ByteOffset), "the field %q is repeated", e.JSONPointer.LastToken())
		}
		return r.errorAt(int(e.ByteOffset), "%v", e.Err)
	}
	e, ok := errors.AsType[*json.SemanticError](err)
	if !ok {
		return err
	}
	if errors.Is(e, json.ErrUnknownName) {
		return r.errorAt(int(e.ByteOffset), "unknown field %.40q: use %s", e.JSONPointer.LastToken(), strings.Join(jsonKeys(e.GoType), ", "))
	}
	d := jsontext.NewDecoder(bytes.NewBuffer(r.text[e.ByteOffset:]))
	_, _ = d.ReadToken() // The syntax is valid.
	return r.errorAt(int(e.ByteOffset), "expected %s, not %#.40q", jsonKinds[e.GoType.Kind()], r.text[e.ByteOffset:][:d.InputOffset()])
}
