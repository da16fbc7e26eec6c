// Kernels that do no work: each gives new tensors like those that the real one gave at that point of a step.
// What a step then takes is its Python, PyTorch's dispatcher, and making the tensors' objects.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace {

std::vector<at::Tensor> tape;
size_t next = 0;
std::optional<torch::Library> kernels;

void replay(const c10::OperatorHandle& op, c10::Stack* stack) {
  torch::jit::drop(*stack, op.schema().arguments().size());
  for (const c10::Argument& result : op.schema().returns()) {
    const at::Tensor& like = tape[next++ % tape.size()];
    if (result.type()->kind() != c10::TypeKind::TensorType) {
      stack->emplace_back(0);
    } else {
      stack->emplace_back(like.is_cpu() ? at::Tensor() : like.tensor_data());
    }
  }
}

// A CPU tensor stands for a result that is absent.
void install(std::vector<std::string> operators, std::vector<at::Tensor> results) {
  tape = std::move(results);
  next = 0;
  kernels.emplace(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  for (const std::string& name : operators)
    kernels->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<replay>());
}

void remove_kernels() { kernels.reset(); }

}  // namespace

TORCH_LIBRARY(floor, library) {
  library.def("install", install);
  library.def("remove", remove_kernels);
}
