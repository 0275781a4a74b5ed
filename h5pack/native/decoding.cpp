// Checking and decoding chunks, and copying fragments out of them while they are in the CPU's cache.
//
// Whatever is damaged or unusual is left undone, for h5pack/storage/read/chunks.py to deal with or report.

#include "chunks.hpp"
#include "threads.hpp"

#include <numeric>
#include <vector>

namespace {

using namespace h5pack;

// Starting a thread pays for this many bytes to check and copy, or for an eighth as many to decompress.
constexpr size_t THREAD_BYTES = 512 << 10;
constexpr size_t DECOMPRESSION_COST = 8;

// The functions are null where their library hides them or is not needed.
struct Filters {
    int shuffled, deflated, blosc, summed;
    Py_ssize_t itemsize;
    int (*blosc_decompress)(const void* from, void* to, size_t room, int threads);
    void* (*create_inflater)();
    int (*inflate)(void* inflater, const void* from, size_t size, void* to, size_t room, size_t* produced);
    void (*destroy_inflater)(void* inflater);
};

// `size` bytes from `offset` in a decoded chunk go to `target` in the output. See COPY in compression.py.
struct Copy {
    uint64_t chunk, address, start, stored_size, mask, chunk_size, checked, offset, size, target;
};

// Checks and decodes one chunk after another, with the same scratch memory. Each thread has its own.
class Decoder {
public:
    Decoder(const Filters& filters, const Buffer& source, const Buffer& out)
        : filters_(filters), source_(source), out_(out) {}
    ~Decoder() {
        if (inflater_) filters_.destroy_inflater(inflater_);
    }

    // Copies fragments that are all of one chunk. False if it did not.
    bool copy(const Copy* first, const Copy* last) {
        const size_t size = first->chunk_size, tail = filters_.summed ? CHECKSUM_BYTES : 0;
        if (first->mask || first->stored_size <= tail) return false;
        if (!fits(first->start, first->stored_size, source_.count())) return false;
        size_t start = size, stop = 0;
        for (const Copy* each = first; each != last; ++each) {
            if (!fits(each->offset, each->size, size) || !fits(each->target, each->size, out_.count())) return false;
            start = std::min<size_t>(start, each->offset);
            stop = std::max<size_t>(stop, each->offset + each->size);
        }
        const uint8_t* data = source_.data() + first->start;
        const size_t stored_size = first->stored_size - tail;
        if (filters_.summed && !first->checked) {
            if (!passes_checksum(data, stored_size)) return false;
        } else if (filters_.deflated || filters_.blosc) {
            fetch_pages(data, stored_size);
        }
        if (filters_.shuffled || filters_.deflated || filters_.blosc) {
            const bool whole = last - first == 1 && first->size == size;
            uint8_t* decoded = whole ? out_.data() + first->target : decoded_.room(size);
            if (!decoded || !decode(data, stored_size, decoded, size, start, stop)) return false;
            if (whole) return true;
            data = decoded;
        } else if (stored_size != size) {
            return false;
        }
        for (; first != last; ++first) copy_run(out_.data() + first->target, data + first->offset, first->size);
        return true;
    }

private:
    // Fills at least `out[start:stop]`.
    bool decode(const uint8_t* data, size_t stored_size, uint8_t* out, size_t size, size_t start, size_t stop) {
        if (!filters_.shuffled) return decompress(data, stored_size, out, size);
        const size_t itemsize = filters_.itemsize, first = start / itemsize, last = (stop + itemsize - 1) / itemsize;
        uint8_t* planes = planes_.room(size);
        if (!planes || size % itemsize || !decompress(data, stored_size, planes, size)) return false;
        unshuffle(planes + first, size / itemsize, last - first, itemsize, out + first * itemsize);
        return true;
    }

    bool decompress(const uint8_t* data, size_t stored_size, uint8_t* out, size_t size) {
        if (filters_.blosc) {
            // Blosc trusts the sizes in its header, and would read past the end of a short chunk.
            return filters_.blosc_decompress && stored_size >= BLOSC_HEADER_BYTES &&
                   load_little_endian(data + 4) == size && load_little_endian(data + 12) == stored_size &&
                   filters_.blosc_decompress(data, out, size, 1) == int64_t(size);
        }
        if (filters_.deflated) {
            if (!inflater_ && filters_.create_inflater) inflater_ = filters_.create_inflater();
            return inflater_ && filters_.inflate(inflater_, data, stored_size, out, size, nullptr) == 0;
        }
        if (stored_size == size) std::memcpy(out, data, size);
        return stored_size == size;
    }

    const Filters& filters_;
    const Buffer &source_, &out_;
    Scratch decoded_, planes_;
    void* inflater_ = nullptr;
};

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
        Decoder decoder(filters, source, out);
        for (size_t chunk; chunks.take(chunk);) {
            const bool copied = decoder.copy(fragments.data() + edges[chunk], fragments.data() + edges[chunk + 1]);
            for (size_t n = edges[chunk]; n < edges[chunk + 1]; ++n) done[order[n]] = copied;
        }
    });
}

PyObject* py_copy_fragments(PyObject*, PyObject* arguments) {
    Buffer source, fragments, out, done;
    Filters filters;
    Py_ssize_t threads;
    if (!PyArg_ParseTuple(arguments, "y*y*w*w*n(ppppn)(O&)(O&O&O&)", source.slot(), fragments.slot(), out.slot(),
                          done.slot(), &threads, &filters.shuffled, &filters.deflated, &filters.blosc,
                          &filters.summed, &filters.itemsize,
                          to_function<decltype(filters.blosc_decompress)>, &filters.blosc_decompress,
                          to_function<decltype(filters.create_inflater)>, &filters.create_inflater,
                          to_function<decltype(filters.inflate)>, &filters.inflate,
                          to_function<decltype(filters.destroy_inflater)>, &filters.destroy_inflater)) {
        return nullptr;
    }
    if (!fragments.holds<Copy>() || fragments.count<Copy>() != done.count() || filters.itemsize < 1) {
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
