//go:build cgo

package verbs

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/fabric"
)

// choose is a variable so that tests can have ports that sysfs lacks.
var choose = fabric.System.Choose

func unavailable(why error) error { return fmt.Errorf("%w: %w", ErrUnavailable, why) }

func probe() error {
	_, err := usableLibrary()
	return err
}

// usableLibrary returns the library if it lists a device.
func usableLibrary() (library, error) {
	lib, err := load()
	if err != nil {
		return lib, unavailable(err)
	}
	switch n, err := lib.countDevices(); {
	case errors.Is(err, syscall.ENOSYS):
		return lib, unavailable(errors.New("the kernel has no RDMA support (load ib_uverbs and the NIC's driver)"))
	case err != nil:
		return lib, unavailable(fmt.Errorf("list the devices: %w", err))
	case n == 0:
		return lib, unavailable(errors.New("libibverbs lists no device " +
			"(load the NIC's driver and install its provider, as in ibverbs-providers; give a container /dev/infiniband)"))
	}
	return lib, nil
}

func open(settings Settings, member ib.Member) ([]ib.NIC, error) {
	resolved, err := fabric.Settings(settings).Resolve()
	if err != nil {
		return nil, err
	}
	lib, err := usableLibrary()
	if err != nil {
		return nil, err
	}
	request := fabric.Request{LocalRank: member.LocalRank, Ports: member.Ports}
	if member.GPU != nil {
		request.GPU = member.GPU.PCIAddress()
	}
	ports, err := choose(resolved, request)
	if err != nil {
		return nil, unavailable(err)
	}
	var nics []ib.NIC
	for _, port := range ports {
		n, err := openNIC(lib, port, resolved, member)
		if err != nil {
			err = unavailable(fmt.Errorf("%s: %w", port.Name(), err))
			for _, opened := range nics {
				err = errors.Join(err, opened.Close())
			}
			return nil, err
		}
		nics = append(nics, n)
	}
	return nics, nil
}
