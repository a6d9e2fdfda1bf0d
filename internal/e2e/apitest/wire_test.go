package apitest

import (
	"fmt"
	"go/ast"
	"go/types"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/internal/auth"
)

// wireDeclarations names what ranks send each other or share in memory: types and constants,
// or a file for all of those in it. A type brings the constants of its own package that have it.
var wireDeclarations = map[string][]string{
	"internal/auth":      {"magic", "greeting", "proof", "Claim", "clientRole", "serverRole"},
	"internal/bootstrap": {"wire.go", "rankInfo", "Failure", "rendezvousPurpose", "linkPurpose", "fullMeshRanks", "maxBacklog", "ticketBytes", "entryBytes"},
	"internal/abi":       {"link.go", "ll.go", "Line", "SmallJob", "CountBits", "FingerprintBuffer", "Length", "HashFactor"},
	"internal/watchdog":  {"reply"},
	"ib/tcp":             {"wire.go"},
	"transfer":           {"wire.go"},
	"ib/verbs":           {"address", "addressMagic"},
	"internal/fdpass":    {"purpose", "addressPrefix", "Reply"},
	"internal/transport": {"buffersKey", "mapRequest", "mapReply"},
}

// sendsJSON reports whether a generic function is one that sends a value to other ranks as JSON.
// They are those of package transport that take a context.
func sendsJSON(generic types.Object) bool {
	f, ok := generic.(*types.Func)
	if !ok || short(f.Pkg().Path()) != "internal/transport" {
		return false
	}
	params := f.Signature().Params()
	return params.Len() > 0 && params.At(0).Type().String() == "context.Context"
}

func qualified(o types.Object) string { return short(o.Pkg().Path()) + "." + o.Name() }

func TestRecordOfTheWire(t *testing.T) {
	src, r := load(t, "1"), Record{"version": strconv.Itoa(auth.Version)}
	for name, wanted := range wireDeclarations {
		scope := src.check(t, name, nil).Scope()
		for _, want := range wanted {
			found := false
			for _, declared := range scope.Names() {
				o := scope.Lookup(declared)
				if declared != want && filepath.Base(src.fset.Position(o.Pos()).Filename) != want {
					continue
				}
				found = true
				switch o := o.(type) {
				case *types.Const:
					r[qualified(o)] = o.Val().ExactString()
				case *types.TypeName:
					r[qualified(o)] = shape(r, o.Type())
				}
			}
			require.True(t, found, "%s has no %s", name, want)
		}
	}

	declared := len(r)
	for name := range src.shipped() {
		info := &types.Info{Instances: map[*ast.Ident]types.Instance{}, Uses: map[*ast.Ident]types.Object{}}
		src.check(t, name, info)
		for generic, instance := range info.Instances {
			if sendsJSON(info.Uses[generic]) {
				r["message "+shape(r, instance.TypeArgs.At(0))] = ""
			}
		}
	}
	require.Greater(t, len(r), declared, "no function sends a message as JSON")

	check(t, "wire.txt", r, func(was, now Record) string {
		broken, added := compare(was, now)
		if was["version"] != now["version"] {
			return "The protocol has a new version, so run `make api`:\n" + broken + added
		}
		return "This BREAKS jobs that mix releases, even if it only adds. Raise auth.Version, unless only a name " +
			"that does not travel has changed, and run `make api`:\n" + broken + added
	})
}

// shape writes a type out down to its basic types, and adds the constants of those to r.
func shape(r Record, t types.Type) string {
	if named, ok := types.Unalias(t).(*types.Named); ok && named.Obj().Pkg() != nil {
		p := named.Obj().Pkg()
		if !isOurs(p.Path()) {
			return qualified(named.Obj())
		}
		for _, name := range p.Scope().Names() {
			if c, ok := p.Scope().Lookup(name).(*types.Const); ok && types.Identical(c.Type(), named) {
				r[qualified(c)] = c.Val().ExactString()
			}
		}
	}
	switch u := t.Underlying().(type) {
	case *types.Pointer:
		return "*" + shape(r, u.Elem())
	case *types.Slice:
		return "[]" + shape(r, u.Elem())
	case *types.Array:
		return fmt.Sprintf("[%d]%s", u.Len(), shape(r, u.Elem()))
	case *types.Map:
		return "map[" + shape(r, u.Key()) + "]" + shape(r, u.Elem())
	case *types.Struct:
		var fields []string
		for i := range u.NumFields() {
			fields = append(fields, strings.TrimSpace(u.Field(i).Name()+" "+shape(r, u.Field(i).Type())+" "+u.Tag(i)))
		}
		return "{" + strings.Join(fields, "; ") + "}"
	default:
		return u.String()
	}
}
