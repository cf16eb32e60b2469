// Device memory is host memory that is counted, so a CPU kernel can work on it in place.
#pragma once
#include <ATen/core/Tensor.h>

#include <climits>
#include <cstring>

#include "device.h"

namespace fakecuda {
using at::Tensor;

struct Usage {
  std::atomic<long> allocated{0}, peak{0}, limit{LONG_MAX};
};
inline Usage usage[kDevices];

struct Memory final : Allocator {
  struct Block {
    DataPtr data;
    long bytes;
    Usage& owner;
    ~Block() { owner.allocated -= bytes; }
  };

  DataPtr allocate(size_t bytes) override {
    Usage& mine = usage[current];
    TORCH_CHECK_WITH(OutOfMemoryError, !bytes || mine.allocated + long(bytes) <= mine.limit,
                     "CUDA out of memory. Tried to allocate ", bytes, " bytes.");
    auto* block = new Block{GetCPUAllocator()->allocate(bytes), long(bytes), mine};
    mine.peak = std::max<long>(mine.peak, mine.allocated += bytes);
    // A queued kernel is first tried on memory that nothing has filled yet, and may take indices from it.
    if (bytes && !queues[current].is_idle()) std::memset(block->data.get(), 0, bytes);
    return {block->data.get(), block, [](void* each) { delete static_cast<Block*>(each); }, Device(kCUDA, current)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};
inline Memory memory;

inline void shape_like(const Tensor& tensor, const Tensor& model) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
}

inline Tensor laid_over(Storage storage, DispatchKey key, const Tensor& model) {
  Tensor tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), model.dtype());
  shape_like(tensor, model);
  return tensor;
}

// A CPU tensor over the same bytes, which keeps them alive.
inline Tensor host_view(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  auto* owner = new Storage(tensor.storage());
  DataPtr data(owner->mutable_data(), owner, [](void* each) { delete static_cast<Storage*>(each); }, kCPU);
  return laid_over(Storage({}, owner->nbytes(), std::move(data), GetCPUAllocator(), true), DispatchKey::CPU, tensor);
}

inline Tensor copied(const Tensor& tensor, Allocator* allocator, DispatchKey key) {
  Storage storage({}, tensor.storage().nbytes(), allocator, true);
  if (storage.nbytes()) std::memcpy(storage.mutable_data(), tensor.storage().data(), storage.nbytes());
  return laid_over(std::move(storage), key, tensor);
}
inline Tensor device_copy(const Tensor& tensor) { return copied(tensor, &memory, DispatchKey::CUDA); }
inline Tensor host_copy(const Tensor& tensor) { return copied(tensor, GetCPUAllocator(), DispatchKey::CPU); }

// Nothing is ever mapped this low.
inline bool is_wild(const Tensor& tensor) {
  return tensor.numel() && reinterpret_cast<uintptr_t>(tensor.storage().data()) < 1 << 16;
}
}  // namespace fakecuda
