//go:build cgo

package verbs

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/ibchan/ibchan/internal/fabric"
)

const mlx5Variable = "IBCHAN_LIBMLX5"

// sysfs is a variable so that tests can have devices that the host lacks.
var sysfs = fabric.System

// A provider makes the direct queue pairs of a NIC.
//
// Ordinary queue pairs share a few doorbells, to which libmlx5 copies whole
// requests under a lock that a kernel cannot take. So the direct ones have a
// domain, and with it one doorbell, that only ever gets single 8-byte stores.
type provider struct {
	mlx5Library
	domain domain
	shared error // why the domain has no doorbell of its own
}

// openProvider sets n.provider, unless it is set. The caller holds n.mu.
func (n *nic) openProvider() error {
	if n.provider != nil {
		return nil
	}
	// A device's name says nothing, since udev may have changed it.
	link, _ := os.Readlink(filepath.Join(string(sysfs), "class/infiniband", n.port.Device, "device/driver"))
	switch driver := filepath.Base(link); {
	case n.port.Software:
		return notMLX5("software plays it")
	case link != "" && !strings.HasPrefix(driver, "mlx5"):
		return notMLX5(fmt.Sprintf("its driver is %q", driver))
	}
	path := cmp.Or(os.Getenv(mlx5Variable), "libmlx5.so.1")
	lib, err := loadMLX5(path)
	if err != nil {
		return fmt.Errorf("%w (install rdma-core's mlx5 provider, as in ibverbs-providers, or set %s to the path of libmlx5.so.1)", err, mlx5Variable)
	}
	if !lib.supports(n.device) {
		// A second copy of the library disowns the devices of the first.
		return notMLX5(fmt.Sprintf("%q is not the provider that libibverbs uses for it", path))
	}
	n.provider = &provider{mlx5Library: lib}
	n.provider.domain, n.provider.shared = n.device.allocDomain()
	return nil
}

func notMLX5(why string) error {
	return fmt.Errorf("it is not an mlx5 device: %s (choose a ConnectX or BlueField with IBCHAN_IB_HCA, or use ibrc)", why)
}

func (n *nic) closeProvider() error {
	if n.provider == nil {
		return nil
	}
	return n.failed("free the domain of direct queue pairs", n.device.freeDomain(n.provider.domain))
}
