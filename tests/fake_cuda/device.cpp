// A `cuda:0` for a CPU build of torch.
//
// Its tensors carry the CUDA dispatch keys, so CUDA's autocast lists and autograd's device thread
// apply to them. For the length of one operator they are relabelled as CPU tensors, and the CPU's
// kernel runs.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <algorithm>
#include <mutex>

using namespace c10;
using Tensors = std::vector<at::Tensor>;

namespace {

const Device GPU(DeviceType::CUDA, 0), HOST(DeviceType::CPU);

long long operators = 0, waits = 0;
std::recursive_mutex relabelling;

// What torch asks of any device.

struct Guard : impl::NoOpDeviceGuardImpl<DeviceType::CUDA> {
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, GPU); }
  Stream getDefaultStream(Device) const override { return Stream(Stream::DEFAULT, GPU); }
  Stream exchangeStream(Stream) const noexcept override { return Stream(Stream::DEFAULT, GPU); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

struct HostMemory : Allocator {
  DataPtr allocate(size_t bytes) override {
    auto memory = GetCPUAllocator()->allocate(bytes);
    memory.unsafe_set_device(GPU);
    return memory;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  bool isPinnedPtr(const void*) const override { return true; }
  int getNumGPUs() const override { return 1; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};

// Moving tensors between the devices without touching their memory.

struct OpenTensor : TensorImpl {
  void set_device(Device device) { device_opt_ = device; }  // the member is protected
};

void relabel(const Storage& storage, Device device) {
  storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
}

void relabel(const Tensors& tensors, Device device) {
  for (const auto& tensor : tensors) {
    auto* impl = tensor.unsafeGetTensorImpl();
    impl->_change_backend_component_keys(device);
    static_cast<OpenTensor*>(impl)->set_device(device);
    if (impl->has_storage()) relabel(impl->storage(), device);
  }
}

// One call of an operator.

void collect(const IValue& value, Tensors& found) {
  if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
  if (value.isList())
    for (const auto& element : value.toListRef()) collect(element, found);
}

bool among(const std::string& name, std::initializer_list<const char*> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

struct Call {
  std::string name;
  Tensors inputs, on_gpu;
  std::vector<Storage> storages;
  Device target = GPU;
  bool blocking = true, reads_host = false, reads_host_scalar = false, indexes_by_mask = false;

  // Reads the arguments, and rewrites those that the CPU's kernel would refuse.
  Call(const FunctionSchema& schema, IValue* arguments)
      : name(schema.name().substr(schema.name().find("::") + 2)) {
    for (size_t at = 0; at < schema.arguments().size(); at++) {
      auto& value = arguments[at];
      const auto& parameter = schema.arguments()[at].name();
      size_t known = inputs.size();
      collect(value, inputs);
      if (parameter == "indices" && value.isList())
        for (; known < inputs.size(); known++)
          indexes_by_mask |= inputs[known].scalar_type() == kBool;
      if (value.isStorage()) storages.push_back(value.toStorage());
      if (value.isDevice()) {
        target = value.toDevice().is_cpu() ? HOST : GPU;
        value = HOST;
      }
      if (parameter == "non_blocking" && value.toBool()) {
        blocking = false;
        value = false;
      }
    }
    for (const auto& tensor : inputs) {
      if (tensor.is_cuda()) on_gpu.push_back(tensor);
      else if (tensor.dim()) reads_host = true;
      else reads_host_scalar = true;
    }
  }

  bool copies() const { return among(name, {"copy_", "_to_copy", "_foreach_copy_"}); }

  bool indexes() const {
    return among(name, {"index", "index_put_", "index_put", "_index_put_impl_"});
  }

  bool mixes_devices() const {
    bool reads_only_a_shape = name.ends_with("_like") || name.starts_with("new_");
    return reads_host && !copies() && !reads_only_a_shape && !(indexes() && inputs[0].is_cuda());
  }

  bool makes_host_wait(const OperatorHandle& op) const {
    if (indexes()) return reads_host || indexes_by_mask;
    if (copies()) return blocking && (reads_host || reads_host_scalar || target == HOST);
    return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  }

  bool launches_kernel(const FunctionSchema& schema) const {
    const auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
    bool is_view = alias && !alias->isWrite();
    return !is_view && name.find("empty") == std::string::npos &&
           !among(name, {"_unsafe_view", "set_", "resize_", "_local_scalar_dense"});
  }
};

// Like tensor cores, it sums 16-bit products in fp32. On most CPUs that is also far faster.
void run_kernel(const OperatorHandle& op, const Call& call, torch::jit::Stack& stack, size_t first) {
  bool is_product = among(call.name, {"mm", "addmm", "bmm"}) && op.schema().overload_name().empty();
  auto dtype = is_product ? call.inputs[0].scalar_type() : kFloat;
  bool widens = at::isReducedFloatingType(dtype) &&
                std::ranges::all_of(call.inputs, [&](auto& t) { return t.scalar_type() == dtype; });
  for (size_t at = first; widens && at < stack.size(); at++)
    if (stack[at].isTensor()) stack[at] = stack[at].toTensor().to(kFloat);
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
  if (widens) stack[first] = stack[first].toTensor().to(dtype);
}

void run_on_host(const OperatorHandle& op, DispatchKeySet, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  size_t first = stack->size() - schema.arguments().size();
  Call call(schema, stack->data() + first);
  TORCH_CHECK(!call.mixes_devices(),
              "Expected all tensors to be on the same device, but found cuda:0 and cpu! (in ",
              call.name, ")");
  waits += call.makes_host_wait(op);
  operators += call.launches_kernel(schema);

  std::lock_guard<std::recursive_mutex> held(relabelling);
  relabel(call.on_gpu, HOST);
  for (const auto& storage : call.storages) relabel(storage, HOST);
  try {
    impl::ExcludeDispatchKeyGuard plain(autograd_dispatch_keyset_with_ADInplaceOrView |
                                        autocast_dispatch_keyset);
    run_kernel(op, call, *stack, first);
  } catch (...) {
    relabel(call.on_gpu, GPU);
    throw;
  }
  relabel(call.on_gpu, GPU);

  Tensors results;
  for (size_t at = 0; at < schema.returns().size(); at++) {
    const auto* alias = schema.returns()[at].alias_info();
    if (!alias || !alias->isWrite()) collect((*stack)[first + at], results);
  }
  if (call.target == GPU) relabel(results, GPU);
}

bool needs_cuda_kernel(const OperatorHandle& op) {
  auto has = [&](DispatchKey key) { return op.hasKernelForDispatchKey(key); };
  const auto& name = op.operator_name().name;
  if (!name.starts_with("aten::") || !op.hasSchema() || has(DispatchKey::CUDA)) return false;
  if (among(name, {"aten::detach", "aten::detach_", "aten::lift_fresh", "aten::is_pinned",
                   "aten::_pin_memory", "aten::record_stream"}))
    return false;
  return has(DispatchKey::CPU) || has(DispatchKey::CompositeExplicitAutograd) ||
         has(DispatchKey::CompositeExplicitAutogradNonFunctional);
}

}  // namespace

extern "C" {

long long count_operators() { return operators; }
long long count_waits() { return waits; }

void resize_storage(StorageImpl* storage, size_t bytes) {
  storage->set_data_ptr_noswap(HostMemory().allocate(bytes));
  storage->set_nbytes(bytes);
}

// Nothing here is ever freed: the device stays until the process ends.
void install() {
  impl::device_guard_impl_registry[static_cast<int>(DeviceType::CUDA)].store(new Guard());
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();
  SetAllocator(DeviceType::CUDA, new HostMemory());
  auto* kernels =
      new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  auto& dispatcher = Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    if (!op || !needs_cuda_kernel(*op)) continue;
    auto full = name.name + (name.overload_name.empty() ? "" : "." + name.overload_name);
    kernels->impl(full.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}
}
