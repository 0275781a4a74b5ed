// Checking and decoding one chunk, and copying fragments out of it while it is in the CPU's cache.
#pragma once

#include "chunks.hpp"

#include <algorithm>

namespace h5pack {

// The functions are null where their library hides them or is not needed.
struct Filters {
    int shuffled, deflated, blosc, summed;
    Py_ssize_t itemsize;
    int (*blosc_decompress)(const void* from, void* to, size_t room, int threads);
    void* (*create_inflater)();
    int (*inflate)(void* inflater, const void* from, size_t size, void* to, size_t room, size_t* produced);
    void (*destroy_inflater)(void* inflater);

    bool change_bytes() const { return shuffled || deflated || blosc; }
    size_t tail_bytes() const { return summed ? CHECKSUM_BYTES : 0; }
};

// An "O&" converter from what `Pipeline.for_kernel` gives.
inline int to_filters(PyObject* settings, Filters* filters) {
    const int parsed = PyArg_ParseTuple(
        settings, "(ppppn)(O&)(O&O&O&)", &filters->shuffled, &filters->deflated, &filters->blosc, &filters->summed,
        &filters->itemsize, to_function<decltype(filters->blosc_decompress)>, &filters->blosc_decompress,
        to_function<decltype(filters->create_inflater)>, &filters->create_inflater,
        to_function<decltype(filters->inflate)>, &filters->inflate,
        to_function<decltype(filters->destroy_inflater)>, &filters->destroy_inflater);
    return parsed && (filters->itemsize > 0 || refuse("items must have bytes"));
}

// `size` bytes from `offset` in a decoded chunk go to `target` in the output. See COPY in compression.py.
struct Copy {
    uint64_t chunk, address, start, stored_size, mask, chunk_size, checked, offset, size, target;
};

// Checks and decodes one chunk after another, with the same scratch memory. Each thread has its own.
class Decoder {
public:
    Decoder(const Filters& filters, const Buffer& out) : filters_(filters), out_(out) {}
    ~Decoder() {
        if (inflater_) filters_.destroy_inflater(inflater_);
    }

    // Copies fragments that are all of one chunk, whose stored bytes are at `data`. False if it did not.
    bool copy(const uint8_t* data, const Copy* first, const Copy* last) {
        const size_t size = first->chunk_size, tail = filters_.tail_bytes();
        if (first->mask || first->stored_size <= tail) return false;
        size_t start = size, stop = 0;
        for (const Copy* each = first; each != last; ++each) {
            if (!fits(each->offset, each->size, size) || !fits(each->target, each->size, out_.count())) return false;
            start = std::min<size_t>(start, each->offset);
            stop = std::max<size_t>(stop, each->offset + each->size);
        }
        const size_t stored_size = first->stored_size - tail;
        if (filters_.summed && !first->checked) {
            if (!passes_checksum(data, stored_size)) return false;
        } else if (filters_.deflated || filters_.blosc) {
            fetch_pages(data, stored_size);
        }
        if (filters_.change_bytes()) {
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
    const Buffer& out_;
    Scratch decoded_, planes_;
    void* inflater_ = nullptr;
};

}  // namespace h5pack
