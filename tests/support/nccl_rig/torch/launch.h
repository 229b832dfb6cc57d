// One launch of an operator: its CPU kernel, which a stream's thread runs on the CUDA tensors' memory.
#pragma once

#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDAStream.h>
#include <unistd.h>

#include <atomic>
#include <optional>

#include "rehearsal.h"

extern "C" {
int launch_closure(cudaStream_t stream, void (*run)(void *), void (*release)(void *), void *closure);
void device_fail(const char *reason);
}

class Launch {
  public:
    Stack arguments;
    std::vector<at::Tensor> outputs;  // Where the results that are not arguments go.

    Launch(const c10::OperatorHandle &op, const Stack &on_device) : op(op) {
        auto on_cpu = [](const at::Tensor &tensor) {
            return !tensor.defined() ? tensor : tensor.is_cpu() ? snapshot(tensor) : alias_on_cpu(tensor);
        };
        for (size_t i = 0; i < on_device.size(); i++) {
            bool draws = is_generator(op.schema().arguments()[i]);
            if (draws) reserve_random_numbers(on_device[i].toOptional<at::Generator>());
            arguments.push_back(draws ? c10::IValue() : map_tensors(on_device[i], on_cpu));
        }
    }

    static void enqueue(std::unique_ptr<Launch> launch, c10::cuda::CUDAStream stream) {
        C10_CUDA_CHECK(static_cast<cudaError_t>(launch_closure(stream.stream(), run, release, launch.release())));
    }

    Stack call() const {
        InsideKernel inside;
        Stack stack = arguments;
        for (size_t i = 0; random_state && i < stack.size(); i++)
            if (is_generator(op.schema().arguments()[i])) stack[i] = seeded_generator();
        op.callBoxed(stack);
        return stack;
    }

    // A kernel must not run while the process's exit takes PyTorch apart.
    static void stop_at_exit() {
        static const pid_t process = getpid();
        std::atexit([] {
            exiting = true;
            while (running > 0 && getpid() == process) usleep(1000);
        });
    }

  private:
    static inline std::atomic<bool> exiting;
    static inline std::atomic<int> running;
    c10::OperatorHandle op;
    std::optional<at::PhiloxCudaState> random_state;

    void reserve_random_numbers(const std::optional<at::Generator> &given) {
        auto *generator =
            at::get_generator_or_default<at::CUDAGeneratorImpl>(given, at::cuda::detail::getDefaultCUDAGenerator(0));
        std::lock_guard guard(generator->mutex_);
        random_state = generator->philox_cuda_state(4);
    }

    // In a graph, the seed and the offset are in device memory, which PyTorch sets before each replay.
    at::Generator seeded_generator() const {
        const at::PhiloxCudaState &state = *random_state;
        uint64_t seed = state.captured_ ? *state.seed_.ptr : state.seed_.val;
        uint64_t offset = state.captured_ ? *state.offset_.ptr + state.offset_intragraph_ : state.offset_.val;
        return at::detail::createCPUGenerator(scramble(scramble(seed) + offset));
    }

    static uint64_t scramble(uint64_t number) {
        for (int round = 0; round < 2; round++) number = (number ^ number >> 31) * 0x9e3779b97f4a7c15 + 1;
        return number ^ number >> 32;
    }

    void compute() const {
        Stack results = call();
        InsideKernel inside;
        size_t next = 0;
        for (size_t i = 0; i < results.size(); i++) {
            if (is_written(op.schema().returns()[i])) continue;
            for_each_tensor(results[i], [&](const at::Tensor &result) {
                const at::Tensor &output = outputs.at(next++);
                TORCH_CHECK(result.defined() ? output.defined() && result.sizes() == output.sizes() : !output.defined(),
                            "the shape of a result depends on the input's values");
                if (result.defined()) output.copy_(result);
            });
        }
    }

    static void run(void *closure) {
        const auto *launch = static_cast<Launch *>(closure);
        running++;
        try {
            if (!exiting) launch->compute();
        } catch (const c10::Error &error) {
            device_fail((launch->op.schema().name() + ": " + error.what_without_backtrace()).c_str());
        } catch (const std::exception &error) {
            device_fail((launch->op.schema().name() + ": " + error.what()).c_str());
        }
        running--;
    }

    static void release(void *closure) {
        running++;
        if (!exiting) delete static_cast<Launch *>(closure);
        running--;
    }
};
