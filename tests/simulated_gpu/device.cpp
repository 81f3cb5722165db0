// A "cuda" device for a CPU build of torch. Its tensors lie in host memory. Each operation on them is checked by a real
// GPU's rules, and then runs the CPU's kernel.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>
#include <torch/library.h>

#include <map>
#include <set>

using namespace c10;
using at::Tensor;

namespace {

int device_count = 1;
int own_device = -1;  // once a rank has joined its job, the only one that it may allocate on
thread_local DeviceIndex current_device = 0;
bool is_used = false;
bool is_forked_after_use = false;

Device with_index(Device device) { return device.has_index() ? device : Device(kCUDA, current_device); }

// Memory

std::atomic<int64_t> allocated{0};
std::atomic<int64_t> peak{0};
std::atomic<int64_t> limit{INT64_MAX};

// Counts host memory as the device's, for as long as the result lives.
DataPtr on_device(DataPtr host, int64_t bytes, Device device) {
  struct Block {
    DataPtr host;
    int64_t bytes;
  };
  TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
  TORCH_CHECK(own_device < 0 || device.index() == own_device, "CUDA error: the rank of cuda:", own_device,
              " allocates on ", device);
  TORCH_CHECK_WITH(OutOfMemoryError, allocated + bytes <= limit, "CUDA out of memory. Tried to allocate ", bytes,
                   " bytes.");
  peak = std::max<int64_t>(peak, allocated += bytes);
  void* data = host.get();
  auto release = [](void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    allocated -= block->bytes;
  };
  return {data, new Block{std::move(host), bytes}, release, device};
}

// A host pointer to a storage's bytes, which keeps that storage alive.
DataPtr pointer_into(const Storage& storage) {
  auto release = [](void* kept) { delete static_cast<Storage*>(kept); };
  return {const_cast<void*>(storage.data()), new Storage(storage), release, Device(kCPU)};
}

struct DeviceMemory : Allocator {
  DataPtr allocate(size_t bytes) override {
    return on_device(GetCPUAllocator()->allocate(bytes), bytes, Device(kCUDA, current_device));
  }
  void copy_data(void* to, const void* from, size_t count) const override { default_copy_data(to, from, count); }
} device_memory;

std::mutex pinned_lock;
auto& pinned_sizes = *new std::map<const char*, size_t>;  // by address. Never destroyed, as tensors may outlive it

bool is_pinned(const void* data) {
  std::lock_guard lock(pinned_lock);
  auto after = pinned_sizes.upper_bound(static_cast<const char*>(data));
  return after != pinned_sizes.begin() && data < std::prev(after)->first + std::prev(after)->second;
}

struct PinnedMemory : Allocator {
  DataPtr allocate(size_t bytes) override {
    auto* host = new DataPtr(GetCPUAllocator()->allocate(bytes));
    std::lock_guard lock(pinned_lock);
    pinned_sizes[static_cast<const char*>(host->get())] = bytes;
    auto release = [](void* kept) {
      std::unique_ptr<DataPtr> host(static_cast<DataPtr*>(kept));
      std::lock_guard lock(pinned_lock);
      pinned_sizes.erase(static_cast<const char*>(host->get()));
    };
    return {host->get(), host, release, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t count) const override { default_copy_data(to, from, count); }
} pinned_memory;

// What torch asks of a device

// A CPU generator under another seed, since a GPU draws other numbers than a CPU.
struct Random : GeneratorImpl {
  at::Generator host = at::detail::createCPUGenerator();

  explicit Random(DeviceIndex index) : GeneratorImpl(Device(kCUDA, index), DispatchKeySet(DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed ^ 1); }
  uint64_t current_seed() const override { return host.current_seed() ^ 1; }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  intrusive_ptr<TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }
  GeneratorImpl* clone_impl() const override {
    auto* copy = new Random(device_.index());
    copy->host = host.clone();
    return copy;
  }
};

const at::Generator& default_generator() {
  static auto* generator = new at::Generator(at::make_generator<Random>(0));
  return *generator;
}

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return device_count; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex current_device() const override { return ::current_device; }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  void deviceSynchronize(DeviceIndex) const override {}
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<Random>(index); }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return default_generator(); }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
};

// Each operation is over when its call returns, so one stream serves, and every event has happened.
struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device device) const override {
    Device old = getDevice();
    setDevice(device);
    return old;
  }
  Device getDevice() const override { return Device(kCUDA, current_device); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = with_index(device).index(); }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, with_index(device)); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(const DeviceIndex) const override {}
};

// Graphs

// Its tensors are the host's names for fixed addresses on the device.
struct Launch {
  OperatorHandle op;
  Stack inputs;
  std::vector<std::pair<size_t, Tensor>> outputs;  // those that it allocates, by their place among its results
};

struct Graph {
  std::vector<Launch> launches;
  std::vector<std::pair<Tensor, Tensor>> overwritten;  // during the capture: a tensor, and what it held
};

thread_local Graph* capturing = nullptr;

void replay(int64_t graph) {
  InferenceMode inference;
  for (Launch& launch : reinterpret_cast<Graph*>(graph)->launches) {
    Stack stack = launch.inputs;
    launch.op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
    for (auto& [place, output] : launch.outputs) output.copy_(stack[place].toTensor());
  }
}

// Waits for the device

enum SyncDebugMode { ALLOW, WARN, REFUSE };  // as torch.cuda.set_sync_debug_mode numbers them
int sync_debug_mode = ALLOW;

void wait_for_device() {
  TORCH_CHECK(!capturing, "CUDA error: operation not permitted when stream is capturing");
  TORCH_CHECK(sync_debug_mode != REFUSE, "called a synchronizing CUDA operation");
  if (sync_debug_mode == WARN) TORCH_WARN("called a synchronizing CUDA operation");
}

// Their result, or its size, depends on values that the host must read.
const std::set<std::string> READ_BY_THE_HOST = {"aten::_local_scalar_dense",
                                                "aten::nonzero",
                                                "aten::masked_select",
                                                "aten::equal",
                                                "aten::bincount",
                                                "aten::_unique2",
                                                "aten::_unique",
                                                "aten::unique_dim",
                                                "aten::unique_consecutive"};

bool is_index_list(const Argument& argument, const IValue& value) {
  return argument.name() == "indices" && value.isList();
}

bool waits(const FunctionSchema& schema, ArrayRef<IValue> values) {
  const std::string& name = schema.name();
  if (name == "aten::copy_") {
    const Tensor& to = values[0].toTensor();
    const Tensor& from = values[1].toTensor();
    if (to.is_cuda() == from.is_cuda() || !to.numel()) return false;
    const bool non_blocking = values[2].toBool();
    // A graph cannot hold a copy of pageable memory.
    return !non_blocking || (capturing && !is_pinned((to.is_cuda() ? from : to).const_data_ptr()));
  }
  if (name == "aten::repeat_interleave") return values.back().isNone();  // output_size
  if (name == "aten::_index_put_impl_" && !values[2].toTensor().is_cuda()) return true;
  for (size_t at = 0; at < values.size(); at++) {
    if (!is_index_list(schema.arguments()[at], values[at])) continue;
    for (const IValue& index : values[at].toListRef()) {
      if (!index.isTensor() || !index.toTensor().defined()) continue;
      if (!index.toTensor().is_cuda() || index.toTensor().scalar_type() == kBool) return true;
    }
  }
  return READ_BY_THE_HOST.count(name);
}

// Operations

void copy_layout(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

Tensor tensor_like(const Tensor& model, Storage storage, DispatchKey key) {
  Tensor made = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), model.dtype());
  copy_layout(made, model);
  return made;
}

template <class Change>
IValue map_tensors(const IValue& value, Change&& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList() || value.toList().empty()) return value;
  impl::GenericList list(value.toList().elementType());
  for (const IValue& member : value.toListRef()) list.push_back(map_tensors(member, change));
  return list;
}

// The CPU tensors that stand for the device's during one call. Each shares its memory with the one that it stands for.
class Aliases {
 public:
  void require_same_device(Device other) {
    TORCH_CHECK(!device_ || *device_ == other, "Expected all tensors to be on the same device, but found ", *device_,
                " and ", other);
    device_ = other;
  }

  bool has(const Storage& storage) const {
    return std::ranges::any_of(storages_, [&](auto& pair) { return pair.second.is_alias_of(storage); });
  }

  Storage to_host(const Storage& storage) {
    for (auto& [own, host] : storages_)
      if (own.is_alias_of(storage)) return host;
    Storage host(Storage::use_byte_size_t(), storage.nbytes(), pointer_into(storage), GetCPUAllocator(), true);
    return storages_.emplace_back(storage, host).second;
  }

  Tensor to_host(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    require_same_device(tensor.device());
    for (auto& [own, host] : tensors_)
      if (own.is_same(tensor)) return host;
    return tensors_.emplace_back(tensor, tensor_like(tensor, to_host(tensor.storage()), DispatchKey::CPU)).second;
  }

  Tensor to_device(const Tensor& tensor) {
    for (auto& [own, host] : tensors_)
      if (host.is_same(tensor)) return own;
    for (auto& [own, host] : tensors_) {
      if (!host.storage().is_alias_of(tensor.storage())) continue;
      Tensor view =
          at::detail::make_tensor<TensorImpl>(TensorImpl::VIEW, Storage(own.storage()), own.key_set(), tensor.dtype());
      copy_layout(view, tensor);
      return view;
    }
    return tensor_like(tensor, to_device(tensor.storage()), DispatchKey::CUDA);
  }

  // Gives the device's tensors whatever storage, size or layout the kernel has given their aliases.
  void write_back() {
    for (auto& [own, host] : storages_) {
      if (own.data() == host.data() && own.nbytes() == host.nbytes()) continue;
      DataPtr data = host.set_data_ptr(DataPtr(nullptr, Device(kCPU)));
      Storage grown(Storage::use_byte_size_t(), host.nbytes(), std::move(data), GetCPUAllocator(), false);
      own.set_data_ptr_noswap(on_device(pointer_into(grown), grown.nbytes(), device()));
      own.set_nbytes(grown.nbytes());
      host.set_data_ptr_noswap(pointer_into(grown));
    }
    for (auto& [own, host] : tensors_) {
      Storage storage = to_device(host.storage());
      if (!storage.is_alias_of(own.storage())) own.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      if (own.sizes() != host.sizes() || own.strides() != host.strides() ||
          own.storage_offset() != host.storage_offset())
        copy_layout(own, host);
    }
  }

 private:
  Device device() const { return device_.value_or(Device(kCUDA, current_device)); }

  Storage to_device(const Storage& storage) {
    for (auto& [own, host] : storages_)
      if (host.is_alias_of(storage)) return own;
    DataPtr data = on_device(pointer_into(storage), storage.nbytes(), device());
    Storage own(Storage::use_byte_size_t(), storage.nbytes(), std::move(data), &device_memory, true);
    return storages_.emplace_back(own, storage).first;
  }

  std::optional<Device> device_;
  std::vector<std::pair<Storage, Storage>> storages_;  // the device's, and the host's
  std::vector<std::pair<Tensor, Tensor>> tensors_;
};

// An argument as the CPU's kernel takes it. Tensors that the kernel will write to are added to `written`.
IValue for_the_cpu(const OperatorHandle& op, const Argument& argument, const IValue& value, Aliases& aliases,
                   std::vector<Tensor>& written) {
  if (value.isDevice() && value.toDevice().is_cuda()) {
    aliases.require_same_device(with_index(value.toDevice()));
    return Device(kCPU);
  }
  if (value.isStorage()) {
    TORCH_CHECK(value.toStorage().device().is_cuda(),
                "Attempted to set the storage of a tensor on cuda to a storage on cpu");
    return aliases.to_host(value.toStorage());
  }
  if (value.isGenerator()) {
    TORCH_CHECK(value.toGenerator().device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    return value.toGenerator().get<Random>()->host;
  }
  if (value.isNone() && argument.name() == "generator" && op.hasTag(at::Tag::nondeterministic_seeded))
    return default_generator().get<Random>()->host;

  const std::string& name = op.schema().name();
  const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
  const bool takes_host_tensors = name == "aten::copy_" || is_index_list(argument, value);
  return map_tensors(value, [&](const Tensor& tensor) {
    const bool is_scalar = !tensor.dim() && !is_written;
    TORCH_CHECK(tensor.is_cuda() || takes_host_tensors || is_scalar,
                "Expected all tensors to be on the same device, but `", argument.name(), "` of ", name, " is on ",
                tensor.device());
    Tensor host = aliases.to_host(tensor);
    if (is_written) written.push_back(host);
    // A graph keeps the value that a host scalar had in the capture.
    const bool is_frozen =
        capturing && !tensor.is_cuda() && is_scalar && !tensor.unsafeGetTensorImpl()->is_wrapped_number();
    return is_frozen ? host.clone() : host;
  });
}

// The CUDA kernel of every operation.
void run_on_cpu(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
  TORCH_CHECK(!is_forked_after_use, "Cannot re-initialize CUDA in forked subprocess.");
  is_used = true;
  const FunctionSchema& schema = op.schema();
  const size_t count = schema.arguments().size();
  const size_t first = stack->size() - count;
  const bool has_to_wait = waits(schema, torch::jit::last(*stack, count));

  Aliases aliases;
  std::vector<Tensor> written;
  for (size_t at = 0; at < count; at++)
    (*stack)[first + at] = for_the_cpu(op, schema.arguments()[at], (*stack)[first + at], aliases, written);
  if (has_to_wait) wait_for_device();

  Launch launch{op, capturing ? Stack(stack->begin() + first, stack->end()) : Stack(), {}};
  if (capturing)
    for (const Tensor& tensor : written) capturing->overwritten.emplace_back(tensor, tensor.clone());
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  aliases.write_back();

  for (size_t at = first; at < stack->size(); at++) {
    IValue& result = (*stack)[at];
    const bool is_new = result.isTensor() && result.toTensor().defined() && !aliases.has(result.toTensor().storage());
    if (is_new && schema.name() == "aten::copy_") continue;  // its target is on the host
    if (is_new && capturing && !schema.name().starts_with("aten::empty"))
      launch.outputs.emplace_back(at - first, result.toTensor());
    result = map_tensors(result, [&](const Tensor& tensor) { return aliases.to_device(tensor); });
  }
  if (capturing && !(written.empty() && launch.outputs.empty())) capturing->launches.push_back(std::move(launch));
}

void do_nothing(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
  torch::jit::drop(*stack, op.schema().arguments().size());
}

// These have no kernel for the CPU alone, but choose one by the device.
const std::set<std::string> CHOOSING_BY_DEVICE = {"aten::copy_", "aten::convolution", "aten::convolution_backward",
                                                  "aten::_grouped_mm"};

template <auto kernel>
void register_kernel(const std::string& space, const std::string& name) {
  auto* library = new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, __LINE__);  // for good
  library->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<kernel>());
}

void register_kernels() {
  struct : WarningHandler {
    void process(const Warning&) override {}
  } silence;  // of the warning that c10d's kernels are replaced
  WarningUtils::WarningHandlerGuard guard(&silence);
  register_kernel<&do_nothing>("aten", "record_stream");
  for (const OperatorName& name : Dispatcher::singleton().getAllOpNames()) {
    const auto op = Dispatcher::singleton().findOp(name);
    if (!op->hasSchema()) continue;
    const std::string space = name.name.substr(0, name.name.find(':'));
    const bool has_kernel = op->hasKernelForDispatchKey(DispatchKey::CPU) || CHOOSING_BY_DEVICE.count(name.name);
    if (space == "bitsandbytes" || (has_kernel && (space == "aten" || space == "c10d")))
      register_kernel<&run_on_cpu>(space, toString(name));
  }
}

}  // namespace

TORCH_LIBRARY(simulated_gpu, library) {
  library.def("replay(int graph) -> ()", replay);
  library.def("synchronize() -> ()", wait_for_device);
  library.def("default_generator() -> Generator?", [] { return default_generator(); });
}

// For cuda.py.
extern "C" {

void install(int count) {
  device_count = count;
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;  // over the empty ones of a CPU build
  impl::registerDeviceGuard(kCUDA, new Guard);
  SetAllocator(kCUDA, &device_memory);
  pthread_atfork(nullptr, nullptr, [] { is_forked_after_use = is_used; });
  register_kernels();
}

int get_device() { return current_device; }
void set_device(int index) { current_device = index; }
void set_own_device(int index) { own_device = index; }
int get_sync_debug_mode() { return sync_debug_mode; }
void set_sync_debug_mode(int mode) { sync_debug_mode = mode; }

int64_t get_allocated() { return allocated; }
int64_t get_peak() { return peak; }
void reset_peak() { peak = allocated.load(); }
void set_limit(int64_t bytes) { limit = bytes; }

int is_capturing() { return capturing != nullptr; }
void begin_capture() { capturing = new Graph; }
void free_graph(int64_t graph) { delete reinterpret_cast<Graph*>(graph); }

// A real capture computes nothing, so what this one has overwritten is put back.
int64_t end_capture() {
  InferenceMode inference;
  Graph* graph = std::exchange(capturing, nullptr);
  for (; !graph->overwritten.empty(); graph->overwritten.pop_back()) {
    auto& [tensor, before] = graph->overwritten.back();
    if (tensor.sizes() == before.sizes()) tensor.copy_(before);  // or it was an empty `out`
  }
  return reinterpret_cast<int64_t>(graph);
}
}
