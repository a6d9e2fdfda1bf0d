//go:build cgo

package gpu

// #include "driver.h"
import "C"

func (c cuContext) multicastGranularity(t Team) (int, error) {
	return value[int](C.ibgpu_multicast_granularity(c.c(), C.unsigned(t.Devices), C.size_t(t.Bytes)))
}

func (c cuContext) createMulticast(t Team) (cuMemory, error) {
	return value[cuMemory](C.ibgpu_multicast_create(c.c(), C.unsigned(t.Devices), C.size_t(t.Bytes)))
}

func (c cuContext) addDevice(object cuMemory, d cuDevice) error {
	return status(C.ibgpu_multicast_add(c.c(), object.c(), d.c()))
}

func (c cuContext) bind(object, m cuMemory, n int) error {
	return status(C.ibgpu_multicast_bind(c.c(), object.c(), m.c(), C.size_t(n)))
}

func (c cuContext) unbind(object cuMemory, d cuDevice, n int) error {
	return status(C.ibgpu_multicast_unbind(c.c(), object.c(), d.c(), C.size_t(n)))
}
