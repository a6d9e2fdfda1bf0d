// Package auth lets the two ends of a connection prove to each other that they
// know a job's secret, before anything else is parsed.
//
// The handshake is four messages of fixed size:
//
//	client: magic, version, nonce
//	server: magic, version, nonce
//	client: HMAC-SHA256(secret, "c", both greetings, purpose)
//	server: HMAC-SHA256(secret, "s", both greetings, purpose), or zeros to refuse
//
// A client that is refused may add a [Claim].
//
// The client proves itself first, so a stranger who dials a server gets nothing
// to test guesses against. Neither end reads past the handshake. What follows it
// is neither encrypted nor signed.
package auth

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"
)

// Version is that of the wire protocol: all that ranks send each other or share in
// memory. Every kind of rendezvous compares it first.
const Version = 3

const (
	// The line end makes a text server answer at once, not wait for more.
	magic      = "ibchan\r\n"
	nonceBytes = 32

	clientRole = 'c'
	serverRole = 's'
)

var (
	// ErrRefused reports that the two ends hold different secrets, or speak for
	// different purposes.
	ErrRefused = errors.New("wrong secret: the peer belongs to another job, or has a different secret; " +
		"ranks that share no home folder need the same IBCHAN_SECRET")
	// ErrVersion reports a peer that speaks another version of the protocol.
	ErrVersion = errors.New("ibchan versions differ")
	// ErrStranger reports a peer that does not speak the protocol at all.
	ErrStranger = errors.New("the peer is not ibchan")
)

// IsFinal reports whether a handshake has reached a server that will never admit this client.
func IsFinal(err error) bool {
	return errors.Is(err, ErrRefused) || errors.Is(err, ErrVersion) || errors.Is(err, ErrStranger)
}

type (
	greeting [len(magic) + 4 + nonceBytes]byte
	proof    [sha256.Size]byte
)

// A Claim says who a refused client takes itself for. Nothing vouches for it.
type Claim struct {
	Job  [sha256.Size]byte
	Rank uint32
}

// longAgo is a deadline that ends I/O at once.
var longAgo = time.Unix(1, 0)

// Dial runs [Client] on a connection from connect. It starts again if the
// server may have dropped a slow handshake to make room for others.
func Dial(ctx context.Context, secret []byte, purpose string, connect func() (net.Conn, error)) (net.Conn, error) {
	return DialWithClaim(ctx, secret, purpose, nil, connect)
}

// DialWithClaim is like [Dial], and sends claim if it is refused, unless that is nil.
func DialWithClaim(ctx context.Context, secret []byte, purpose string, claim *Claim, connect func() (net.Conn, error)) (net.Conn, error) {
	for {
		began := time.Now()
		conn, err := connect()
		if err != nil {
			return nil, ownCause(ctx, err)
		}
		if err = Client(ctx, conn, secret, purpose); err == nil {
			return conn, nil
		}
		if claim != nil && errors.Is(err, ErrRefused) {
			_ = binary.Write(conn, binary.BigEndian, claim) // It fits the socket's buffer, and the caller has its error.
		}
		_ = conn.Close()
		hungUp := errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
		if !hungUp || time.Since(began) < grace || ctx.Err() != nil {
			return nil, err
		}
	}
}

// ownCause returns the cause of ctx if its deadline ended a dial. The socket has a timer of its own, which may fire
// first, and whose error would be mistaken for ibchan's timeout.
func ownCause(ctx context.Context, err error) error {
	timedOut := errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, context.DeadlineExceeded)
	if deadline, ok := ctx.Deadline(); !timedOut || !ok || time.Now().Before(deadline) {
		return err
	}
	<-ctx.Done()
	if cause := context.Cause(ctx); !errors.Is(err, cause) {
		return fmt.Errorf("dial: %w", cause)
	}
	return err
}

// Client runs the dialling side of the handshake, for as long as ctx allows.
// Purpose names the service, so that a proof made for one is useless at
// another. After an error conn is good only for closing.
func Client(ctx context.Context, conn net.Conn, secret []byte, purpose string) error {
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(longAgo) })
	err := client(conn, secret, purpose)
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		return fmt.Errorf("handshake: %w", err)
	}
	return nil
}

func client(conn io.ReadWriter, secret []byte, purpose string) error {
	mine := newGreeting()
	if _, err := conn.Write(mine[:]); err != nil {
		return err
	}
	theirs, err := readGreeting(conn)
	if err != nil {
		return err
	}
	if err := theirs.checkVersion(); err != nil {
		return err
	}
	p := prove(secret, clientRole, mine, theirs, purpose)
	if _, err := conn.Write(p[:]); err != nil {
		return err
	}
	return expect(conn, prove(secret, serverRole, mine, theirs, purpose))
}

func server(conn io.ReadWriter, secret []byte, purpose string) error {
	theirs, err := readGreeting(conn)
	if err != nil {
		return err
	}
	// A client of any version gets a greeting back, so that it can report the mismatch.
	mine := newGreeting()
	if _, err := conn.Write(mine[:]); err != nil {
		return err
	}
	if err := theirs.checkVersion(); err != nil {
		return err
	}
	if err := expect(conn, prove(secret, clientRole, theirs, mine, purpose)); err != nil {
		_, _ = conn.Write(new(proof)[:])
		return err
	}
	p := prove(secret, serverRole, theirs, mine, purpose)
	_, err = conn.Write(p[:])
	return err
}

func newGreeting() (g greeting) {
	copy(g[:], magic)
	binary.BigEndian.PutUint32(g[len(magic):], Version)
	_, _ = rand.Read(g[len(g)-nonceBytes:]) // never fails
	return g
}

func readGreeting(r io.Reader) (g greeting, err error) {
	// A stranger may say less than a greeting and then wait.
	n, err := io.ReadFull(r, g[:len(magic)])
	if string(g[:n]) != magic[:n] {
		return g, fmt.Errorf("%w: it began with %q", ErrStranger, g[:n])
	}
	if err == nil {
		_, err = io.ReadFull(r, g[len(magic):])
	}
	return g, err
}

func (g greeting) checkVersion() error {
	return CheckVersion(binary.BigEndian.Uint32(g[len(magic):]))
}

// CheckVersion returns an [ErrVersion] unless a peer's version is ours.
func CheckVersion(theirs uint32) error {
	if theirs != Version {
		return fmt.Errorf("%w: the peer speaks protocol %d and this rank %d; run one release on every rank", ErrVersion, theirs, Version)
	}
	return nil
}

func prove(secret []byte, role byte, client, server greeting, purpose string) proof {
	mac := hmac.New(sha256.New, secret)
	mac.Write([]byte{role})
	mac.Write(client[:])
	mac.Write(server[:])
	mac.Write([]byte(purpose))
	return proof(mac.Sum(nil))
}

func expect(r io.Reader, want proof) error {
	var got proof
	if _, err := io.ReadFull(r, got[:]); err != nil {
		return err
	}
	if !hmac.Equal(got[:], want[:]) {
		return ErrRefused
	}
	return nil
}
