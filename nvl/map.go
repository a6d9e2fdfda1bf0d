package nvl

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/auth"
)

const backlogPause = 5 * time.Millisecond

// ErrNotLocal reports that no server has the address here. A server that has
// closed looks the same as one on another host.
var ErrNotLocal = errors.New("not on this host (or in another network namespace)")

// Map maps the segment that the server at address offers under key: GPU memory
// for device to use, or host memory if device is nil. The mapping stays valid
// after its owner closes or dies.
//
// Its errors have no prefix, and read as the reason why two ranks cannot share
// memory.
func Map(ctx context.Context, address string, secret []byte, key uint64, device *gpu.Device) (*Segment, error) {
	r, f, err := fetch(ctx, address, secret, key)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }() // a mapping needs no descriptor

	if err := r.check(key, f); err != nil {
		return nil, err
	}
	s := &Segment{size: int(r.Size)}
	switch onGPU := r.Status == statusGPU; {
	case r.Status == statusMulticast:
		err = errors.New("the peer offers a multicast object, but this rank asked for memory")
	case onGPU != (device != nil):
		err = fmt.Errorf("the peer offers %s, but this rank asked for %s", kindName(onGPU), kindName(!onGPU))
	case onGPU:
		s.device, err = mapDevice(f, s.size, device, r.Owner)
	default:
		s.host, err = mapHost(f, s.size)
	}
	if err != nil {
		return nil, err
	}
	return s, nil
}

// check returns nil if r and f are something that was on offer.
func (r reply) check(key uint64, f *os.File) error {
	switch {
	case r.Status == statusUnknownKey:
		return fmt.Errorf("unknown key %d: the peer offers no such segment", key)
	case r.Status == statusFailed:
		return fmt.Errorf("the peer could not share its memory: %q", bytes.TrimRight(r.Reason[:], "\x00"))
	case r.Status != statusHost && r.Status != statusGPU && r.Status != statusMulticast, r.Size <= 0, f == nil:
		return errors.New("the peer's reply is malformed")
	}
	return nil
}

func fetch(ctx context.Context, address string, secret []byte, key uint64) (reply, *os.File, error) {
	// The address comes from a peer, and must not lead to some other service.
	if name, ok := strings.CutPrefix(address, addressPrefix); !ok || len(name) > 64 || strings.ContainsFunc(name, notBase32) {
		return reply{}, nil, fmt.Errorf("%.80q is not the address of an nvl server", address)
	}
	dialled, err := auth.Dial(ctx, secret, purpose, func() (net.Conn, error) { return dial(ctx, address) })
	if err != nil {
		return reply{}, nil, err
	}
	conn := dialled.(*net.UnixConn)
	defer func() { _ = conn.Close() }()

	defer interrupt(ctx, conn)()
	var r reply
	var f *os.File
	if err = binary.Write(conn, wire, key); err == nil {
		r, f, err = receive(conn)
	}
	if err != nil {
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		return r, nil, fmt.Errorf("asking the peer for its memory: %w", err)
	}
	return r, f, nil
}

// dial connects to a server of this user.
func dial(ctx context.Context, address string) (net.Conn, error) {
	for {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", address)
		switch {
		case errors.Is(err, unix.EAGAIN):
			// Unlike TCP, a Unix socket does not wait for room in a full backlog.
			select {
			case <-time.After(backlogPause):
				continue
			case <-ctx.Done():
				return nil, fmt.Errorf("the peer accepts no connection: %w", context.Cause(ctx))
			}
		case errors.Is(err, unix.ECONNREFUSED):
			return nil, ErrNotLocal
		case err != nil:
			return nil, err
		}
		if err := checkUser(conn.(*net.UnixConn), os.Geteuid()); err != nil {
			_ = conn.Close()
			return nil, err
		}
		return conn, nil
	}
}

func notBase32(r rune) bool { return (r < 'A' || r > 'Z') && (r < '2' || r > '7') }

func mapDevice(f *os.File, n int, device *gpu.Device, owner gpu.UUID) (*gpu.Memory, error) {
	visible, err := gpu.Devices()
	if err != nil {
		return nil, err
	}
	// An owner that is hidden from this process leaves the import to decide.
	for _, peer := range visible {
		if peer.UUID() != owner {
			continue
		}
		if ok, err := device.CanAccess(peer); err != nil {
			return nil, err
		} else if !ok {
			return nil, fmt.Errorf("GPU %d has no peer access to GPU %d (%s)", device.Ordinal(), peer.Ordinal(), owner)
		}
	}
	m, err := device.Import(f, n)
	if err != nil {
		return nil, fmt.Errorf("GPU %d cannot map the memory of %s: %w", device.Ordinal(), owner, err)
	}
	return m, nil
}
