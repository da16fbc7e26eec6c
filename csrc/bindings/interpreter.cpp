#include "bindings/interpreter.h"

#include <pybind11/pybind11.h>

#include <algorithm>

#include "base/error.h"
#include "base/host.h"

namespace systolic::bindings {
namespace {

namespace py = pybind11;

std::vector<std::string> libraries;

// A thread with no Python state, such as autograd's, has no frames and gets no signals.
bool runs_python() { return Py_IsInitialized() && PyGILState_GetThisThreadState(); }

std::string text_of(PyObject* string) {
  const char* text = PyUnicode_AsUTF8(string);
  if (!text) PyErr_Clear();
  return text ? text : "?";
}

std::string user_line() {
  if (!runs_python()) return "";
  py::gil_scoped_acquire gil;
  auto owned = [](auto* object) {
    return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
  };
  for (py::object held = owned(PyThreadState_GetFrame(PyThreadState_Get())); held;) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    py::object held_code = owned(PyFrame_GetCode(frame));
    auto* code = reinterpret_cast<PyCodeObject*>(held_code.ptr());
    std::string file = text_of(code->co_filename);
    if (std::ranges::none_of(libraries,
                             [&](const std::string& folder) { return file.starts_with(folder); })) {
      return format("{}:{}, in {}", file, PyFrame_GetLineNumber(frame), text_of(code->co_name));
    }
    held = owned(PyFrame_GetBack(frame));
  }
  return "";
}

void poll_signals() {
  if (!runs_python()) return;
  py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

}  // namespace

void install_host_hooks(std::vector<std::string> library_folders) {
  libraries = std::move(library_folders);
  host::hooks = {
      .pause = []() -> void* {
        return Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
      },
      .resume =
          [](void* state) {
            if (state) PyEval_RestoreThread(static_cast<PyThreadState*>(state));
          },
      .poll = poll_signals,
      .line = user_line,
  };
}

}  // namespace systolic::bindings
