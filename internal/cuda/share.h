// Exporting memory that the program has allocated, and mapping it in a peer.
#include "memory.h"

typedef struct {
  CUdeviceptr base;
  size_t size;  // zero unless the address is in memory of the device that is not managed
  uint64_t buffer_id, block_id;
  bool legacy;
} ibgpu_piece;

// Describes the allocation of cuMemAlloc, or the mapping of cuMemMap, that holds the address p.
static ibgpu_piece ibgpu_piece_at(ibgpu_handle context, int ordinal, CUdeviceptr p) {
  scope s = enter(context);
  ibgpu_piece piece = {0};
  // The results are zeroed and wide, because the driver's booleans have no stated width.
  uint64_t managed = 0, legacy = 0;
  unsigned type = 0;
  int owner = -1;
  CUpointer_attribute which[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                 CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_BUFFER_ID,
                                 CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE};
  void* values[] = {&type, &managed, &owner, &piece.buffer_id, &legacy};
  if (TRY(s, cuPointerGetAttributes, COUNT(which), which, values, p) && type == CU_MEMORYTYPE_DEVICE &&
      !managed && owner == ordinal)
    TRY(s, cuMemGetAddressRange, &piece.base, &piece.size, p);
  piece.legacy = legacy;
  // The driver does not promise a new buffer id when other memory is mapped in the same reservation. If
  // it has no id for the block, the buffer's has to do.
  if (piece.size && !legacy)
    cu.cuPointerGetAttribute(&piece.block_id, CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID, p);
  return leave(&s, 0).code == CUDA_SUCCESS ? piece : (ibgpu_piece){0};
}

CALLS(ibgpu_ipc_export, (CUdeviceptr base, CUipcMemHandle* handle), cuIpcGetMemHandle, handle, base)
YIELDS(ibgpu_ipc_open, (CUipcMemHandle handle), CUdeviceptr, cuIpcOpenMemHandle, &out, handle,
       CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
CALLS(ibgpu_ipc_close, (CUdeviceptr p), cuIpcCloseMemHandle, p)

YIELDS(ibgpu_retain_mapped, (CUdeviceptr p), CUmemGenericAllocationHandle, cuMemRetainAllocationHandle, &out,
       (void*)p)
YIELDS(ibgpu_reserve, (size_t n), CUdeviceptr, cuMemAddressReserve, &out, n, 0, 0, 0)
CALLS(ibgpu_unreserve, (CUdeviceptr p, size_t n), cuMemAddressFree, p, n)
CALLS(ibgpu_unmap_at, (CUdeviceptr p, size_t n), cuMemUnmap, p, n)

static ibgpu_result ibgpu_map_at(ibgpu_handle context, CUdevice device, ibgpu_handle memory, CUdeviceptr p,
                                 size_t n) {
  scope s = enter(context);
  map_at(&s, device, memory, p, n);
  return leave(&s, 0);
}
