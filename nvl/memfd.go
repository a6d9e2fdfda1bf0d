package nvl

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/ibchan/ibchan/internal/room"
)

const (
	// memfdName shows in /proc/PID/maps, and nowhere else.
	memfdName = "ibchan"
	// With its size sealed, no holder can make another's access fault.
	sizeSeals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW
	// A signal undoes a whole fallocate, and Go's runtime sends many. It divides room.Step.
	reserveStep = 2 << 20
)

func allocHost(n int) (*os.File, []byte, error) {
	fd, err := unix.MemfdCreate(memfdName, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, nil, os.NewSyscallError("memfd_create", err)
	}
	f := os.NewFile(uintptr(fd), memfdName)
	var b []byte
	if err = reserve(f, n, room.Check); err == nil {
		b, err = mapHost(f, n)
	}
	if err != nil {
		_ = f.Close()
		return nil, nil, err
	}
	return f, b, nil
}

func reserve(f *os.File, n int, checkRoom func(n int) error) error {
	for done := 0; done < n; {
		if done%room.Step == 0 {
			if err := checkRoom(n - done); err != nil {
				return err
			}
		}
		step := min(n-done, reserveStep)
		if err := unix.Fallocate(int(f.Fd()), 0, int64(done), int64(step)); err == nil {
			done += step
		} else if !errors.Is(err, unix.EINTR) {
			return os.NewSyscallError("fallocate", err)
		}
	}
	_, err := unix.FcntlInt(f.Fd(), unix.F_ADD_SEALS, sizeSeals|unix.F_SEAL_SEAL)
	return os.NewSyscallError("sealing", err)
}

// mapHost maps a memfd that is sealed at n bytes.
func mapHost(f *os.File, n int) ([]byte, error) {
	// Seals first: only then is the size final.
	if seals, err := unix.FcntlInt(f.Fd(), unix.F_GET_SEALS, 0); err != nil || seals&sizeSeals != sizeSeals {
		return nil, errors.New("the memory is not sealed against resizing")
	}
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	if info.Size() != int64(n) {
		return nil, fmt.Errorf("the memory holds %d bytes, not the %d announced", info.Size(), n)
	}
	b, err := unix.Mmap(int(f.Fd()), 0, n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	return b, os.NewSyscallError("mmap", err)
}
