// CPU tensors that take the place of CUDA tensors, and walks over an operator's arguments.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <cstring>
#include <vector>

struct Layout {
    std::vector<int64_t> sizes, strides;
    at::ScalarType type = at::ScalarType::Undefined;  // That of an undefined tensor.

    Layout() = default;
    explicit Layout(const at::Tensor &tensor) {
        if (!tensor.defined()) return;
        TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested(),
                    "the CUDA stand-in supports only dense tensors");
        sizes = tensor.sizes().vec();
        strides = tensor.strides().vec();
        type = tensor.scalar_type();
    }
};

// The same memory, which the alias does not keep alive: a kernel on a GPU has only addresses too.
inline at::Tensor alias_on_cpu(const at::Tensor &tensor) {
    size_t bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
    TORCH_CHECK(bytes == 0 || tensor.storage().nbytes() >= bytes, "a CUDA tensor's storage has been freed");
    c10::DataPtr address(bytes ? const_cast<void *>(tensor.const_data_ptr()) : nullptr, at::kCPU);
    c10::Storage storage({}, bytes, std::move(address), c10::GetAllocator(at::kCPU), !bytes);
    at::Tensor alias =
        at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKey::CPU, tensor.dtype());
    alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides());
    alias._set_conj(tensor.is_conj());
    alias._set_neg(tensor.is_neg());
    return alias;
}

inline at::Tensor zeros_on_cpu(const at::Tensor &like) {
    at::Tensor zeros(at::detail::empty_strided_cpu(like.sizes(), like.strides(), like.scalar_type()));
    if (size_t bytes = zeros.storage().nbytes()) std::memset(zeros.mutable_data_ptr(), 0, bytes);
    zeros._set_conj(like.is_conj());
    zeros._set_neg(like.is_neg());
    return zeros;
}

// A launch takes the value of a CPU tensor with it.
inline at::Tensor snapshot(const at::Tensor &tensor) {
    at::Tensor copy = zeros_on_cpu(tensor);
    if (size_t bytes = copy.storage().nbytes()) std::memcpy(copy.mutable_data_ptr(), tensor.const_data_ptr(), bytes);
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    return copy;
}

template <typename Visit>
void for_each_tensor(const c10::IValue &value, const Visit &visit) {
    if (value.isTensor()) visit(value.toTensor());
    if (value.isList())
        for (const c10::IValue &item : value.toListRef()) for_each_tensor(item, visit);
}

// A copy of the value with each tensor replaced, and with the CPU for a device.
template <typename Replace>
c10::IValue map_tensors(const c10::IValue &value, const Replace &replace) {
    if (value.isTensor()) return replace(value.toTensor());
    if (value.isDevice()) return c10::Device(at::kCPU);
    if (!value.isList()) return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (const c10::IValue &item : value.toListRef()) list.push_back(map_tensors(item, replace));
    return list;
}
