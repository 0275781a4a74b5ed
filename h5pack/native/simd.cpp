// Finding out which instruction sets the CPU has.

#include "module.hpp"
#include "simd.hpp"

#include <atomic>

namespace {

using namespace h5pack;

InstructionSet widest() {
#if defined(__x86_64__)
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) return InstructionSet::AVX512;
    if (__builtin_cpu_supports("avx2")) return InstructionSet::AVX2;
#endif
    return InstructionSet::BASELINE;
}

std::atomic<InstructionSet> chosen{widest()};

PyObject* py_count_instruction_sets(PyObject*, PyObject*) { return PyLong_FromLong(static_cast<long>(widest()) + 1); }

PyObject* py_use_instruction_set(PyObject*, PyObject* arguments) {
    int number;
    if (!PyArg_ParseTuple(arguments, "i", &number)) return nullptr;
    if (number < 0 || number > static_cast<int>(widest())) return refuse("this CPU lacks that instruction set");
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
