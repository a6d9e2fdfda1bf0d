package bootstrap

import (
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
)

// A Reservation is a port for a meeting. Rank 0 can listen on it, and the kernel gives it to
// nobody else meanwhile.
type Reservation struct {
	Addr string
	// socket is bound, and never listens.
	socket *os.File
}

// ReserveLoopback is for the ranks of one host.
func ReserveLoopback() (*Reservation, error) { return bindPort(loopback) }

// Reserve takes a port on one of [Config.Interfaces]. With no list it guesses where other
// hosts reach this one.
func Reserve(interfaces string) (*Reservation, error) {
	ip, err := interfaceIP(interfaces, false)
	if err != nil && interfaces != "" {
		return nil, err
	} else if err != nil {
		ip = loopback // The host is alone.
	}
	return bindPort(ip)
}

func bindPort(ip netip.Addr) (*Reservation, error) {
	family, name := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: ip.As16()})
	if ip.Is4() {
		family, name = unix.AF_INET, &unix.SockaddrInet4{Addr: ip.As4()}
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	if err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1); err == nil {
		err = unix.Bind(fd, name)
	}
	if err == nil {
		name, err = unix.Getsockname(fd)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, os.NewSyscallError("bind", err)
	}
	var port int
	switch name := name.(type) {
	case *unix.SockaddrInet4:
		port = name.Port
	case *unix.SockaddrInet6:
		port = name.Port
	}
	return &Reservation{netip.AddrPortFrom(ip, uint16(port)).String(), os.NewFile(uintptr(fd), "reserved port")}, nil
}

// Release gives the port back, unless rank 0 listens there.
func (r *Reservation) Release() { _ = r.socket.Close() } // Nothing was written.
