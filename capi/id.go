//go:build cgo

package main

import (
	"bytes"
	"crypto/rand"
	"sync"

	"github.com/ibchan/ibchan/internal/bootstrap"
)

// A uniqueID is an ncclUniqueId: the place of a meeting on the host that made it, and a secret.
type uniqueID struct {
	magic  [8]byte
	secret [32]byte
	addr   [88]byte
}

var idMagic = [8]byte([]byte("ibchan\x00\x01"))

// reserved holds a *bootstrap.Reservation for each uniqueID that this process has made and not yet used.
var reserved sync.Map

func newID(id *uniqueID) error {
	interfaces, _ := bootstrap.SiteInterfaces()
	port, err := bootstrap.Reserve(interfaces)
	if err != nil {
		return err
	}
	*id = uniqueID{magic: idMagic}
	_, _ = rand.Read(id.secret[:]) // It never fails.
	copy(id.addr[:], port.Addr)
	reserved.Store(*id, port)
	return nil
}

func (id *uniqueID) meeting() (addr string, secret []byte, err error) {
	if id.magic != idMagic {
		return "", nil, badArgument("the unique id is not from this library's ncclGetUniqueId: all ranks must use ibchan")
	}
	return string(bytes.TrimRight(id.addr[:], "\x00")), bytes.Clone(id.secret[:]), nil
}

func (id *uniqueID) release() {
	if port, ok := reserved.LoadAndDelete(*id); ok {
		port.(*bootstrap.Reservation).Release()
	}
}
