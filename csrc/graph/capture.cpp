#include "graph/capture.h"

namespace systolic::graph {
namespace {

thread_local Capture* innermost = nullptr;

}  // namespace

Capture::Capture(int device) : device_(device), outer_(std::exchange(innermost, this)) {}
Capture::~Capture() { innermost = outer_; }
Capture* Capture::current() { return innermost; }

ArrayRef Capture::placeholder(hlo::Type type) {
  auto array = new_array();
  array->type = std::make_shared<const hlo::Type>(std::move(type));
  return array;
}

ArrayRef Capture::new_key_word() {
  return outer_ ? outer_->new_key_word() : key_words_.emplace_back(placeholder({hlo::DType::I32, {}}));
}

void Capture::append(Node node, int device) {
  if (device != device_)
    fail(Fault::Unsupported, "One program cannot span tpu:{} and tpu:{}.", device_, device);
  nodes_.push_back(std::move(node));
}

}  // namespace systolic::graph
