//go:build !cgo

package cuda

import "errors"

var errNoCgo = errors.New("this program was built without cgo (build it with CGO_ENABLED=1)")

func openDriver(string) (int, error)   { return 0, errNoCgo }
func isOutOfMemory(error) bool         { return false }
func describe(int) (Properties, error) { return Properties{}, errNoCgo }

func (cuDevice) canAccess(cuDevice) (bool, error)      { return false, errNoCgo }
func (cuDevice) hasPeerAtomics(cuDevice) (bool, error) { return false, errNoCgo }
func (cuDevice) retain() (cuContext, error)            { return 0, errNoCgo }
func (cuDevice) release() error                        { return errNoCgo }

func (copyStream) read([]byte, Ptr) error                   { return errNoCgo }
func (copyStream) fetch(Ptr, int) error                     { return errNoCgo }
func (copyStream) fetchByKernel(cuFunction, Ptr, int) error { return errNoCgo }
func (copyStream) write(Ptr, []byte, bool) error            { return errNoCgo }
func (copyStream) copy(Ptr, Ptr, int) error                 { return errNoCgo }

func (cuContext) push() error                                        { return errNoCgo }
func (cuContext) pop() error                                         { return errNoCgo }
func (cuContext) another(cuDevice) (cuContext, error)                { return 0, errNoCgo }
func (cuContext) destroy() error                                     { return errNoCgo }
func (cuContext) freeBytes() (int, error)                            { return 0, errNoCgo }
func (cuContext) alloc(int) (Ptr, error)                             { return 0, errNoCgo }
func (cuContext) free(Ptr) error                                     { return errNoCgo }
func (cuContext) allocHost(int) (Ptr, error)                         { return 0, errNoCgo }
func (cuContext) freeHost(Ptr) error                                 { return errNoCgo }
func (cuContext) register(hostAddr, int, bool) error                 { return errNoCgo }
func (cuContext) unregister(hostAddr) error                          { return errNoCgo }
func (cuContext) devicePointer(hostAddr) (Ptr, error)                { return 0, errNoCgo }
func (cuContext) measure(int, Ptr, int) (int, int, error)            { return 0, 0, errNoCgo }
func (cuContext) granularity(cuDevice, bool, bool) (int, error)      { return 0, errNoCgo }
func (cuContext) create(cuDevice, bool, bool, int) (cuMemory, error) { return 0, errNoCgo }
func (cuContext) exportFD(cuMemory) (int, error)                     { return 0, errNoCgo }
func (cuContext) importFD(int) (cuMemory, error)                     { return 0, errNoCgo }
func (cuContext) drop(cuMemory) error                                { return errNoCgo }
func (cuContext) mapFor(cuDevice, cuMemory, int, int) (Ptr, error)   { return 0, errNoCgo }
func (cuContext) unmap(Ptr, int) error                               { return errNoCgo }
func (cuContext) multicastGranularity(Team) (int, error)             { return 0, errNoCgo }
func (cuContext) createMulticast(Team) (cuMemory, error)             { return 0, errNoCgo }
func (cuContext) addDevice(cuMemory, cuDevice) error                 { return errNoCgo }
func (cuContext) bind(cuMemory, cuMemory, int) error                 { return errNoCgo }
func (cuContext) unbind(cuMemory, cuDevice, int) error               { return errNoCgo }
func (cuContext) dmaBuf(Ptr, int) (int, error)                       { return 0, errNoCgo }
func (cuContext) flush() error                                       { return errNoCgo }
func (cuContext) fill(StreamHandle, Ptr, byte, int) error            { return errNoCgo }
func (cuContext) createStream(bool) (StreamHandle, error)            { return 0, errNoCgo }
func (cuContext) destroyStream(StreamHandle) error                   { return errNoCgo }
func (cuContext) syncStream(StreamHandle) error                      { return errNoCgo }
func (cuContext) queryStream(StreamHandle) (bool, error)             { return false, errNoCgo }
func (cuContext) copyAsync(StreamHandle, Ptr, Ptr, int) error        { return errNoCgo }
func (cuContext) createEvent() (cuEvent, error)                      { return 0, errNoCgo }
func (cuContext) destroyEvent(cuEvent) error                         { return errNoCgo }
func (cuContext) queryEvent(cuEvent, bool) (bool, error)             { return false, errNoCgo }
func (cuContext) load([]byte) (cuModule, error)                      { return 0, errNoCgo }
func (cuContext) symbolSize(cuModule, string) (int, error)           { return 0, errNoCgo }
func (cuContext) function(cuModule, string, int) (cuFunction, error) { return 0, errNoCgo }
func (cuContext) paramSize(cuFunction) (int, error)                  { return 0, errNoCgo }
func (cuContext) occupancy(cuFunction, int, int) (int, error)        { return 0, errNoCgo }
func (cuContext) launch(launchArgs, []byte, []cuEvent, []cuNode) (bool, error) {
	return false, errNoCgo
}
func (cuContext) ptxVersion(cuFunction) (int, error)             { return 0, errNoCgo }
func (cuContext) beginCapture(StreamHandle) error                { return errNoCgo }
func (cuContext) endCapture(StreamHandle, bool) (cuGraph, error) { return 0, errNoCgo }
func (cuContext) launchGraph(cuGraph, StreamHandle) error        { return errNoCgo }
func (cuContext) destroyGraph(cuGraph) error                     { return errNoCgo }

func (cuContext) exportFabric(cuMemory) (FabricHandle, error) { return FabricHandle{}, errNoCgo }
func (cuContext) importFabric(FabricHandle) (cuMemory, error) { return 0, errNoCgo }

func (cuContext) pieceAt(int, Ptr) Piece                   { return Piece{} }
func (cuContext) exportIPC(Ptr) (IPCHandle, error)         { return IPCHandle{}, errNoCgo }
func (cuContext) openIPC(IPCHandle) (Ptr, error)           { return 0, errNoCgo }
func (cuContext) closeIPC(Ptr) error                       { return errNoCgo }
func (cuContext) retainMapped(Ptr) (cuMemory, error)       { return 0, errNoCgo }
func (cuContext) reserve(int) (Ptr, error)                 { return 0, errNoCgo }
func (cuContext) unreserve(Ptr, int) error                 { return errNoCgo }
func (cuContext) mapAt(cuDevice, cuMemory, Ptr, int) error { return errNoCgo }
func (cuContext) unmapAt(Ptr, int) error                   { return errNoCgo }

func (cuContext) captureID(StreamHandle) (CaptureID, error)              { return 0, errNoCgo }
func (cuContext) awaitEvent(cuEvent, StreamHandle) error                 { return errNoCgo }
func (cuContext) markEvent(cuEvent, cuEvent, StreamHandle) (bool, error) { return false, errNoCgo }

func (cuEvent) lastCapture() (CaptureID, cuNode, cuHolder) { return 0, 0, 0 }
func (cuHolder) held() bool                                { return false }
func (cuHolder) letGo()                                    {}
