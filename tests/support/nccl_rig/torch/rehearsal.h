// Finds an operator's results' shapes without its input, which the stream may not have computed yet.
//
// The CPU kernel is run once on blank tensors, and the answer is kept for calls of the same shapes. PyTorch's own Meta
// kernels would need the GIL, since many are in Python, and some differ from the CPU kernel in what they return.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/grad_mode.h>

#include <mutex>
#include <string>
#include <unordered_map>

#include "tensors.h"

using torch::jit::Stack;

// Hides what happens inside a kernel from autograd, autocast, dispatch modes and profilers.
struct InsideKernel {
    c10::impl::ForceDispatchKeyGuard keys{
        c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
    at::NoGradGuard no_grad;
    at::DisableRecordFunctionGuard no_records;
};

inline bool is_written(const c10::Argument &argument) {
    return argument.alias_info() && argument.alias_info()->isWrite();
}

inline bool is_generator(const c10::Argument &argument) { return argument.name() == "generator"; }

struct Rehearsal {
    std::vector<Layout> written;  // Of each tensor among the arguments that the operator writes, in order.
    Stack results;                // Undefined tensors show where the next ones belong.
    std::vector<Layout> fresh;    // Of each tensor among the results that are not arguments, in order.
};

// Notes what a call has left in its arguments and results.
inline Rehearsal take_notes(const c10::FunctionSchema &schema, const Stack &arguments, const Stack &results) {
    Rehearsal notes;
    for (size_t i = 0; i < arguments.size(); i++)
        if (is_written(schema.arguments()[i]))
            for_each_tensor(arguments[i], [&](const at::Tensor &tensor) { notes.written.emplace_back(tensor); });
    for (size_t i = 0; i < results.size(); i++)
        notes.results.push_back(map_tensors(results[i], [&](const at::Tensor &tensor) {
            if (!is_written(schema.returns()[i])) notes.fresh.emplace_back(tensor);
            return at::Tensor();
        }));
    return notes;
}

class Rehearsals {
  public:
    // Most scalars, such as a learning rate, change from call to call and leave shapes alone.
    explicit Rehearsals(bool scalars_set_shapes) : scalars_set_shapes(scalars_set_shapes) {}

    // Null if the kernel refuses blank input.
    std::shared_ptr<const Rehearsal> find(const c10::OperatorHandle &op, const Stack &arguments) {
        std::string key;
        for (size_t i = 0; i < arguments.size(); i++)
            describe(key, arguments[i], scalars_set_shapes || !is_scalar(*op.schema().arguments()[i].type()));
        {
            std::lock_guard guard(lock);
            if (auto found = known.find(key); found != known.end()) return found->second;
        }
        auto rehearsal = rehearse(op, arguments, false);
        if (!rehearsal) rehearsal = rehearse(op, arguments, true);
        std::lock_guard guard(lock);
        if (known.size() == MOST_KEPT) known.clear();
        if (rehearsal) known[key] = rehearsal;
        return rehearsal;
    }

  private:
    static constexpr size_t MOST_KEPT = 4096;
    const bool scalars_set_shapes;
    std::mutex lock;
    std::unordered_map<std::string, std::shared_ptr<const Rehearsal>> known;

    static bool is_scalar(const c10::Type &type) {
        if (type.kind() == c10::TypeKind::NumberType || type.kind() == c10::TypeKind::FloatType) return true;
        return type.containedTypes().size() == 1 && is_scalar(*type.containedTypes()[0]);
    }

    template <typename Number>
    static void add(std::string &key, Number number) {
        key.append(reinterpret_cast<const char *>(&number), sizeof number);
    }

    static void describe(std::string &key, const c10::IValue &value, bool with_numbers) {
        if (value.isTensor() && value.toTensor().defined()) {
            const at::Tensor &tensor = value.toTensor();
            key += tensor.unsafeGetTensorImpl()->is_wrapped_number() ? 'w' : 't';
            add(key, tensor.scalar_type());
            add(key, tensor.dim());
            for (int64_t size : tensor.sizes()) add(key, size);
            for (int64_t stride : tensor.strides()) add(key, stride);
        } else if (value.isList()) {
            key += '[';
            for (const c10::IValue &item : value.toListRef()) describe(key, item, with_numbers);
            key += ']';
        } else if (value.isInt()) {
            key += 'i';
            if (with_numbers) add(key, value.toInt());
        } else if (value.isDouble()) {
            key += 'd';
            if (with_numbers) add(key, value.toDouble());
        } else if (value.isString()) {
            key += 's' + value.toStringRef() + '\0';
        } else {
            key += value.isBool() ? "01"[value.toBool()] : value.isComplexDouble() ? 'c' : '-';
        }
    }

    // Zeros are valid indices, and ones are valid divisors and probabilities.
    static std::shared_ptr<const Rehearsal> rehearse(const c10::OperatorHandle &op, const Stack &arguments, bool ones) {
        InsideKernel inside;
        auto blank = [&](const at::Tensor &tensor) {
            if (!tensor.defined()) return tensor;
            if (tensor.is_cpu()) return snapshot(tensor);
            return ones ? zeros_on_cpu(tensor).fill_(1) : zeros_on_cpu(tensor);
        };
        try {
            Stack blanks;
            for (size_t i = 0; i < arguments.size(); i++)
                blanks.push_back(is_generator(op.schema().arguments()[i]) ? at::detail::createCPUGenerator(0)
                                                                          : map_tensors(arguments[i], blank));
            Stack results = blanks;
            op.callBoxed(results);
            return std::make_shared<Rehearsal>(take_notes(op.schema(), blanks, results));
        } catch (const std::exception &) {
            return nullptr;
        }
    }
};
