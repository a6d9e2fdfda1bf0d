package transfer

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/cma"
	"github.com/ibchan/ibchan/internal/cuda"
)

// After the handshake of package auth, a peer's control link carries messages: a kind of one byte, an id of 8, a
// length of 4 and a body. Integers are little-endian. No data of a request travels here.

// purpose names the protocol, and changes when it does.
const purpose = "transfer 1"

type kind uint8

const (
	// These are a step of joining, in JSON: a hello, and then for each kind of NIC that is tried, three lists of laneOffer.
	kindJoin kind = iota + 1

	// Each of these has a reply with the same id.
	kindNotify   // the body is the notification
	kindOpen     // the body is a handle of 8 bytes and a token, and the reply a grant in JSON
	kindRelease  // the sender has finished with the handle in the body
	kindRevoke   // the sender is closing the handle's region; the reply says that its user has finished
	kindDropLane // the body is a lane's number, in 8 bytes; the reply says that nothing more can arrive by it

	// These are the replies.
	kindDone
	kindNoRegion
	kindBacklog
	kindEnd // is not a kind
)

const (
	headerBytes = 13
	// MaxNotification is the most bytes in a notification.
	MaxNotification = 1 << 20

	descriptorPrefix = "ibr1"
)

// A token names a region. It is random, so a stale or made-up one names none.
type token [16]byte

type hello struct {
	Addr     string
	Networks []string
	Host     *host
}

// A host tells peers on the same host how to reach an endpoint's memory without a NIC.
type host struct {
	// ID is the same for processes that share a kernel.
	ID      string
	Process cma.Identity
	// Segments is the address of an nvl server.
	Segments string
}

// A laneOffer is one end of a queue pair, or the reason why that is of no use.
type laneOffer struct {
	Address    []byte
	MaxMessage int
	FenceAddr  uint64
	FenceKey   ib.Key
	Refusal    string
}

// A grant tells a peer how to reach a region.
type grant struct {
	Addr   uint64
	Len    int
	Access Access
	Keys   []ib.Key // by lane
	OnGPU  bool
	GPU    gpu.UUID
	// Export is set if the peer may map the region.
	Export *export
}

// An export is memory of Bytes bytes, in which a region starts at Offset. It is named either by IPC, or by Keys on the
// owner's nvl server: one for host memory, and one for each piece of GPU memory.
type export struct {
	Bytes, Offset int
	IPC           *cuda.IPCHandle
	Keys          []uint64
}

var le = binary.LittleEndian

func (k kind) isReply() bool { return k >= kindDone }

func appendMessage(b []byte, k kind, id uint64, body []byte) []byte {
	return append(le.AppendUint32(le.AppendUint64(append(b, byte(k)), id), uint32(len(body))), body...)
}

func readMessage(r io.Reader) (k kind, id uint64, body []byte, err error) {
	var header [headerBytes]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return 0, 0, nil, err
	}
	k, id = kind(header[0]), le.Uint64(header[1:])
	n := le.Uint32(header[9:])
	valid := k >= kindJoin && k < kindEnd && n <= MaxNotification
	switch k { //nolint:exhaustive // The others have bodies of any length.
	case kindOpen:
		valid = n == uint32(8+len(token{}))
	case kindRelease, kindRevoke, kindDropLane:
		valid = n == 8
	}
	if !valid {
		return 0, 0, nil, fmt.Errorf("a malformed message of kind %d and %d bytes", k, n)
	}
	body = make([]byte, n)
	_, err = io.ReadFull(r, body)
	return k, id, body, err
}

func parseDescriptor(b []byte) (token, error) {
	if len(b) != len(descriptorPrefix)+len(token{}) || string(b[:len(descriptorPrefix)]) != descriptorPrefix {
		return token{}, invalid("the %d bytes are not a region's descriptor", len(b))
	}
	return token(b[len(descriptorPrefix):]), nil
}

func parseGrant(b []byte, lanes int) (g grant, err error) {
	if err := json.Unmarshal(b, &g); err != nil {
		return g, fmt.Errorf("the peer's reply is malformed: %w", err)
	}
	valid := g.Len > 0 && g.Addr+uint64(g.Len) > g.Addr && len(g.Keys) == lanes
	if x := g.Export; valid && x != nil {
		valid = x.Offset >= 0 && x.Bytes >= g.Len && x.Offset <= x.Bytes-g.Len && (x.IPC == nil) != (len(x.Keys) == 0) && (g.OnGPU || len(x.Keys) == 1)
	}
	if !valid {
		return g, fmt.Errorf("the peer's reply is malformed: it describes %d bytes at %#x with %d keys", g.Len, g.Addr, len(g.Keys))
	}
	return g, nil
}
