// Runs any CUDA operator as the CPU's, in the order of the device's queue.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>

#include "memory.h"

namespace fakecuda {
using Values = std::vector<IValue>;
using Change = std::function<Tensor(const Tensor&)>;

inline at::Generator& generator_of(int index) {
  static at::Generator generators[kDevices] = {at::detail::createCPUGenerator(1), at::detail::createCPUGenerator(2)};
  return generators[index];
}

inline IValue changed(const IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  impl::GenericList list(value.toList().elementType());
  for (const IValue& each : value.toListRef()) list.push_back(changed(each, change));
  return list;
}

inline Values changed(Values values, const Change& change) {
  for (IValue& each : values) each = changed(each, change);
  return values;
}

inline std::vector<Tensor> tensors_in(const Values& values) {
  std::vector<Tensor> found;
  changed(values, [&](const Tensor& each) { return found.emplace_back(each); });
  return found;
}

inline bool contains(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

inline bool takes_indices(const OperatorHandle& op) {
  return op.schema().name() == "aten::index" || contains(op.schema().name(), "index_put");
}

inline Device device_of(const OperatorHandle& op, const Values& arguments) {
  std::optional<Device> device;
  for (const IValue& each : arguments)
    if (each.isDevice()) device = each.toDevice();
  for (const IValue& argument : arguments)
    for (const Tensor& each : tensors_in({argument})) {
      if (each.is_cpu() && (each.dim() == 0 || (takes_indices(op) && argument.isList()))) continue;
      TORCH_CHECK(!device || !device->has_index() || *device == each.device(),
                  "Expected all tensors to be on the same device, but found at least two devices, ", *device, " and ",
                  each.device(), "! (in ", op.schema().name(), ")");
      device = each.device();
    }
  return device.value_or(Device(kCUDA));
}

// Its result, or the shape of it, depends on values.
inline bool is_read(const OperatorHandle& op, const Values& arguments) {
  if (takes_indices(op)) {
    for (const Tensor& index : tensors_in({arguments[1]}))
      if (index.scalar_type() == kBool || index.is_cpu()) return true;
    return false;
  }
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape) ||
         contains(op.schema().name(), "::nms");
}

struct Kernel {
  OperatorHandle op;
  Values arguments;  // on the host
  const Fault* fault = nullptr;

  // `generator` stands in for the CPU's while it runs.
  Values run(at::Generator generator) {
    if (!op.hasTag(at::Tag::nondeterministic_seeded)) return run_past_bad_indices();
    at::Generator cpu = at::detail::getDefaultCPUGenerator();
    const Tensor kept = cpu.get_state();
    cpu.set_state(generator.get_state());
    Values results = run_past_bad_indices();
    generator.set_state(cpu.get_state());
    cpu.set_state(kept);
    return results;
  }

 private:
  // Where the CPU raises, a GPU's launch succeeds and gives results of the right shape.
  Values run_past_bad_indices() {
    try {
      return call(arguments);
    } catch (const c10::Error& error) {
      const bool is_bounds = contains(error.msg(), "out of bounds") || contains(error.msg(), "index out of range");
      if (!is_bounds) throw;
      fault = &kAssert;
      return call(changed(arguments, [](const Tensor& each) {
        return each.scalar_type() == kLong ? each.new_zeros(each.sizes()) : each;
      }));
    }
  }

  Values call(Values stack) const {
    impl::ExcludeDispatchKeyGuard no_autocast(autocast_dispatch_keyset);
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
    return stack;
  }
};

inline void fail(const Fault* found) {
  const Fault* none = nullptr;
  fault.compare_exchange_strong(none, found);
}

// The real run of a kernel that has so far only been tried, for the shapes of its results.
inline void queue_up(Kernel kernel, const Values& results, at::Generator generator) {
  kernel.arguments = changed(kernel.arguments, [](const Tensor& each) {
    return each.is_cuda() ? host_view(each) : host_copy(each);
  });
  queues[current].submit([=, targets = tensors_in(changed(results, host_view))]() mutable {
    if (!kernel.fault && !fault) {
      const std::vector<Tensor> values = tensors_in(kernel.run(generator));
      for (size_t at = 0; at < values.size(); at++) targets[at].copy_(values[at]);
    }
    fail(kernel.fault);
  });
}

inline void launch(const OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& parameters = op.schema().arguments();
  Values arguments = torch::jit::pop(*stack, parameters.size());
  DeviceGuard on_its_device(device_of(op, arguments));
  const bool must_queue = is_read(op, arguments) ? (queues[current].read(), false) : queues[current].launch();

  Kernel kernel{op};
  const Fault* wild = nullptr;
  std::vector<std::pair<Tensor, Tensor>> written;  // each with the tensor that the CPU writes
  for (size_t at = 0; at < arguments.size(); at++) {
    if (arguments[at].isDevice()) arguments[at] = Device(kCPU);
    const bool is_written = parameters[at].alias_info() && parameters[at].alias_info()->isWrite();
    kernel.arguments.push_back(changed(arguments[at], [&](const Tensor& each) {
      if (!each.is_cuda()) return each;
      Tensor twin = host_view(each);
      if (is_wild(each)) wild = &kIllegalAccess, twin = twin.new_zeros(twin.sizes());
      if (is_written) written.emplace_back(each, twin = must_queue ? host_copy(twin) : twin);
      return twin;
    }));
  }

  const bool draws_later = must_queue && op.hasTag(at::Tag::nondeterministic_seeded);
  const at::Generator as_it_was = draws_later ? generator_of(current).clone() : generator_of(current);
  Values results = kernel.run(generator_of(current));
  for (auto& [real, twin] : written) {  // the kernel may have resized it
    if (twin.storage().nbytes() > real.storage().nbytes())
      real.unsafeGetTensorImpl()->set_storage_keep_dtype(device_copy(twin).storage());
    if (twin.sizes() != real.sizes() || twin.strides() != real.strides()) shape_like(real, twin);
  }
  results = changed(results, [&](const Tensor& each) {
    for (auto& [real, twin] : written)
      if (twin.is_same(each)) return real;
    return device_copy(each);
  });

  must_queue ? queue_up({op, arguments, wild}, results, as_it_was) : fail(wild ? wild : kernel.fault);
  if (launches_block()) queues[current].drain();
  stack->insert(stack->end(), results.begin(), results.end());
}

inline Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.numel()) return to;
  Queue& queue = queues[(from.is_cuda() ? from : to).get_device()];
  const bool crosses = to.is_cuda() != from.is_cuda();
  if (to.is_cuda() && from.is_cuda() && to.device() != from.device()) queues[to.get_device()].drain();
  const bool must_queue = crosses && !non_blocking ? (queue.read(), false) : queue.launch();
  const Tensor source = must_queue && from.is_cpu() ? host_copy(from) : host_view(from);
  if (must_queue) queue.submit([target = host_view(to).tensor_data(), source] { target.copy_(source); });
  else host_view(to).copy_(source);
  return to;
}
}  // namespace fakecuda
