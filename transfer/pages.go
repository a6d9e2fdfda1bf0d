package transfer

import (
	"cmp"
	"math"

	"github.com/ibchan/ibchan/gpu"
)

// MaxPages is the most pages in a request.
const MaxPages = 1 << 22

// Pages says what a request moves: the i-th page of one layout to the i-th of the other, in no particular order.
// If neither layout has indexes there is one page, which makes it a plain range of Size bytes.
//
// The request does not copy the slices. They must not change until it is done.
type Pages struct {
	// Size is the bytes in a page.
	Size          int
	Local, Remote Layout
	// Notification, unless it is nil, comes out of the peer's [Peer.Receive] once all the pages have arrived.
	Notification []byte
	// After, if set, holds the request back until the work that is in this stream now has ended.
	After gpu.Stream
	// Before, if set, holds back the work that is put in this stream from now on, until the pages have arrived. If the
	// request fails, the stream stays held until [Request.ReleaseStream] or [Endpoint.Close], so call [Request.Wait] before you
	// wait for the stream. While it is held, make no CUDA call that waits for all kernels, such as cudaFree or a kernel's first launch.
	Before gpu.Stream
}

// A Layout places pages in a region: page i starts at Offset + Indexes[i]*Stride.
type Layout struct {
	Offset int
	// Stride is the page's size by default.
	Stride int
	// Indexes is 0, 1, 2 and so on if it is nil. If it is empty and not nil, there are no pages.
	Indexes []int
}

// A side is a layout that has been checked against its region.
type side struct {
	Layout
	last int // the highest index that fits
}

// A plan is checked pages. Its bytes are numbered from 0, page after page.
type plan struct {
	size, count   int
	local, remote side
}

func newPlan(p *Pages, localBytes, remoteBytes int) (pl plan, err error) {
	pl.size, pl.count = p.Size, max(len(p.Local.Indexes), len(p.Remote.Indexes))
	switch l, r := p.Local.Indexes, p.Remote.Indexes; {
	case l == nil && r == nil:
		pl.count = 1
	case l != nil && r != nil && len(l) != len(r):
		return pl, invalid("there are %d local pages and %d remote ones", len(l), len(r))
	}
	switch {
	case p.Size < 1:
		return pl, invalid("the size of a page is %d, and must be at least 1", p.Size)
	case pl.count > MaxPages:
		return pl, invalid("there are %d pages, and the limit is %d", pl.count, MaxPages)
	case pl.count > math.MaxInt/p.Size:
		return pl, invalid("%d pages of %d bytes are too many bytes", pl.count, p.Size)
	}
	if pl.local, err = pl.fit("local", p.Local, localBytes); err == nil {
		pl.remote, err = pl.fit("remote", p.Remote, remoteBytes)
	}
	return pl, err
}

func (pl *plan) fit(name string, l Layout, bytes int) (side, error) {
	s := side{Layout: l}
	s.Stride = cmp.Or(l.Stride, pl.size)
	switch {
	case s.Stride < 0:
		return s, invalid("the %s stride, %d, is negative", name, s.Stride)
	case l.Offset < 0 || l.Offset > bytes-pl.size:
		return s, invalid("%d bytes at offset %d are outside the %s region of %d bytes", pl.size, l.Offset, name, bytes)
	}
	s.last = (bytes - pl.size - l.Offset) / s.Stride
	if l.Indexes == nil && pl.count-1 > s.last {
		return s, invalid("there are %d pages, and the %s region holds %d", pl.count, name, s.last+1)
	}
	for i, index := range l.Indexes {
		if index < 0 || index > s.last {
			return s, invalid("%s page %d has the index %d, and the region holds those from 0 to %d", name, i, index, s.last)
		}
	}
	return s, nil
}

func (pl *plan) bytes() int { return pl.count * pl.size }

// offset returns where a page starts, or -1 if the caller has since given it an index that does not fit.
func (s *side) offset(page int) int {
	if s.Indexes != nil {
		page = s.Indexes[page]
	}
	if page < 0 || page > s.last {
		return -1
	}
	return s.Offset + page*s.Stride
}

// A run is n bytes that are contiguous in both regions.
type run struct{ local, remote, n int }

var errChanged = invalid("the indexes changed while the request was running")

// appendRuns fills the capacity of runs with the bytes from from up to to, and returns how far that got.
// It joins neighbouring pages, into runs of up to longest bytes.
func (pl *plan) appendRuns(runs []run, from, to, longest int) ([]run, int, error) {
	page, within := from/pl.size, from%pl.size
	for from < to {
		local, remote := pl.local.offset(page), pl.remote.offset(page)
		if local < 0 || remote < 0 {
			return runs, from, errChanged
		}
		next := run{local + within, remote + within, min(pl.size-within, to-from, longest)}
		switch last := len(runs) - 1; {
		case last >= 0 && runs[last].precedes(next) && runs[last].n <= longest-next.n:
			runs[last].n += next.n
		case len(runs) == cap(runs):
			return runs, from, nil
		default:
			runs = append(runs, next)
		}
		from, within = from+next.n, within+next.n
		if within == pl.size {
			page, within = page+1, 0
		}
	}
	return runs, from, nil
}

func (r run) precedes(next run) bool {
	return r.local+r.n == next.local && r.remote+r.n == next.remote
}
