// Copying fragments out of chunks that are in memory or in a file's map.
//
// Whatever is damaged or unusual is left undone, for h5pack/storage/read/chunks.py to deal with or report.

#include "decoding.hpp"
#include "threads.hpp"

#include <numeric>
#include <vector>

namespace {

using namespace h5pack;

// Starting a thread pays for this many bytes to check and copy, or for an eighth as many to decompress.
constexpr size_t THREAD_BYTES = 512 << 10;
constexpr size_t DECOMPRESSION_COST = 8;

// Groups the fragments by chunk, so that each chunk is decoded once. Sets `done` for those that were copied.
void copy_fragments(const Filters& filters, const Buffer& source, const Copy* given, size_t count,
                    const Buffer& out, uint8_t* done, size_t threads) {
    std::vector<size_t> order(count), edges;
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [=](size_t a, size_t b) { return given[a].chunk < given[b].chunk; });
    std::vector<Copy> fragments(count);
    size_t work = 0;
    for (size_t n = 0; n < count; ++n) {
        const Copy& each = fragments[n] = given[order[n]];
        work += each.size;
        if (n && each.chunk == fragments[n - 1].chunk) continue;
        edges.push_back(n);
        if (filters.blosc || filters.deflated) work += DECOMPRESSION_COST * each.chunk_size;
        if (!each.checked) work += each.stored_size;
    }
    edges.push_back(count);
    share(edges.size() - 1, std::min(threads, work / THREAD_BYTES), [&](Items& chunks) {
        Decoder decoder(filters, out);
        for (size_t chunk; chunks.take(chunk);) {
            const Copy *first = fragments.data() + edges[chunk], *last = fragments.data() + edges[chunk + 1];
            const bool copied = fits(first->start, first->stored_size, source.count()) &&
                                decoder.copy(source.data() + first->start, first, last);
            for (size_t n = edges[chunk]; n < edges[chunk + 1]; ++n) done[order[n]] = copied;
        }
    });
}

PyObject* py_copy_fragments(PyObject*, PyObject* arguments) {
    Buffer source, fragments, out, done;
    Filters filters;
    Py_ssize_t threads;
    if (!PyArg_ParseTuple(arguments, "y*y*w*w*nO&", source.slot(), fragments.slot(), out.slot(), done.slot(), &threads,
                          to_filters, &filters)) {
        return nullptr;
    }
    if (!fragments.holds<Copy>() || fragments.count<Copy>() != done.count()) {
        return refuse("fragments must be of the type COPY, with one bool in done for each");
    }
    try {
        WithoutGil released;
        copy_fragments(filters, source, fragments.data<Copy>(), done.count(), out, done.data(), threads);
    } catch (const std::bad_alloc&) {
        return PyErr_NoMemory();
    }
    Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"copy_fragments", py_copy_fragments, METH_VARARGS, "Fill out with fragments of chunks, and done with which."},
    {nullptr, nullptr, 0, nullptr},
};

Exported exported(methods);

}  // namespace
