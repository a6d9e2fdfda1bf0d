package main

import (
	"errors"
	"io"

	"golang.org/x/sys/unix"
)

// socketFloor is the bytes that must cross, sent both ways at once over loopback, from and to
// buffers that stay in cache.
func socketFloor(l load) (micros float64, err error) {
	ends, err := loopback()
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, unix.Close(ends[0]), unix.Close(ends[1])) }()
	buffers := [2][]byte{make([]byte, 256<<10), make([]byte, 256<<10)}
	return fastest(l.size, func(rank, _ int) error {
		err := exchange(ends[rank], buffers[rank], l.sent)
		if err != nil {
			err = errors.Join(err, unix.Shutdown(ends[rank], unix.SHUT_RDWR))
		}
		return err
	})
}

// exchange sends and receives n bytes, and polls where it would wait.
func exchange(fd int, buffer []byte, n int) error {
	for left := [2]int{n, n}; left != [2]int{}; {
		for i, move := range [2]func(int, []byte) (int, error){unix.Write, unix.Read} {
			if left[i] == 0 {
				continue
			}
			switch moved, err := move(fd, buffer[:min(left[i], len(buffer))]); {
			case errors.Is(err, unix.EAGAIN), errors.Is(err, unix.EINTR):
			case err != nil:
				return err
			case moved == 0:
				return io.ErrUnexpectedEOF
			default:
				left[i] -= moved
			}
		}
	}
	return nil
}

// loopback returns the ends of a connection. Those of package net would wake the runtime's
// poller with every packet. After an error the command exits, so nothing is closed.
func loopback() (ends [2]int, err error) {
	listener, err := renoSocket()
	if err != nil {
		return ends, err
	}
	if err := errors.Join(unix.Bind(listener, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}), unix.Listen(listener, 1)); err != nil {
		return ends, err
	}
	address, err := unix.Getsockname(listener)
	if err != nil {
		return ends, err
	}
	if ends[0], err = renoSocket(); err != nil {
		return ends, err
	}
	if err := unix.Connect(ends[0], address); err != nil {
		return ends, err
	}
	if ends[1], _, err = unix.Accept4(listener, unix.SOCK_CLOEXEC); err != nil {
		return ends, err
	}
	for _, fd := range ends {
		err = errors.Join(err, unix.SetNonblock(fd, true), unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1))
	}
	return ends, errors.Join(err, unix.Close(listener))
}

// renoSocket is like the tcp NIC's. A socket that had begun with BBR would stay paced.
func renoSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fd, err
	}
	return fd, unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno")
}
