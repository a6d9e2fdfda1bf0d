package transfer

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/internal/cuda"
	"github.com/ibchan/ibchan/internal/testutil/fuzztest"
)

// FuzzControl gives a peer any stream of messages. It must serve or refuse each, and leave memory alone.
func FuzzControl(f *testing.F) {
	e, err := Listen(f.Context(), "127.0.0.1:0", &Config{Secret: []byte("secret"), NIC: sim.New(sim.Config{}), NICOnly: true})
	require.NoError(f, err)
	memory := bytes.Repeat([]byte{0xa5}, 64)
	region, err := e.Register(memory, Readable|Writable)
	require.NoError(f, err)
	f.Cleanup(func() { require.NoError(f, e.Close()) })
	// The samples are the same in every run, so zeros stand for the region's token.
	e.regions[token{}] = region
	handle := le.AppendUint64(nil, 1)
	open := appendMessage(nil, kindOpen, 1, slices.Concat(handle, make([]byte, 16)))
	fuzztest.Seed(f, open, slices.Concat(open, open), appendMessage(open, kindRelease, 0, handle), appendMessage(nil, kindNotify, 2, []byte("note")),
		appendMessage(nil, kindRevoke, 3, handle), appendMessage(nil, kindDropLane, 4, make([]byte, 8)), appendMessage(nil, kindDone, 1, []byte("{}")))
	f.Fuzz(func(t *testing.T, stream []byte) {
		p := newPeer(e, nil)
		defer p.end(nil)
		p.network, p.lanes, p.writing = e.networks[0], []*lane{{}}, true
		for in, err := bytes.NewReader(stream), error(nil); err == nil; {
			err = p.serveMessage(in)
		}
		for out := bytes.NewReader(p.out); out.Len() > 0; {
			k, _, _, err := readMessage(out)
			require.NoError(t, err)
			require.True(t, k.isReply())
		}
		e.forget(p)
		require.Empty(t, region.holders)
		require.Equal(t, bytes.Repeat([]byte{0xa5}, 64), memory)
	})
}

// A script is a connection that returns given bytes, and discards what it is sent.
type script struct {
	net.Conn
	io.Reader
}

func (s script) Read(b []byte) (int, error) { return s.Reader.Read(b) }
func (script) Write(b []byte) (int, error)  { return len(b), nil }
func (script) CloseWrite() error            { return nil }

// FuzzJoin plays the other end of joining. No queue pair that it names can answer, so it must be refused.
func FuzzJoin(f *testing.F) {
	e, err := Listen(f.Context(), "127.0.0.1:0", &Config{Secret: []byte("secret"), NIC: sim.New(sim.Config{NICs: 2})})
	require.NoError(f, err)
	f.Cleanup(func() { require.NoError(f, e.Close()) })
	steps := func(values ...any) (b []byte) {
		for _, v := range values {
			body, err := json.Marshal(v)
			require.NoError(f, err)
			b = appendMessage(b, kindJoin, 0, body)
		}
		return b
	}
	first, offer := hello{Addr: "a", Networks: []string{"sim"}, Host: &host{ID: "b"}}, laneOffer{Address: make([]byte, 16), MaxMessage: 8}
	one, three := []laneOffer{offer}, []laneOffer{offer, {Refusal: "no"}, offer}
	fuzztest.Seed(f, steps(first, one, one, one), steps(first, three, nil, three), steps(hello{}), steps(first, three, nil, []laneOffer{offer, offer}))
	f.Fuzz(func(t *testing.T, stream []byte) {
		p := newPeer(e, script{Reader: bytes.NewReader(stream)})
		defer p.end(nil)
		defer p.closeLanes()
		require.Error(t, p.meet(context.Background()))
	})
}

func FuzzGrant(f *testing.F) {
	var samples [][]byte
	for _, x := range []*export{nil, {Bytes: 99, Offset: 9, Keys: []uint64{1}}, {Bytes: 90, IPC: new(cuda.IPCHandle)}} {
		b, err := json.Marshal(grant{Addr: 1<<64 - 100, Len: 90, Keys: []ib.Key{1, 2}, OnGPU: x != nil && x.IPC != nil, Export: x})
		require.NoError(f, err)
		_, err = parseGrant(b, 2)
		require.NoError(f, err)
		samples = append(samples, b)
	}
	fuzztest.Seed(f, samples...)
	f.Fuzz(func(t *testing.T, b []byte) {
		g, err := parseGrant(b, 2)
		if err != nil {
			return
		}
		require.Positive(t, g.Len)
		require.LessOrEqual(t, uint64(g.Len), ^g.Addr)
		require.Len(t, g.Keys, 2)
		if x := g.Export; x != nil {
			require.GreaterOrEqual(t, min(x.Offset, x.Bytes), 0)
			require.LessOrEqual(t, uint64(x.Offset)+uint64(g.Len), uint64(x.Bytes))
			require.True(t, len(x.Keys) > 0 || g.OnGPU && x.IPC != nil)
		}
	})
}

func FuzzDescriptor(f *testing.F) {
	fuzztest.Seed(f, (&Region{token: token{1, 2, 3}}).Descriptor())
	f.Fuzz(func(t *testing.T, b []byte) {
		if parsed, err := parseDescriptor(b); err == nil {
			require.Equal(t, b, (&Region{token: parsed}).Descriptor())
		}
	})
}
