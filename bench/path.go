package bench

import (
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
