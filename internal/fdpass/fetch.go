package fdpass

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

	"github.com/ibchan/ibchan/internal/auth"
)

// ErrNotLocal is nvl.ErrNotLocal.
var ErrNotLocal = errors.New("not on this host (or in another network namespace)")

const backlogPause = 5 * time.Millisecond

// Fetch returns what the server at address offers under key, and a descriptor of it for the caller to close.
func Fetch(ctx context.Context, address string, secret []byte, key uint64) (Reply, *os.File, error) {
	conn, r, f, err := request(ctx, address, secret, key)
	if err != nil {
		return r, nil, err
	}
	_ = conn.Close() // the reply has arrived
	if err := r.check(key, f); err != nil {
		_ = f.Close() // a nil file only returns an error
		return r, nil, err
	}
	return r, f, nil
}

// request sends a key to the server at address. The caller closes the connection, and the reply's descriptor if it has one.
func request(ctx context.Context, address string, secret []byte, key uint64) (_ *net.UnixConn, r Reply, f *os.File, _ error) {
	// The address comes from a peer, and must not lead to some other service.
	if name, ok := strings.CutPrefix(address, addressPrefix); !ok || len(name) > 64 || strings.ContainsFunc(name, notBase32) {
		return nil, r, nil, fmt.Errorf("%.80q is not the address of an nvl server", address)
	}
	dialled, err := auth.Dial(ctx, secret, purpose, func() (net.Conn, error) { return dial(ctx, address) })
	if err != nil {
		return nil, r, nil, err
	}
	conn := dialled.(*net.UnixConn)
	defer interrupt(ctx, conn)()
	if err = binary.Write(conn, wire, key); err == nil {
		f, err = receive(conn, &r)
	}
	if err != nil {
		_ = conn.Close()
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		return nil, r, nil, fmt.Errorf("asking the peer for its memory: %w", err)
	}
	return conn, r, f, nil
}

// check returns nil if r and f are something that was on offer.
func (r Reply) check(key uint64, f *os.File) error {
	switch {
	case r.Status == unknownKey:
		return fmt.Errorf("unknown key %d: the peer offers no such segment", key)
	case r.Status == failed:
		return fmt.Errorf("the peer could not share its memory: %q", bytes.TrimRight(r.Reason[:], "\x00"))
	case r.Status != Host && r.Status != GPU && r.Status != multicast, r.Size <= 0, f == nil:
		return errors.New("the peer's reply is malformed")
	}
	return nil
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
