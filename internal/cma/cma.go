// Package cma reads the memory of another process on this host, by Linux's cross memory attach.
//
// It never writes to a process, and never changes who may trace this one. So it works only where the kernel already
// allows it, which Yama, seccomp or a container's namespaces may not.
package cma

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/ibchan/ibchan/internal/abi"
)

const tokenBytes = 16

// An Identity is what a process tells those that are to read it.
type Identity struct {
	// PID has its meaning only in Namespace.
	PID       int
	Namespace string
	// Token is random, and lies at TokenAddr for as long as the process lives.
	Token     [tokenBytes]byte
	TokenAddr uint64
}

var token [tokenBytes]byte

// Self returns this process's identity.
var Self = sync.OnceValue(func() Identity {
	_, _ = rand.Read(token[:])                       // It cannot fail.
	namespace, _ := os.Readlink("/proc/self/ns/pid") // Open refuses an empty one.
	return Identity{PID: os.Getpid(), Namespace: namespace, Token: token, TokenAddr: abi.Addr(token[:])}
})

// A Process is one that this process has been able to read.
type Process struct{ id Identity }

// Open reads a process's token, or says why it cannot.
func Open(id Identity) (*Process, error) {
	if id.Namespace == "" || id.Namespace != Self().Namespace {
		return nil, errors.New("the processes are not known to share a PID namespace")
	}
	p := &Process{id}
	if err := p.Read(nil, 0); err != nil {
		return nil, err
	}
	return p, nil
}

// Read fills dst from an address of the process. If it fails, dst is cleared.
func (p *Process) Read(dst []byte, addr uint64) error {
	// The same call reads the token, since the process may have ended and left its PID to another.
	var found [tokenBytes]byte
	local := [...]unix.Iovec{{Base: &found[0]}, {Base: abi.First(dst)}}
	local[0].SetLen(tokenBytes)
	local[1].SetLen(len(dst))
	remote := [...]unix.RemoteIovec{{Base: uintptr(p.id.TokenAddr), Len: tokenBytes}, {Base: uintptr(addr), Len: len(dst)}}
	n, err := unix.ProcessVMReadv(p.id.PID, local[:], remote[:], 0)
	switch {
	case err != nil:
		err = os.NewSyscallError("process_vm_readv", err)
	case found != p.id.Token:
		err = fmt.Errorf("process %d is not the peer", p.id.PID)
	case n != tokenBytes+len(dst):
		err = fmt.Errorf("only %d of %d bytes could be read", n-tokenBytes, len(dst))
	default:
		return nil
	}
	clear(dst)
	return err
}
