// A CUDA device for a CPU build of torch. Its memory is the host's, and each operator runs its CPU kernel on that
// memory. It must be loaded before torch is imported, which is when torch looks for CUDA's hooks.

#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/headeronly/version.h>
#include <torch/library.h>

using namespace c10;
using at::Tensor;

namespace {

const Device GPU(kCUDA, 0), HOST(kCPU);

// Hears of each wait and upload. It returns whether a wait is an error.
bool (*listener)(const char *operation, bool waits, bool uploads);
at::Generator host_generator, device_generator;

void report(const std::string &operation, bool waits, bool uploads) {
    TORCH_CHECK(!listener(operation.c_str(), waits, uploads), "called a synchronizing CUDA operation: ", operation);
}

// Memory

struct Memory : Allocator {
    DataPtr allocate(size_t bytes) override {
        DataPtr data = GetCPUAllocator()->allocate(bytes);
        data.unsafe_set_device(GPU);
        return data;
    }
    void copy_data(void *target, const void *source, size_t bytes) const override {
        default_copy_data(target, source, bytes);
    }
} memory;

DataPtr borrow(const Storage &owner, Device device) {
    return {owner.mutable_data(), new Storage(owner), [](void *kept) { delete static_cast<Storage *>(kept); }, device};
}

// The same memory, as a tensor of `device`.
Tensor seen_from(const Tensor &tensor, Device device) {
    const Storage &owner = tensor.storage();
    Allocator *allocator = device == GPU ? &memory : GetCPUAllocator();
    Storage storage(Storage::use_byte_size_t(), owner.nbytes(), borrow(owner, device), allocator, true);
    const DispatchKeySet key(device == GPU ? DispatchKey::CUDA : DispatchKey::CPU);
    Tensor view = at::detail::make_tensor<TensorImpl>(std::move(storage), key, tensor.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    view._set_conj(tensor.is_conj());
    view._set_neg(tensor.is_neg());
    return view;
}

// Operators

template <class Change>
IValue map_tensors(const IValue &value, const Change &change) {
    if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
    if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
    impl::GenericList changed(value.toList().elementType());
    for (const IValue &item : value.toListRef()) changed.push_back(map_tensors(item, change));
    return changed;
}

bool is_one_of(const std::string &name, std::initializer_list<const char *> names) {
    return std::find(names.begin(), names.end(), name) != names.end();
}

// Reports what CUDA's kernel would wait for or upload, and refuses the mixes of devices that it would refuse.
void account(const OperatorHandle &op, ArrayRef<IValue> arguments) {
    const std::string name = op.schema().name().substr(sizeof "aten::" - 1);
    if (name == "copy_") {
        const Tensor &target = arguments[0].toTensor(), &source = arguments[1].toTensor();
        if (target.is_cpu() != source.is_cpu() && target.numel()) report(name, !arguments[2].toBool(), source.is_cpu());
        return;
    }
    const bool indexes = is_one_of(name, {"index", "_index_put_impl_"});
    for (size_t place = 0; place < arguments.size(); place++) {
        map_tensors(arguments[place], [&](const Tensor &tensor) {
            const bool mixed = tensor.is_cpu() && tensor.dim() > 0;
            if (indexes && place == 1) {
                if (mixed || tensor.scalar_type() == kBool) report(name, true, mixed);
            } else {
                TORCH_CHECK(!mixed, "Expected all tensors to be on the same device, but ", name, " got cuda:0 and cpu");
            }
            return tensor;
        });
    }
    const bool sized = indexes || (name == "repeat_interleave" && !arguments.back().isNone());
    if (op.hasTag(at::Tag::data_dependent_output) || (op.hasTag(at::Tag::dynamic_output_shape) && !sized)) {
        report(name, true, false);
    }
}

// A CPU kernel draws from the host's generator, so the two generators trade states while it runs.
struct DeviceDraws {
    DeviceDraws() { trade(); }
    ~DeviceDraws() { trade(); }
    static void trade() {
        const Tensor state = host_generator.get_state();
        host_generator.set_state(device_generator.get_state());
        device_generator.set_state(state);
    }
};

// For operators that only describe memory, whose CPU kernels serve any device.
void run_as_it_is(const OperatorHandle &op, Stack *stack) {
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

void run_on_host(const OperatorHandle &op, Stack *stack) {
    impl::ExcludeDispatchKeyGuard below(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset);
    const size_t first = stack->size() - op.schema().arguments().size();
    account(op, ArrayRef<IValue>(*stack).slice(first));

    std::vector<std::pair<Tensor, Tensor>> lent;  // each tensor as it was given, and as the kernel sees it
    const auto lend = [&](const Tensor &tensor) {
        for (const auto &[given, seen] : lent) {
            if (given.is_same(tensor)) return seen;
        }
        return lent.emplace_back(tensor, tensor.is_cuda() ? seen_from(tensor, HOST) : tensor).second;
    };
    for (size_t place = first; place < stack->size(); place++) {
        IValue &argument = (*stack)[place];
        argument = argument.isDevice() ? IValue(HOST) : map_tensors(argument, lend);
    }
    {
        std::optional<DeviceDraws> draws;
        if (op.hasTag(at::Tag::nondeterministic_seeded)) draws.emplace();
        run_as_it_is(op, stack);
    }
    for (const auto &[given, seen] : lent) {  // the kernel may have resized its `out`
        if (given.storage().data() != seen.storage().data()) {
            given.storage().set_data_ptr_noswap(borrow(seen.storage(), GPU));
            given.storage().set_nbytes(seen.storage().nbytes());
        }
        if (given.sizes() != seen.sizes() || given.strides() != seen.strides()) {
            given.unsafeGetTensorImpl()->set_sizes_and_strides(seen.sizes(), seen.strides(), seen.storage_offset());
        }
    }
    const auto take_back = [&](const Tensor &result) {
        for (const auto &[given, seen] : lent) {
            if (seen.is_same(result)) return given;
        }
        return seen_from(result, GPU);
    };
    for (size_t place = first; place < stack->size(); place++)
        (*stack)[place] = map_tensors((*stack)[place], take_back);
}

// One device, with one stream, on which all work is done as soon as it is launched

struct Guard : impl::DeviceGuardImplInterface {
    static Stream only_stream() { return Stream(Stream::DEFAULT, GPU); }

    DeviceType type() const override { return kCUDA; }
    DeviceIndex deviceCount() const noexcept override { return 1; }
    Device getDevice() const override { return GPU; }
    Device exchangeDevice(Device) const override { return GPU; }
    void setDevice(Device) const override {}
    void uncheckedSetDevice(Device) const noexcept override {}
    Stream getStream(Device) const override { return only_stream(); }
    Stream getDefaultStream(Device) const override { return only_stream(); }
    Stream exchangeStream(Stream) const override { return only_stream(); }
    bool queryStream(const Stream &) const override { return true; }
    void synchronizeStream(const Stream &) const override {}
    void synchronizeDevice(const DeviceIndex) const override {}
    void record(void **, const Stream &, const DeviceIndex, const EventFlag) const override {}
    void block(void *, const Stream &) const override {}
    bool queryEvent(void *) const override { return true; }
    void destroyEvent(void *, const DeviceIndex) const noexcept override {}
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 12
    bool isStreamCapturing(const Stream &) const override { return false; }
#endif
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

}  // namespace

namespace at {

struct CUDAHooks : CUDAHooksInterface {
    CUDAHooks(CUDAHooksArgs) {}
    void init() const override {}
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasCUDA() const override { return true; }
    bool hasPrimaryContext(DeviceIndex) const override { return true; }
    DeviceIndex deviceCount() const override { return 1; }
    DeviceIndex getCurrentDevice() const override { return 0; }
    Allocator *getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
    const Generator &getDefaultGenerator(DeviceIndex) const override { return device_generator; }
    Generator getNewGenerator(DeviceIndex) const override { return device_generator.clone(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

// Gives the device every operator that has a CPU kernel, apart from those that it has been given already.
void start(std::optional<at::Generator> of_host, std::optional<at::Generator> of_device, int64_t address_of_listener) {
    host_generator = *of_host, device_generator = *of_device;
    listener = reinterpret_cast<decltype(listener)>(address_of_listener);
    SetAllocator(kCUDA, &memory);
    auto *library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
    for (const OperatorName &name : Dispatcher::singleton().getAllOpNames()) {
        const auto op = Dispatcher::singleton().findSchema(name);
        if (!op || name.getNamespace() != "aten" || op->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
        // These have one kernel for all devices, which would look for CUDA's own code.
        const bool branches = is_one_of(name.name, {"aten::copy_", "aten::convolution", "aten::convolution_backward"});
        if (!branches && !op->hasKernelForDispatchKey(DispatchKey::CPU)) continue;
        const auto &results = op->schema().returns();
        const bool views = !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
        const bool describes = views || is_one_of(name.name, {"aten::set_", "aten::resize_", "aten::is_set_to"});
        library->impl(toString(name).c_str(), describes ? torch::CppFunction::makeFromBoxedFunction<run_as_it_is>()
                                                        : torch::CppFunction::makeFromBoxedFunction<run_on_host>());
    }
}

TORCH_LIBRARY(simulated_gpu, library) {
    library.def("start", start);
    library.def("seen_from", seen_from);
}
