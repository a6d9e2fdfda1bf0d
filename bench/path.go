package bench

import (
	"context"
	"slices"

	"github.com/ibchan/ibchan"
)

// A route is the part of a path that the report tells of.
type route struct {
	Transport, NIC, Rings, Doorbell string
	Modelled                        bool
}

// routesOf lists the different ways in which comm, which may be nil, reaches its peers.
func routesOf(comm *ibchan.Comm) (routes []route) {
	if comm == nil {
		return nil
	}
	for _, p := range comm.Paths() {
		r := route{Transport: string(p.Transport)}
		if p.Transport != ibchan.NVL {
			r.NIC, r.Rings, r.Doorbell, r.Modelled = p.NIC, string(p.Rings), string(p.Doorbell), p.Modelled
		}
		if !slices.Contains(routes, r) {
			routes = append(routes, r)
		}
	}
	return routes
}

// merge gives each field the names that are in use on any route.
func merge(routes []route) route {
	names := func(field func(route) string) []string {
		var all []string
		for _, r := range routes {
			if name := field(r); name != "" {
				all = append(all, name)
			}
		}
		return distinct(all)
	}
	transports := names(func(r route) string { return r.Transport })
	slices.Reverse(transports) // nvl first
	return route{
		Transport: list(transports),
		NIC:       list(names(func(r route) string { return r.NIC })),
		Rings:     list(names(func(r route) string { return r.Rings })),
		Doorbell:  list(names(func(r route) string { return r.Doorbell })),
		Modelled:  slices.ContainsFunc(routes, func(r route) bool { return r.Modelled }),
	}
}

// Counters are the sums of all ranks' [ibchan.Counters], from Connect to the end
// of the sweep.
type Counters struct {
	Descriptors       uint64 `json:"descriptors"`
	WQEs              uint64 `json:"wqes"`
	AssistedDoorbells uint64 `json:"assisted_doorbells"`
}

// count puts the counters in the report.
func (r *runner) count(ctx context.Context) (err error) {
	if r.report.Counters, err = r.sumCounters(ctx, r.comm); err == nil && r.PeerComm != nil {
		r.report.PeerCounters, err = r.sumCounters(ctx, r.PeerComm)
	}
	return err
}

func (r *runner) sumCounters(ctx context.Context, comm *ibchan.Comm) (*Counters, error) {
	mine, err := comm.Counters()
	if err != nil {
		return nil, err
	}
	sum := Counters{mine.Descriptors, mine.WQEs, mine.AssistedDoorbells}
	for _, n := range []*uint64{&sum.Descriptors, &sum.WQEs, &sum.AssistedDoorbells} {
		total, err := r.total(ctx, int(*n))
		if err != nil {
			return nil, err
		}
		*n = uint64(total)
	}
	return &sum, nil
}
