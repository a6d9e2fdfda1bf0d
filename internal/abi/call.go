package abi

import "unsafe"

// Fingerprint identifies a collective call. Names are padded with zero bytes,
// so a rank can print a peer's without sharing a table.
type Fingerprint struct {
	// Count has the call's count in its low CountBits. In a kernel's argument, the bits above
	// hold the size of an element if only bytes are to be compared. When the fingerprint of a
	// user's own collective is sent, they count the messages sent before it, because an unread
	// message would be taken for the call's data.
	Count uint64
	// Sequence is zero if only a message's Count and Type are compared.
	Sequence uint32
	Root     int32
	// Kernels see the names as wider words, since they would hold each byte in a register of its own.
	Collective [14]byte `cuda:"unsigned short[7]"`
	Channels   uint16
	Plan       [8]byte `cuda:"unsigned long long"`
	Type       [8]byte `cuda:"unsigned long long"`
	Op         [4]byte `cuda:"unsigned int"`
	// When a fingerprint is sent, Layout also has a hash of the rank's earlier calls added to it, its history.
	// So ranks that have disagreed without exchanging anything find out when they do.
	Layout uint32
}

// CountBits is the width of a call's own count.
//
//abigen:export
const CountBits = 48

// BytesType stands for the type where a count is of bytes.
const BytesType = "bytes"

// BatchName stands for the collective where a fingerprint is of several calls.
const BatchName = "batch"

// Compared returns what ranks compare of a kernel's argument.
func (f Fingerprint) Compared() Fingerprint {
	if width := f.Count >> CountBits; width != 0 {
		f.Count, f.Type = f.Count%(1<<CountBits)*width, [8]byte{}
		copy(f.Type[:], BytesType)
	}
	return f
}

// A LogEntry is a call that a rank has begun.
type LogEntry struct {
	Call Fingerprint
	// Builtin is 1 if the call uses VCCollective.
	Builtin uint32
	// Checksum is [LogEntry.Sum], by which the host knows that a kernel has written all of the entry.
	Checksum uint32
}

// HashFactor is the odd multiplier of checksums and of a rank's history.
//
//abigen:export
const HashFactor = 0x2545f491

// Sum hashes the 32-bit words before the checksum.
func (e *LogEntry) Sum() (sum uint32) {
	for _, word := range (*[unsafe.Offsetof(e.Checksum) / 4]uint32)(unsafe.Pointer(e)) {
		sum = sum*HashFactor + word
	}
	return sum
}

// LoggedCalls is the length of a [CallLog].
//
//abigen:export
const LoggedCalls = 256

// A CallLog has a rank's latest calls. Kernels log only those of plans in jobs whose ranks do not all map each other,
// and any that stalls.
//
//abigen:export
type CallLog struct {
	// Latest is the Sequence of the last entry, and OneWay that of the last call to send to a peer
	// whose fingerprint it does not read.
	Latest, OneWay uint32
	_              [56]byte
	// Entries is by Sequence, modulo its length.
	Entries [LoggedCalls]LogEntry
}

// FingerprintBuffer holds a peer's fingerprint. Kernels that map each other use it otherwise: see
// fingerprint.cuh.
//
//abigen:export
type FingerprintBuffer struct {
	Fingerprint Fingerprint
	// Stamp numbers the next fingerprint that this buffer will get.
	Stamp uint64
	_     [Line - 64]byte
}
