package plan

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strconv"
	"strings"
	"unicode/utf16"
)

// MaxJSONBytes is the size of the largest plan that can be read.
const MaxJSONBytes = 32 << 20

var errOversized = invalidf("the plan is larger than the limit of %d MiB", MaxJSONBytes>>20)

func oversized(n int64) error {
	return fmt.Errorf("%w: it has %d bytes, and may have %d", errOversized, n, MaxJSONBytes)
}

// Read reads a plan in JSON and validates it. The text is UTF-8, or UTF-16 with a
// byte order mark. An error names a line and column, or a rank, group and step.
func Read(r io.Reader) (*Plan, error) {
	if f, ok := r.(fs.File); ok {
		if info, err := f.Stat(); err == nil && info.Size() > MaxJSONBytes {
			return nil, oversized(info.Size())
		}
	}
	text, err := io.ReadAll(io.LimitReader(r, MaxJSONBytes+1))
	if err != nil {
		return nil, err
	}
	if len(text) > MaxJSONBytes {
		return nil, errOversized
	}
	p, err := parsePlan(toUTF8(text))
	if err == nil {
		err = p.Validate()
	}
	if err != nil {
		return nil, err
	}
	return p, nil
}

// UnmarshalJSON replaces p, unless text is null or in error. It refuses unknown and
// repeated fields as [Read] does, but does not validate the plan.
func (p *Plan) UnmarshalJSON(text []byte) error {
	if string(text) == "null" {
		return nil
	}
	if len(text) > MaxJSONBytes {
		return oversized(int64(len(text)))
	}
	parsed, err := parsePlan(text)
	if err == nil {
		*p = *parsed
	}
	return err
}

func toUTF8(text []byte) []byte {
	for _, order := range []binary.ByteOrder{binary.LittleEndian, binary.BigEndian} {
		if len(text) >= 2 && len(text)%2 == 0 && order.Uint16(text) == '\uFEFF' {
			units := make([]uint16, len(text)/2-1)
			for i := range units {
				units[i] = order.Uint16(text[2+2*i:])
			}
			return []byte(string(utf16.Decode(units)))
		}
	}
	return bytes.TrimPrefix(text, []byte("\uFEFF"))
}

func parsePlan(text []byte) (*Plan, error) {
	r := newJSONReader(text)
	if r.checkVersion(); r.err != nil {
		return nil, invalid(r.err)
	}
	p := r.plan()
	if r.err != nil {
		return nil, invalid(r.err)
	}
	return p, nil
}

// checkVersion checks the syntax too. It comes before all else, since a newer
// version may have any fields.
func (r *jsonReader) checkVersion() {
	if len(bytes.TrimSpace(r.text)) == 0 {
		r.err = errors.New("the plan is empty")
		return
	}
	var fields map[string]json.RawMessage
	err := json.Unmarshal(r.text, &fields)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		r.failAt(int(syntax.Offset)-1, "%v", syntax)
		return
	}
	version, _ := strconv.Atoi(string(fields["version"]))
	switch {
	case fields != nil && fields["version"] == nil:
		r.failAt(0, `a plan needs "version": %d`, Version)
	case version > Version:
		r.err = fmt.Errorf("the plan has version %d, and this ibchan reads up to version %d: use a newer one", version, Version)
	}
}

func (r *jsonReader) plan() *Plan {
	p := new(Plan)
	r.object(planKeys, 0, func(key string) {
		switch key {
		case "version":
			if version := r.integer(); version < 1 {
				r.fail("there is no version %d; the first is 1", version)
			}
		case "name":
			p.Name = r.string()
		case "collective":
			p.Collective = Collective(r.string())
		case "root":
			p.Root = r.integer()
		case "inputs":
			p.Inputs = r.integer()
		case "outputs":
			p.Outputs = r.integer()
		case "chunks":
			p.Chunks = r.integer()
		case "channels":
			p.Channels = r.integer()
		case "in_place":
			p.InPlace = r.boolean()
		case "ranks":
			p.Ranks = readList(r, r.rank)
		}
	})
	return p
}

var (
	planKeys = []string{"version", "name", "collective", "root", "inputs", "outputs", "chunks", "channels", "in_place", "ranks"}
	rankKeys = []string{"scratch", "want", "groups"}
	stepKeys = []string{"channel", "lag", "after", "wait", "flush", "moves", "signal"}
	refKeys  = []string{"group", "step"}
	moveKeys = []string{"action", "from", "to"}
)

func (r *jsonReader) rank() (rank Rank) {
	r.object(rankKeys, 0, func(key string) {
		switch key {
		case "scratch":
			rank.Scratch = r.integer()
		case "want":
			rank.Want = readList(r, func() []Origin { return readList(r, r.origin) })
		case "groups":
			rank.Groups = readList(r, func() []Step { return readList(r, r.step) })
		}
	})
	return rank
}

func (r *jsonReader) step() (s Step) {
	r.object(stepKeys, 0, func(key string) {
		switch key {
		case "channel":
			s.Channel = r.integer()
		case "lag":
			s.Lag = r.integer()
		case "after":
			s.After = readList(r, r.ref)
		case "wait":
			s.Wait = readList(r, r.integer)
		case "flush":
			s.Flush = readList(r, r.integer)
		case "moves":
			s.Moves = readList(r, r.move)
		case "signal":
			s.Signal = readList(r, r.integer)
		}
	})
	return s
}

func (r *jsonReader) ref() (ref Ref) {
	r.object(refKeys, len(refKeys), func(key string) {
		if key == "group" {
			ref.Group = r.integer()
		} else {
			ref.Step = r.integer()
		}
	})
	return ref
}

func (r *jsonReader) move() (m Move) {
	r.object(moveKeys, 1, func(key string) {
		switch key {
		case "action":
			name := r.string()
			action := slices.Index(jsonActions, name)
			if m.Action = Action(action); action < 0 {
				r.fail("unknown action %.40q: use %s", name, strings.Join(jsonActions, ", "))
			}
		case "from":
			m.Sources = readList(r, r.operand)
		case "to":
			m.Targets = readList(r, r.operand)
		}
	})
	return m
}

func (r *jsonReader) operand() Operand {
	text := r.string()
	o, ok := parseOperand(text)
	if !ok {
		r.fail("unknown operand %.40q: use %s, for chunk C and rank R", text, strings.Join(jsonPlaces, ", "))
	}
	return o
}

func (r *jsonReader) origin() Origin {
	text := r.string()
	o, _ := parseOperand(text)
	if o.Place != PeerInput {
		r.fail("unknown origin %.40q: use %s, for chunk C and rank R", text, jsonPlaces[PeerInput])
	}
	return Origin{o.Rank, o.Chunk}
}
