package transfer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ibchan/ibchan/internal/auth"
	"github.com/ibchan/ibchan/internal/shortage"
	"github.com/ibchan/ibchan/internal/sockets"
	"github.com/ibchan/ibchan/nvl"
)

// acceptBacklog is the most peers that wait for Accept. Further ones are turned away.
const acceptBacklog = 4096

var errEndpointClosed = fmt.Errorf("the endpoint is closed: %w", net.ErrClosed)

// An Endpoint is a process's part in transfers: its NICs, its regions and its peers.
type Endpoint struct {
	cfg        Config
	addr       netip.AddrPort
	otherAddrs []netip.Addr // for peers that cannot reach addr
	networks   []*network   // the best first
	host       *host        // nil if peers on this host use a NIC
	segments   *nvl.Server
	lastKey    atomic.Uint64 // of segments
	server     *auth.Server
	kernels    kernels       // if there is a GPU
	dialled    chan struct{} // has a token if waiting may not be empty
	alive      context.Context
	stop       context.CancelCauseFunc
	close      func() error

	// mu also guards which regions each peer has open.
	mu      sync.Mutex
	peers   map[*Peer]struct{}
	waiting []*Peer // for Accept
	regions map[token]*Region
}

// Listen starts an endpoint at a TCP address, such as "10.0.0.1:7000". With port 0 it takes a free one, within
// IBCHAN_PORT_RANGE if that is set. With no host it listens on all interfaces, and its tcp NIC on those that IBCHAN_SOCKET_IFNAME allows.
// ctx bounds only Listen.
func Listen(ctx context.Context, address string, cfg *Config) (*Endpoint, error) {
	e := &Endpoint{
		dialled: make(chan struct{}, 1), peers: make(map[*Peer]struct{}), regions: make(map[token]*Region),
	}
	e.alive, e.stop = context.WithCancelCause(context.Background())
	e.close = sync.OnceValue(e.release)
	if err := e.listen(ctx, address, cfg); err != nil {
		return nil, errors.Join(fmt.Errorf("transfer: listen at %q: %w", address, shortage.Explain(err)), e.Close())
	}
	return e, nil
}

func (e *Endpoint) listen(ctx context.Context, address string, cfg *Config) (err error) {
	if ctx == nil {
		return errNilContext
	}
	if e.cfg, err = cfg.resolve(); err != nil {
		return err
	}
	l, err := sockets.ListenAt(ctx, address)
	if err != nil {
		return err
	}
	if err := e.open(ctx, l.Addr().(*net.TCPAddr).AddrPort()); err != nil {
		return errors.Join(err, l.Close())
	}
	e.server = auth.Serve(l, e.cfg.Secret, purpose, e.admit)
	return nil
}

func (e *Endpoint) open(ctx context.Context, bound netip.AddrPort) (err error) {
	ips := []netip.Addr{bound.Addr().Unmap()}
	if ips[0].IsUnspecified() {
		list, _ := sockets.SiteInterfaces()
		if ips, err = sockets.Candidates(list, netip.Addr{}); err != nil {
			return err
		}
	}
	e.addr, e.otherAddrs = netip.AddrPortFrom(ips[0], bound.Port()), ips[1:]
	if e.cfg.GPU != nil {
		if err := e.kernels.load(e.cfg.GPU); err != nil {
			return err
		}
	}
	if !e.cfg.NICOnly {
		if e.segments, err = nvl.Listen(e.cfg.Secret); err != nil {
			return err
		}
		e.host = thisHost(e.segments.Address())
	}
	return e.openNetworks(ctx)
}

// Addr returns the address for peers to dial.
func (e *Endpoint) Addr() string { return e.addr.String() }

// Dial connects to the endpoint at address, and tests the path to it. ctx bounds only Dial.
func (e *Endpoint) Dial(ctx context.Context, address string) (*Peer, error) {
	p, err := e.dial(ctx, address)
	if err != nil {
		return nil, fmt.Errorf("transfer: dial %s: %w", address, shortage.Explain(err))
	}
	return p, nil
}

func (e *Endpoint) dial(ctx context.Context, address string) (*Peer, error) {
	if ctx == nil {
		return nil, errNilContext
	}
	if e.alive.Err() != nil {
		return nil, errEndpointClosed
	}
	ctx, cancel := context.WithTimeout(ctx, e.cfg.Timeout)
	defer cancel()
	defer context.AfterFunc(e.alive, cancel)()
	target, err := sockets.ParseTarget(address)
	if err != nil {
		return nil, err
	}
	conn, err := sockets.Dialer{Secret: e.cfg.Secret, Purpose: purpose}.DialTarget(ctx, target)
	if err != nil {
		return nil, err
	}
	return e.join(ctx, conn)
}

// admit serves a connection that has proved the secret.
func (e *Endpoint) admit(conn net.Conn) {
	if !e.hasRoom() {
		e.cfg.Logger.Warn("turned a peer away, since too many wait for Accept", "from", conn.RemoteAddr())
		_ = conn.Close() // The dialler reports it.
		return
	}
	ctx, cancel := context.WithTimeout(e.alive, e.cfg.Timeout)
	defer cancel()
	p, err := e.join(ctx, conn)
	if err != nil {
		e.cfg.Logger.Warn("a peer could not join", "from", conn.RemoteAddr(), "reason", err)
		return
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.waiting = append(e.waiting, p)
	signal(e.dialled)
}

// hasRoom first drops the peers that have left, so that a program which never accepts can serve any number in turn.
func (e *Endpoint) hasRoom() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.waiting = slices.DeleteFunc(e.waiting, (*Peer).isSpent)
	return len(e.waiting) < acceptBacklog
}

// Accept waits for a peer that has dialled the endpoint. A peer can use regions before it is accepted.
// Accept may skip one that has left without sending a notification.
func (e *Endpoint) Accept(ctx context.Context) (*Peer, error) {
	err := errNilContext
	if ctx != nil {
		err = context.Cause(e.alive)
	}
	for err == nil {
		if p := e.nextWaiting(); p != nil {
			return p, nil
		}
		select {
		case <-e.dialled:
		case <-ctx.Done():
			err = context.Cause(ctx)
		case <-e.alive.Done():
			err = errEndpointClosed
		}
	}
	return nil, fmt.Errorf("transfer: accept: %w", err)
}

func (e *Endpoint) nextWaiting() (p *Peer) {
	e.mu.Lock()
	defer e.mu.Unlock()
	p, _ = shift(&e.waiting, e.dialled)
	return p
}

// Close closes the endpoint's peers and regions, and returns any error of [Region.Close]. It releases the streams that
// requests hold, and may be repeated.
func (e *Endpoint) Close() error { return e.close() }

func (e *Endpoint) release() (err error) {
	e.mu.Lock()
	e.stop(errEndpointClosed) // This ends every peer.
	peers, regions := slices.Collect(maps.Keys(e.peers)), slices.Collect(maps.Values(e.regions))
	e.mu.Unlock()
	if e.server != nil {
		err = e.server.Close()
	}
	// The regions close concurrently, since each may wait for the same stopped peer.
	errs := make([]error, len(regions))
	var closing sync.WaitGroup
	for i, r := range regions {
		closing.Go(func() { errs[i] = r.Close() })
	}
	closing.Wait()
	for _, p := range peers {
		closing.Go(p.hangUp)
	}
	closing.Wait()
	for _, n := range e.networks {
		errs = append(errs, n.close())
	}
	if e.segments != nil {
		errs = append(errs, e.segments.Close())
	}
	return errors.Join(err, errors.Join(errs...))
}
