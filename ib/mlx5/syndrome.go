package mlx5

import (
	"fmt"

	"github.com/ibchan/ibchan/ib"
)

// A Syndrome is the cause that an error CQE gives.
type Syndrome struct { //nolint:errname // Named as in mlx5dv.h.
	// Code is byte 55 of the CQE.
	Code uint8
	// Vendor is byte 54, whose meaning is not published.
	Vendor uint8
}

const (
	codeLength     = 0x01
	codeMalformed  = 0x02
	codeProtection = 0x04
	codeFlushed    = 0x05
	codeUnknown    = 0xff // for a status that hardware has no syndrome for

	// The model's own choices.
	vendorViolation = 0x68
	vendorFailure   = 0x81
	vendorFlushed   = 0xf9
)

type meaning struct {
	status ib.Status
	text   string
}

// meanings pairs codes with statuses as rdma-core's providers/mlx5/cq.c does.
var meanings = map[uint8]meaning{
	codeLength:     {ib.LocalLengthError, "the message is longer than the NIC allows"},
	codeMalformed:  {ib.LocalOperationError, "the NIC could not carry out the work queue entry"},
	codeProtection: {ib.LocalProtectionError, "the local memory is not inside a registered region"},
	codeFlushed:    {ib.Flushed, "flushed after an earlier failure"},
	0x06:           {6, "a memory window could not be bound"},
	0x10:           {7, "the peer's response made no sense"},
	0x11:           {8, "the NIC could not access local memory"},
	0x12:           {ib.RemoteInvalidRequest, "the peer found the request invalid"},
	0x13:           {ib.RemoteAccessError, "the peer refused the key or the range"},
	0x14:           {ib.RemoteOperationError, "the peer could not carry out the request"},
	0x15:           {ib.RetriesExceeded, "transport retries exceeded: the peer or the link is down"},
	0x16:           {13, "the peer was never ready to receive"},
	0x22:           {16, "the peer aborted the request"},
}

func (s Syndrome) meaning() meaning {
	if m, ok := meanings[s.Code]; ok {
		return m
	}
	return meaning{21, "the NIC failed for an unknown reason"}
}

func (s Syndrome) Error() string {
	return fmt.Sprintf("%s (syndrome %#02x, vendor %#02x)", s.meaning().text, s.Code, s.Vendor)
}

// Unwrap returns the [ib.Status] that libibverbs would report.
func (s Syndrome) Unwrap() error { return s.meaning().status }

// syndromeOf returns what hardware would say of a request that ended with status.
func syndromeOf(status ib.Status) Syndrome {
	for code, m := range meanings {
		if m.status == status {
			return Syndrome{code, vendorFailure}
		}
	}
	return Syndrome{codeUnknown, vendorFailure}
}

// A violation is a breach of the rules by the owner of a queue pair.
type violation struct {
	code   uint8
	reason string
}

func violated(code uint8, format string, args ...any) *violation {
	return &violation{code, fmt.Sprintf(format, args...)}
}

func malformed(format string, args ...any) *violation {
	return violated(codeMalformed, format, args...)
}
