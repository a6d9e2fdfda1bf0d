package tcp

import (
	"io"
	"net"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A socket is a non-blocking descriptor that the runtime knows nothing of. Its
// system calls are raw: they never sleep, and the scheduler would otherwise take
// the processor from a poller in the middle of a large copy.
//
// Reads and writes that would block return zero and no error.
type socket int32

const maxSegments = 128

// A vector is scratch space for the kernel's list of buffers.
type vector [maxSegments]unix.Iovec

// duplicateSocket returns a socket that outlives conn.
func (n *nic) duplicateSocket(conn net.Conn) (socket, error) {
	raw, err := conn.(*net.TCPConn).SyscallConn()
	if err != nil {
		return 0, err
	}
	var fd int
	if failed := raw.Control(func(old uintptr) { fd, err = unix.FcntlInt(old, unix.F_DUPFD_CLOEXEC, 0) }); failed != nil {
		return 0, failed
	}
	if err != nil {
		return 0, os.NewSyscallError("dup", err)
	}
	socket(fd).restoreCongestion(n.congestion, clusterRTT)
	return socket(fd), nil
}

func (s socket) close()      { _ = unix.Close(int(s)) }
func (s socket) closeWrite() { _ = unix.Shutdown(int(s), unix.SHUT_WR) }

// write passes MSG_NOSIGNAL, since a C program that embeds the library may not
// be ignoring SIGPIPE.
func (s socket) write(buffers []unix.Iovec) (int, error) {
	raceSent()
	if len(buffers) == 1 {
		n, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(s), uintptr(unsafe.Pointer(buffers[0].Base)), uintptr(buffers[0].Len), unix.MSG_NOSIGNAL, 0, 0)
		clear(buffers)
		return result(n, errno)
	}
	return result(s.message(unix.SYS_SENDMSG, buffers, unix.MSG_NOSIGNAL))
}

func (s socket) read(b []byte) (int, error) {
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(s), uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)), 0, 0, 0)
	return readResult(n, errno)
}

// readTwo fills first and then second.
func (s socket) readTwo(v *vector, first, second []byte) (int, error) {
	v.set(0, first)
	v.set(1, second)
	return readResult(s.message(unix.SYS_RECVMSG, v[:2], 0))
}

func (v *vector) set(i int, b []byte) {
	v[i].Base = &b[0]
	v[i].SetLen(len(b))
}

func (s socket) message(call uintptr, buffers []unix.Iovec, flags uintptr) (uintptr, unix.Errno) {
	header := unix.Msghdr{Iov: &buffers[0]}
	header.SetIovlen(len(buffers))
	n, _, errno := unix.RawSyscall(call, uintptr(s), uintptr(unsafe.Pointer(&header)), flags)
	clear(buffers) // Keep no pointer into memory that may be unmapped.
	return n, errno
}

func result(n uintptr, errno unix.Errno) (int, error) {
	switch errno {
	case 0:
		return int(n), nil
	case unix.EAGAIN, unix.EINTR:
		return 0, nil
	}
	return 0, errno
}

func readResult(n uintptr, errno unix.Errno) (int, error) {
	if errno == 0 {
		if n == 0 {
			return 0, io.EOF
		}
		raceReceived()
	}
	return result(n, errno)
}

// epollNow fills events without waiting, and returns how many.
func epollNow(set int, events []unix.EpollEvent) int {
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(set), uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), 0, 0, 0)
	if errno != 0 {
		return 0
	}
	return int(n)
}
