// Choosing among the instruction sets that the CPU has.

#include "module.hpp"
#include "simd.hpp"

#include <atomic>

namespace {

using namespace h5pack;

const int widest = static_cast<int>(widest_instruction_set());
std::atomic<InstructionSet> chosen{widest_instruction_set()};

PyObject* py_count_instruction_sets(PyObject*, PyObject*) { return PyLong_FromLong(widest + 1); }

PyObject* py_use_instruction_set(PyObject*, PyObject* arguments) {
    int number;
    if (!PyArg_ParseTuple(arguments, "i", &number)) return nullptr;
    if (number < 0 || number > widest) return refuse("this CPU lacks that instruction set");
    chosen = static_cast<InstructionSet>(number);
    Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"count_instruction_sets", py_count_instruction_sets, METH_NOARGS, "How many this CPU has."},
    {"use_instruction_set", py_use_instruction_set, METH_VARARGS, "For tests: 0 baseline, 1 AVX2, 2 AVX-512."},
    {nullptr, nullptr, 0, nullptr},
};

Exported exported(methods);

}  // namespace

InstructionSet h5pack::instruction_set() { return chosen.load(std::memory_order_relaxed); }
