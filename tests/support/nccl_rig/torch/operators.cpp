// Gives ATen's operators CUDA kernels that run their CPU kernels in stream order, so the host runs ahead as on a GPU.
#include <ATen/Context.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include <algorithm>
#include <initializer_list>
#include <string_view>
#include <utility>

#include "launch.h"

namespace {

using c10::DispatchKey;
using Names = std::initializer_list<std::string_view>;

// A name that ends in * stands for all that begin so.
bool is_among(const c10::OperatorHandle &op, Names names) {
    std::string_view name = std::string_view(op.schema().name()).substr(std::strlen("aten::"));
    return std::ranges::any_of(names, [&](std::string_view pattern) {
        return pattern.ends_with('*') ? name.starts_with(pattern.substr(0, pattern.size() - 1)) : name == pattern;
    });
}

// PyTorch's own CUDA code for these launches no kernel.
const Names LEFT_ALONE = {"_efficientzerotensor", "_fused_sdp_choice", "_local_scalar_dense", "_nested*", "_pin_memory",
                          "empty*", "is_pinned", "is_set_to", "record_stream", "resize_", "set_"};
// Their shared code would choose among CUDA's own kernels.
const Names TAKEN_WHOLE = {"_convolution", "convolution", "copy_"};
// Their CPU code only calls other operators, and so works on CUDA tensors.
const Names DECOMPOSED = {"_fused_rms_norm", "native_dropout"};
const Names SOFTMAXES = {"_log_softmax", "_log_softmax_backward_data", "_softmax", "_softmax_backward_data"};
const Names TAKE_CPU_TENSORS = {"_ctc_loss*", "_foreach*", "_fused*", "_index_put_impl_", "index"};
const Names SHAPED_BY_SCALARS = {"arange", "range"};

class OnStream : public c10::OperatorKernel {
  public:
    explicit OnStream(const c10::OperatorHandle &op)
        : rehearsals(is_among(op, SHAPED_BY_SCALARS)),
          is_copy(is_among(op, {"copy_"})),
          is_index(is_among(op, {"index"})),
          takes_cpu_tensors(is_among(op, TAKE_CPU_TENSORS)),
          needs_values(op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output) ||
                       is_among(op, {"_unique*", "unique*", "masked_select", "nonzero", "bincount"}) ||
                       !std::ranges::all_of(op.schema().returns(), holds_tensors)) {}

    void operator()(const c10::OperatorHandle &op, c10::DispatchKeySet, Stack *stack) {
        Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
        if (is_copy && is_memcpy(arguments[0].toTensor(), arguments[1].toTensor())) {
            at::native::copy_(arguments[0].toTensor(), arguments[1].toTensor(), arguments[2].toBool());
            stack->push_back(arguments[0]);
            return;
        }
        c10::Device device = device_of(op, arguments);
        auto rehearsal = must_wait(arguments) ? nullptr : rehearsals.find(op, arguments);
        Stack results = rehearsal ? launch(op, arguments, *rehearsal, device) : run_now(op, arguments, device);
        for (size_t i = 0; i < results.size(); i++) {
            const c10::Argument &result = op.schema().returns()[i];
            stack->push_back(is_written(result) ? argument_for(op, result, arguments) : results[i]);
        }
    }

  private:
    Rehearsals rehearsals;
    const bool is_copy, is_index, takes_cpu_tensors, needs_values;

    static bool holds_tensors(const c10::Argument &result) {
        return *result.type() == *c10::TensorType::get() || *result.type() == *c10::ListType::ofTensors();
    }

    // PyTorch does these with cudaMemcpyAsync, and knows when they must wait.
    static bool is_memcpy(const at::Tensor &to, const at::Tensor &from) {
        if (!to.is_cuda() || !from.is_cuda()) return true;
        return to.device() == from.device() && to.dtype() == from.dtype() && to.sizes() == from.sizes() &&
               to.is_contiguous() && from.is_contiguous() && to.is_conj() == from.is_conj() &&
               to.is_neg() == from.is_neg();
    }

    // Indexing depends on values only if it is by a mask.
    bool must_wait(const Stack &arguments) const {
        if (!is_index) return needs_values;
        bool by_mask = false;
        for_each_tensor(arguments[1], [&](const at::Tensor &index) {
            by_mask |= index.defined() && (index.scalar_type() == at::kBool || index.scalar_type() == at::kByte);
        });
        return by_mask;
    }

    c10::Device device_of(const c10::OperatorHandle &op, const Stack &arguments) const {
        std::optional<c10::Device> device;
        for (size_t i = 0; i < arguments.size(); i++)
            for_each_tensor(arguments[i], [&](const at::Tensor &tensor) {
                if (!tensor.defined()) return;
                if (tensor.is_cuda() && !device) device = tensor.device();
                bool is_read_at_launch =
                    (takes_cpu_tensors || tensor.dim() == 0) && !is_written(op.schema().arguments()[i]);
                TORCH_CHECK(tensor.is_cuda() || (tensor.is_cpu() && is_read_at_launch),
                            "Expected all tensors to be on the same device, but ", op.schema().name(),
                            " got tensors on cuda and on ", tensor.device());
            });
        return device.value_or(c10::Device(at::kCUDA, c10::cuda::current_device()));
    }

    static const c10::IValue &argument_for(const c10::OperatorHandle &op, const c10::Argument &result,
                                           const Stack &arguments) {
        for (size_t i = 0; i < arguments.size(); i++) {
            const c10::AliasInfo *alias = op.schema().arguments()[i].alias_info();
            if (alias && *alias == *result.alias_info()) return arguments[i];
        }
        TORCH_CHECK(false, op.schema().name(), " returns an argument that it does not have");
    }

    template <typename Visit>
    static void for_each_written(const c10::OperatorHandle &op, const Stack &arguments, const Visit &visit) {
        for (size_t i = 0; i < arguments.size(); i++)
            if (is_written(op.schema().arguments()[i])) for_each_tensor(arguments[i], visit);
    }

    // Resizes `out=` arguments and allocates results. Adds the results' aliases to `outputs`.
    static Stack allocate(const c10::OperatorHandle &op, const Stack &arguments, const Rehearsal &rehearsal,
                          c10::Device device, std::vector<at::Tensor> &outputs) {
        InsideKernel inside;
        auto written = rehearsal.written.begin(), fresh = rehearsal.fresh.begin();
        for_each_written(op, arguments, [&](const at::Tensor &tensor) {
            const Layout &layout = *written++;
            if (tensor.defined() && tensor.sizes() != layout.sizes)
                tensor.resize_(layout.sizes).as_strided_(layout.sizes, layout.strides);
        });
        auto make = [&](const at::Tensor &) {
            const Layout &layout = *fresh++;
            at::Tensor result;
            if (layout.type != at::ScalarType::Undefined)
                result = at::empty_strided(layout.sizes, layout.strides, at::TensorOptions(device).dtype(layout.type));
            outputs.push_back(result.defined() ? alias_on_cpu(result) : result);
            return result;
        };
        Stack results;
        for (size_t i = 0; i < rehearsal.results.size(); i++)
            results.push_back(is_written(op.schema().returns()[i]) ? c10::IValue()
                                                                   : map_tensors(rehearsal.results[i], make));
        return results;
    }

    static Stack launch(const c10::OperatorHandle &op, const Stack &arguments, const Rehearsal &rehearsal,
                        c10::Device device) {
        std::vector<at::Tensor> outputs;
        Stack results = allocate(op, arguments, rehearsal, device, outputs);
        auto launch = std::make_unique<Launch>(op, arguments);
        launch->outputs = std::move(outputs);
        Launch::enqueue(std::move(launch), c10::cuda::getCurrentCUDAStream(device.index()));
        return results;
    }

    // Waits for the stream, and computes on the calling thread. A call with bad arguments raises its error here.
    static Stack run_now(const c10::OperatorHandle &op, const Stack &arguments, c10::Device device) {
        c10::cuda::getCurrentCUDAStream(device.index()).synchronize();
        Launch now(op, arguments);
        // The kernel may resize what it writes, which it cannot do to an alias.
        for (size_t i = 0; i < arguments.size(); i++)
            if (is_written(op.schema().arguments()[i]))
                now.arguments[i] = map_tensors(now.arguments[i], [](const at::Tensor &alias) {
                    return alias.defined() ? snapshot(alias) : alias;
                });
        Stack computed = now.call();
        std::vector<at::Tensor> targets, sources;
        Stack results = allocate(op, arguments, take_notes(op.schema(), now.arguments, computed), device, targets);

        auto add_source = [&](const at::Tensor &tensor) { sources.push_back(tensor); };
        for (size_t i = 0; i < computed.size(); i++)
            if (!is_written(op.schema().returns()[i])) for_each_tensor(computed[i], add_source);
        for_each_written(op, now.arguments, add_source);
        for_each_written(op, arguments, [&](const at::Tensor &tensor) {
            targets.push_back(tensor.defined() ? alias_on_cpu(tensor) : tensor);
        });
        InsideKernel inside;
        for (size_t i = 0; i < targets.size(); i++)
            if (targets[i].defined()) targets[i].copy_(sources[i]);
        return results;
    }
};

// Only CUDA's softmax kernels convert between float16 and float32, which autocast asks of them.
class Softmax : public OnStream {
  public:
    using OnStream::OnStream;

    void operator()(const c10::OperatorHandle &op, c10::DispatchKeySet keys, Stack *stack) {
        c10::IValue &input = torch::jit::peek(*stack, 0, op.schema().arguments().size()), &option = stack->back();
        at::ScalarType type = input.toTensor().scalar_type(), result_type = type;
        if (!option.isBool()) {
            result_type = std::exchange(option, type).toScalarType();
        } else if (std::exchange(option, false).toBool()) {
            input = input.toTensor().to(result_type = at::kFloat);
        }
        OnStream::operator()(op, keys, stack);
        stack->back() = stack->back().toTensor().to(result_type);
    }
};

void decompose(const c10::OperatorHandle &op, Stack *stack) {
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

// An operator that is left out fails as it launches its kernel.
bool can_run_on_stream(const c10::OperatorHandle &op) {
    if (is_among(op, TAKEN_WHOLE)) return op.schema().overload_name().empty();
    auto is_view = [](const c10::Argument &result) { return result.alias_info() && !is_written(result); };
    bool has_cpu_kernel = op.hasKernelForDispatchKey(DispatchKey::CPU) ||
                          op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
                          op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional);
    bool draws_from_the_hosts_generator =
        op.hasTag(at::Tag::nondeterministic_seeded) && std::ranges::none_of(op.schema().arguments(), is_generator);
    return op.hasKernelForDispatchKey(DispatchKey::CUDA) && has_cpu_kernel && !is_among(op, LEFT_ALONE) &&
           !draws_from_the_hosts_generator && std::ranges::none_of(op.schema().returns(), is_view);
}

struct IgnoreWarnings : c10::WarningHandler {
    void process(const c10::Warning &) override {}
};

}  // namespace

extern "C" void install_operators() {
    IgnoreWarnings about_overriding;
    c10::WarningUtils::WarningHandlerGuard quiet(&about_overriding);
    auto *library = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
    for (const c10::OperatorName &name : c10::Dispatcher::singleton().getAllOpNames()) {
        auto op = name.name.starts_with("aten::") ? c10::Dispatcher::singleton().findSchema(name) : std::nullopt;
        if (!op) continue;
        auto add = [&](DispatchKey key, torch::CppFunction kernel) {
            library->impl(c10::toString(name).c_str(), torch::dispatch(key, std::move(kernel)));
        };
        if (is_among(*op, DECOMPOSED) && name.overload_name.empty()) {
            for (DispatchKey key : {DispatchKey::CUDA, DispatchKey::AutogradCUDA})
                add(key, torch::CppFunction::makeFromBoxedFunction<decompose>());
        } else if (is_among(*op, SOFTMAXES) && name.overload_name.empty()) {
            add(DispatchKey::CUDA, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Softmax>(*op)));
        } else if (can_run_on_stream(*op)) {
            add(DispatchKey::CUDA, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<OnStream>(*op)));
        }
    }
    at::globalContext().setUserEnabledCuDNN(false);
    at::globalContext().setSDPUseCuDNN(false);
    at::globalContext().setSDPUseFlash(false);
    at::globalContext().setSDPUseMemEfficient(false);
    Launch::stop_at_exit();
}
