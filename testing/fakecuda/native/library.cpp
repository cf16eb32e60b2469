// Registers the simulator with torch, and exports what its Python half needs.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "kernels.h"

namespace fakecuda {
using std::optional;
constexpr DispatchKeySet kKeys(DispatchKey::CUDA);

Tensor empty(IntArrayRef size, optional<ScalarType> dtype, optional<Layout>, optional<Device> device, optional<bool>,
             optional<MemoryFormat> format) {
  OptionalDeviceGuard on_its_device(device);
  return at::detail::empty_generic(size, &memory, kKeys, dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype, optional<Layout>,
                     optional<Device> device, optional<bool>) {
  OptionalDeviceGuard on_its_device(device);
  return at::detail::empty_strided_generic(size, stride, &memory, kKeys, dtype_or_default(dtype));
}

Tensor& set_part(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset);
  return tensor;
}

Tensor& set_whole(Tensor& tensor, Storage storage) {
  return set_part(tensor, storage, 0, {int64_t(storage.nbytes() / tensor.element_size())}, {1});
}

void record_stream(Tensor&, Stream) {}

// These may raise, so Python calls them as operators. Boxed, as each typed signature adds a second to the build.
void check(const OperatorHandle&, Values*) { raise_any_fault(); }
void synchronize(const OperatorHandle&, Values* stack) { queues[torch::jit::pop(*stack).toInt()].read(); }
void hold(const OperatorHandle&, Values* stack) {
  raise_any_fault();
  queues[torch::jit::pop(*stack).toInt()].hold();
}
void view_on_host(const OperatorHandle&, Values* stack) { stack->back() = host_view(stack->back().toTensor()); }
void get_rng_state(const OperatorHandle&, Values* stack) {
  raise_any_fault();
  stack->back() = generator_of(stack->back().toInt()).get_state();
}
void set_rng_state(const OperatorHandle&, Values* stack) {
  raise_any_fault();
  const Values given = torch::jit::pop(*stack, 2);
  generator_of(given[0].toInt()).set_state(given[1].toTensor());
}

template <BoxedKernel::BoxedKernelFunction* function>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<function>();
}

TORCH_LIBRARY(fakecuda, library) {
  SetAllocator(kCUDA, &memory);
  library.def("check() -> ()", boxed<check>());
  library.def("synchronize(int device) -> ()", boxed<synchronize>());
  library.def("hold(int device) -> ()", boxed<hold>());
  library.def("host_view(Tensor tensor) -> Tensor", boxed<view_on_host>());
  library.def("get_rng_state(int device) -> Tensor", boxed<get_rng_state>());
  library.def("set_rng_state(int device, Tensor state) -> ()", boxed<set_rng_state>());
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(boxed<launch>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy);
  library.impl("record_stream", record_stream);
  library.impl("set_.source_Storage", set_whole);
  library.impl("set_.source_Storage_storage_offset", set_part);
  // Views share their storage, and launch nothing.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  // torch has generic versions of these, which would win over the fallback and then look for cuDNN or a real kernel.
  for (const char* name : {"convolution", "convolution_backward", "index.Tensor", "cat", "_foreach_norm.Scalar"})
    library.impl(name, boxed<launch>());
}

extern "C" {
int fakecuda_device() { return current; }
void fakecuda_set_device(int index) { current = index; }
void fakecuda_release(int index) { queues[index].release(); }
int fakecuda_queued(int index) { return queues[index].queued; }
int fakecuda_finished(int index) { return queues[index].finished; }
int fakecuda_has_failed() { return fault != nullptr; }
void fakecuda_warn_of_reads(int warns) { warns_of_reads = warns; }
long fakecuda_allocated(int index) { return usage[index].allocated; }
long fakecuda_peak(int index) { return usage[index].peak; }
void fakecuda_reset_peak(int index) { usage[index].peak = usage[index].allocated.load(); }
void fakecuda_limit(int index, long bytes) { usage[index].limit = bytes; }
}
}  // namespace fakecuda
