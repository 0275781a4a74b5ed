// Copying scattered runs of bytes end to end, with the next ones fetched meanwhile. See chunks.py.

#include "module.hpp"

#include "threads.hpp"

#include <cstring>

namespace {

using namespace h5pack;

constexpr size_t CACHE_LINE = 64;
// So many lines of a run are fetched ahead. The CPU follows a longer run by itself.
constexpr size_t LINES_AHEAD = 4;
constexpr size_t RUNS_AHEAD = 16;
// Runs are located this many at a time, or fewer if they make this many bytes.
constexpr size_t GROUP_RUNS = 512, GROUP_BYTES = 128 << 10;
// Starting a thread pays for copying this much.
constexpr size_t THREAD_BYTES = 768 << 10;
constexpr uint64_t NOWHERE = UINT64_MAX;

// A call to memcpy costs more than a short copy.
inline void copy_run(uint8_t* to, const uint8_t* from, size_t size) {
    if (size == 8) {
        std::memcpy(to, from, 8);
    } else if (size == 4) {
        std::memcpy(to, from, 4);
    } else {
        std::memcpy(to, from, size);
    }
}

// Run n is `size` bytes from `start(n)`. False if one is not within the source.
template <typename Start>
bool gather(const Buffer& source, const Start& start, size_t count, size_t size, uint8_t* out, size_t threads) {
    if (size > source.count()) return false;
    const uint8_t* const data = source.data();
    const size_t last_start = source.count() - size, fetched = std::min(size, LINES_AHEAD * CACHE_LINE);
    const size_t step = std::clamp<size_t>(GROUP_BYTES / size, 1, GROUP_RUNS);
    std::atomic<bool> inside{true};
    threads = std::min(threads, count * (size + CACHE_LINE) / THREAD_BYTES);
    share((count + step - 1) / step, threads, [&](Items& groups) {
        for (size_t group; groups.take(group);) {
            const size_t first = group * step, runs = std::min(step, count - first);
            uint64_t starts[GROUP_RUNS];
            for (size_t n = 0; n < runs; ++n) {
                if ((starts[n] = start(first + n)) > last_start) inside = false;
            }
            if (!inside) continue;
            for (size_t n = 0; n < runs + RUNS_AHEAD; ++n) {
                if (n < runs) {
                    for (size_t at = 0; at < fetched; at += CACHE_LINE) __builtin_prefetch(data + starts[n] + at);
                    __builtin_prefetch(data + starts[n] + fetched - 1);
                }
                if (n >= RUNS_AHEAD) copy_run(out + (first + n - RUNS_AHEAD) * size, data + starts[n - RUNS_AHEAD], size);
            }
        }
    });
    return inside;
}

// What the kernels for runs of one size have in common. `start(number, size)` locates a run.
template <typename Start>
PyObject* gather_numbered(const Buffer& source, const Buffer& numbers, const Buffer& out, size_t threads,
                          const Start& start) {
    const size_t count = numbers.count<uint64_t>();
    if (!numbers.holds<uint64_t>() || !count || !out.len || out.count() % count) {
        return refuse("out must have a run of bytes for each int64");
    }
    const size_t size = out.count() / count;
    const uint64_t* const each = numbers.data<uint64_t>();
    bool inside;
    try {
        WithoutGil released;
        inside = gather(source, [&](size_t n) { return start(each[n], size); }, count, size, out.data(), threads);
    } catch (const std::bad_alloc&) {
        return PyErr_NoMemory();
    }
    return PyBool_FromLong(inside);
}

PyObject* py_take_rows(PyObject*, PyObject* arguments) {
    Buffer source, rows, out;
    if (!PyArg_ParseTuple(arguments, "y*y*w*", source.slot(), rows.slot(), out.slot())) return nullptr;
    return gather_numbered(source, rows, out, 1, [](uint64_t row, uint64_t size) {
        uint64_t start;
        return __builtin_mul_overflow(row, size, &start) ? NOWHERE : start;
    });
}

PyObject* py_take_chunk_rows(PyObject*, PyObject* arguments) {
    Buffer source, places, rows, out;
    Py_ssize_t chunk_rows, threads;
    if (!PyArg_ParseTuple(arguments, "y*y*ny*w*n", source.slot(), places.slot(), &chunk_rows, rows.slot(),
                          out.slot(), &threads)) {
        return nullptr;
    }
    if (!places.holds<uint64_t>() || chunk_rows < 1) return refuse("places must be int64, and chunks have rows");
    const uint64_t* const table = places.data<uint64_t>();
    const uint64_t chunks = places.count<uint64_t>(), divisor = chunk_rows;
    return gather_numbered(source, rows, out, threads, [=](uint64_t row, uint64_t size) {
        const uint64_t place = row / divisor < chunks ? table[row / divisor] : 0;
        return place ? place + row % divisor * size : NOWHERE;
    });
}

PyObject* py_gather_equal(PyObject*, PyObject* arguments) {
    Buffer source, starts, out;
    Py_ssize_t threads;
    if (!PyArg_ParseTuple(arguments, "y*y*w*n", source.slot(), starts.slot(), out.slot(), &threads)) return nullptr;
    return gather_numbered(source, starts, out, threads, [](uint64_t start, uint64_t) { return start; });
}

PyObject* py_gather_unequal(PyObject*, PyObject* arguments) {
    Buffer source, starts, sizes, out;
    if (!PyArg_ParseTuple(arguments, "y*y*y*w*", source.slot(), starts.slot(), sizes.slot(), out.slot())) {
        return nullptr;
    }
    if (!starts.holds<uint64_t>() || !sizes.holds<uint64_t>() || starts.len != sizes.len) {
        return refuse("starts and sizes must be as many int64");
    }
    const size_t count = starts.count<uint64_t>();
    size_t n = 0, filled = 0;
    {
        WithoutGil released;
        for (; n < count; ++n) {
            const uint64_t start = starts.data<uint64_t>()[n], size = sizes.data<uint64_t>()[n];
            const uint64_t later = starts.data<uint64_t>()[std::min(n + RUNS_AHEAD, count - 1)];
            if (later < source.count()) __builtin_prefetch(source.data() + later);
            if (size > source.count() || start > source.count() - size || size > out.count() - filled) break;
            std::memcpy(out.data() + filled, source.data() + start, size);
            filled += size;
        }
    }
    return PyBool_FromLong(n == count && filled == out.count());
}

// Each gives False, with out partly filled, if something is out of range.
PyMethodDef methods[] = {
    {"take_rows", py_take_rows, METH_VARARGS, "Fill out with rows of an array."},
    {"take_chunk_rows", py_take_chunk_rows, METH_VARARGS, "Fill out with rows of chunks that lie at places."},
    {"gather_equal", py_gather_equal, METH_VARARGS, "Fill out with runs of bytes of one size."},
    {"gather_unequal", py_gather_unequal, METH_VARARGS, "Fill out with runs of bytes of the given sizes."},
    {nullptr, nullptr, 0, nullptr},
};

Exported exported(methods);

}  // namespace
