// Kernels for the bytes of chunks: checksums and byte shuffle. See chunks.py.

#include "chunks.hpp"
#include "simd.hpp"

#include <algorithm>
#include <cstring>

namespace {

using namespace h5pack;

constexpr uint64_t MODULUS = 65535;
// After this many vectors, the second sum in a 32-bit lane could overflow.
constexpr size_t MAX_STEPS = 360;

// Fletcher's two sums over 16-bit words. Neither is ever reduced to 0, so 0 means that all words were 0.
struct Sums {
    uint64_t first = 0, second = 0;

    static uint64_t reduced(uint64_t sum) { return sum ? (sum - 1) % MODULUS + 1 : 0; }

    void add_word(uint16_t word) { second += first += word; }

    // Each 32-bit lane keeps sums of its own, for its low word and for its high word.
    template <size_t width>
    void add_vectors(const uint8_t* data, size_t steps, uint8_t* copy) {
        using Lanes = Vector<uint32_t, width>;
        Lanes low1{}, low2{}, high1{}, high2{};
        for (size_t step = 0; step < steps; ++step) {
            Lanes lanes;
            std::memcpy(&lanes, data + step * width, width);
            if (copy) std::memcpy(copy + step * width, &lanes, width);
            low2 += low1 += lanes;  // the high words are taken out below
            high2 += high1 += lanes >> 16;
        }
        low1 -= high1 << 16;
        low2 -= high2 << 16;
        constexpr size_t words = width / 2;
        second += first * steps * words;
        for (size_t lane = 0; lane < words / 2; ++lane) {
            const uint64_t low = low1[lane], high = high1[lane];
            first += low + high;
            second += words * (uint64_t{low2[lane]} + high2[lane]) - 2 * lane * (low + high) - high;
        }
        first = reduced(first);
        second = reduced(second);
    }
};

template <size_t width>
uint32_t checksum(const uint8_t* data, size_t size, uint8_t* copy) {
    Sums sums;
    size_t at = 0;
    while (size - at >= width) {
        const size_t steps = std::min((size - at) / width, MAX_STEPS);
        sums.add_vectors<width>(data + at, steps, copy ? copy + at : nullptr);
        at += steps * width;
    }
    if (copy) std::memcpy(copy + at, data + at, size - at);
    for (; at < size; at += 2) sums.add_word(at + 1 < size ? data[at] | data[at + 1] << 8 : data[at]);
    // HDF5 sums big-endian words. Swapping a word's bytes multiplies it by 256, modulo 65535.
    return static_cast<uint32_t>(Sums::reduced(sums.second * 256) << 16 | Sums::reduced(sums.first * 256));
}

// With the item size known, the compiler makes vector code of this loop.
template <bool undo, size_t itemsize>
void transpose_fixed(const uint8_t* RESTRICT from, size_t stride, size_t count, uint8_t* RESTRICT to) {
    INDEPENDENT
    for (size_t item = 0; item < count; ++item) {
        UNROLL(8)
        for (size_t byte = 0; byte < itemsize; ++byte) {
            const size_t in_item = item * itemsize + byte, in_plane = byte * stride + item;
            to[undo ? in_item : in_plane] = from[undo ? in_plane : in_item];
        }
    }
}

template <bool undo>
void transpose(const uint8_t* from, size_t stride, size_t count, size_t itemsize, uint8_t* to) {
    vectorised([=](auto) {
        if (itemsize == 1) return transpose_fixed<undo, 1>(from, stride, count, to);
        if (itemsize == 2) return transpose_fixed<undo, 2>(from, stride, count, to);
        if (itemsize == 4) return transpose_fixed<undo, 4>(from, stride, count, to);
        if (itemsize == 8) return transpose_fixed<undo, 8>(from, stride, count, to);
        for (size_t byte = 0; byte < itemsize; ++byte) {
            for (size_t item = 0; item < count; ++item) {
                const size_t in_item = item * itemsize + byte, in_plane = byte * stride + item;
                to[undo ? in_item : in_plane] = from[undo ? in_plane : in_item];
            }
        }
    });
}

// Gives the checksum of a chunk, which follows from those of its pages unless they cut its words in two.
uint32_t sum_pages(const uint8_t* chunk, size_t size, size_t page_bytes, uint8_t* out) {
    Sums whole;
    for (size_t at = 0; at < size; at += page_bytes, out += CHECKSUM_BYTES) {
        const size_t length = std::min(page_bytes, size - at);
        const uint32_t sum = fletcher32(chunk + at, length);
        store_little_endian(sum, out);
        whole.second = Sums::reduced(whole.second + whole.first * ((length + 1) / 2) + (sum >> 16));
        whole.first = Sums::reduced(whole.first + (sum & 0xFFFF));
    }
    return page_bytes % 2 ? fletcher32(chunk, size) : static_cast<uint32_t>(whole.second << 16 | whole.first);
}

PyObject* py_fletcher32_pages(PyObject*, PyObject* arguments) {
    Buffer rows, out, pages;
    Py_ssize_t page_bytes;
    if (!PyArg_ParseTuple(arguments, "y*nw*w*", rows.slot(), &page_bytes, out.slot(), pages.slot())) return nullptr;
    const size_t count = out.count<uint32_t>(), size = count ? rows.count() / count : 0;
    const size_t each = page_bytes > 0 ? (size + page_bytes - 1) / page_bytes : 0;
    if (!each || rows.count() % count || pages.count<uint32_t>() != count * each) {
        return refuse("out must be a uint32 a row, and pages one for each page");
    }
    {
        WithoutGil released;
        for (size_t row = 0; row < count; ++row) {
            uint8_t* const sums = pages.data() + row * each * CHECKSUM_BYTES;
            const uint32_t sum = sum_pages(rows.data() + row * size, size, page_bytes, sums);
            store_little_endian(sum, out.data() + row * CHECKSUM_BYTES);
        }
    }
    Py_RETURN_NONE;
}

PyObject* py_fletcher32_rows(PyObject*, PyObject* arguments) {
    Buffer rows, out;
    if (!PyArg_ParseTuple(arguments, "y*w*", rows.slot(), out.slot())) return nullptr;
    const size_t count = out.count<uint32_t>();
    if (!out.holds<uint32_t>() || !count || rows.count() % count) return refuse("out must be a uint32 a row");
    {
        WithoutGil released;
        const size_t size = rows.count() / count;
        for (size_t row = 0; row < count; ++row) {
            store_little_endian(fletcher32(rows.data() + row * size, size), out.data() + row * CHECKSUM_BYTES);
        }
    }
    Py_RETURN_NONE;
}

PyObject* py_shuffle(PyObject*, PyObject* arguments) {
    Buffer data, out;
    Py_ssize_t itemsize;
    if (!PyArg_ParseTuple(arguments, "y*nw*", data.slot(), &itemsize, out.slot())) return nullptr;
    if (itemsize < 1 || data.len % itemsize || out.len != data.len) return refuse("data and out must be whole items");
    {
        WithoutGil released;
        shuffle(data.data(), data.count() / itemsize, itemsize, out.data());
    }
    Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"fletcher32_rows", py_fletcher32_rows, METH_VARARGS, "Fill out with the checksum of each row."},
    {"fletcher32_pages", py_fletcher32_pages, METH_VARARGS, "The same, and pages with those of its pages."},
    {"shuffle", py_shuffle, METH_VARARGS, "Fill out with the byte planes of items."},
    {nullptr, nullptr, 0, nullptr},
};

Exported exported(methods);

}  // namespace

uint32_t h5pack::fletcher32(const uint8_t* data, size_t size, uint8_t* copy) {
    fetch_pages(data, size);
    return vectorised([=](auto width) { return checksum<decltype(width)::value>(data, size, copy); });
}

void h5pack::copy_long_run(uint8_t* to, const uint8_t* from, size_t size) {
    vectorised([=](auto) {
        size_t at = 0;
        for (; at + CACHE_LINE <= size; at += CACHE_LINE) {
            std::memcpy(to + at, from + at, CACHE_LINE);
            KEEP_LOOP();  // or the compiler makes a call to memcpy of this loop
        }
        std::memcpy(to + at, from + at, size - at);
    });
}

void h5pack::shuffle(const uint8_t* items, size_t count, size_t itemsize, uint8_t* planes) {
    transpose<false>(items, count, count, itemsize, planes);
}

void h5pack::unshuffle(const uint8_t* planes, size_t stride, size_t count, size_t itemsize, uint8_t* items) {
    transpose<true>(planes, stride, count, itemsize, items);
}
