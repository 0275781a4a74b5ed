// What every kernel needs in order to be called from Python.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "system.hpp"

#include <string_view>

namespace h5pack {

// Adds a table of functions to the module. Each source file has one of these as a static variable.
struct Exported {
    explicit Exported(PyMethodDef* methods);
};

// An argument that was parsed with "y*" or "w*", released at the end of the call.
struct Buffer : Py_buffer {
    Buffer() : Py_buffer{} {}
    Buffer(const Buffer&) = delete;
    ~Buffer() {
        if (obj) PyBuffer_Release(this);
    }
    Py_buffer* slot() { return this; }
    std::string_view bytes() const { return {static_cast<const char*>(buf), static_cast<size_t>(len)}; }
    template <typename T>
    bool holds() const {
        return len % sizeof(T) == 0 && reinterpret_cast<uintptr_t>(buf) % alignof(T) == 0;
    }
    template <typename T = uint8_t>
    T* data() const {
        return static_cast<T*>(buf);
    }
    template <typename T = uint8_t>
    size_t count() const {
        return static_cast<size_t>(len) / sizeof(T);
    }
};

// Raises ValueError, for a function to return.
inline PyObject* refuse(const char* message) {
    PyErr_SetString(PyExc_ValueError, message);
    return nullptr;
}

// Lets other Python threads run until the end of the scope.
class WithoutGil {
public:
    WithoutGil() : thread_(PyEval_SaveThread()) {}
    WithoutGil(const WithoutGil&) = delete;
    // At exit, Python ends a daemon thread here by unwinding its stack.
    ~WithoutGil() noexcept(false) { PyEval_RestoreThread(thread_); }

private:
    PyThreadState* thread_;
};

}  // namespace h5pack
