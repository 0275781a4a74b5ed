// The extension h5pack.native._kernels: the functions that the other source files export.

#include "module.hpp"

#include <vector>

namespace {

std::vector<PyMethodDef*>& tables() {
    static std::vector<PyMethodDef*> all;
    return all;
}

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", nullptr, 0, nullptr, nullptr, nullptr, nullptr, nullptr};

}  // namespace

h5pack::Exported::Exported(PyMethodDef* methods) { tables().push_back(methods); }

PyMODINIT_FUNC PyInit__kernels() {
    PyObject* module = PyModule_Create(&definition);
    for (PyMethodDef* methods : tables()) {
        if (module && PyModule_AddFunctions(module, methods) < 0) Py_CLEAR(module);
    }
    return module;
}
