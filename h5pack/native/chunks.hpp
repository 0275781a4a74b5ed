// What the kernels that encode and decode chunks have in common.
#pragma once

#include "module.hpp"

#include <cstdlib>
#include <cstring>

namespace h5pack {

constexpr size_t CHECKSUM_BYTES = 4, BLOSC_HEADER_BYTES = 16, CACHE_LINE = 64;

// HDF5's checksum. Unless `copy` is null, the data is copied there in the same pass.
uint32_t fletcher32(const uint8_t* data, size_t size, uint8_t* copy = nullptr);

// memcpy, for a long run of bytes from a file's map. memcpy itself would use `rep movsb`, which on AMD's CPUs has
// less than half the speed of a loop unless both ends are aligned alike, and chunks in a file seldom are.
void copy_long_run(uint8_t* to, const uint8_t* from, size_t size);

// HDF5's byte shuffle. Plane n holds byte n of each of `count` items. With a `stride`, planes are that far apart.
void shuffle(const uint8_t* items, size_t count, size_t itemsize, uint8_t* planes);
void unshuffle(const uint8_t* planes, size_t stride, size_t count, size_t itemsize, uint8_t* items);

inline void store_little_endian(uint32_t value, uint8_t* place) {
    for (int byte = 0; byte < 4; ++byte) place[byte] = static_cast<uint8_t>(value >> 8 * byte);
}

inline uint32_t load_little_endian(const uint8_t* place) {
    return place[0] | place[1] << 8 | place[2] << 16 | uint32_t{place[3]} << 24;
}

// Whether the data is followed by its checksum. All zeros do not pass: only the store's records can vouch for them.
inline bool passes_checksum(const uint8_t* data, size_t size, uint8_t* copy = nullptr) {
    const uint32_t checksum = fletcher32(data, size, copy);
    return checksum && checksum == load_little_endian(data + size);
}

// memcpy, without the cost of a call for the commonest labels.
inline void copy_run(uint8_t* to, const uint8_t* from, size_t size) {
    constexpr size_t LONG_RUN_BYTES = 64 << 10;
    if (size == 8) {
        std::memcpy(to, from, 8);
    } else if (size == 4) {
        std::memcpy(to, from, 4);
    } else if (size >= LONG_RUN_BYTES) {
        copy_long_run(to, from, size);
    } else {
        std::memcpy(to, from, size);
    }
}

// Whether `size` bytes from `start` end within `limit`, even where their sum would overflow.
inline bool fits(uint64_t start, uint64_t size, uint64_t limit) { return size <= limit && start <= limit - size; }

// A file's map has small pages, and finding each stalls the CPU. This has it find them side by side beforehand.
inline void fetch_pages(const uint8_t* data, size_t size) {
    constexpr size_t PAGE_BYTES = 4096, MAX_BYTES = 1 << 20;
    for (size_t at = 0; at < size && at < MAX_BYTES; at += PAGE_BYTES) prefetch(data + at);
    if (size) prefetch(data + size - 1);
}

// Memory that is not cleared, and that grows on demand.
class Scratch {
public:
    Scratch() = default;
    Scratch(const Scratch&) = delete;
    ~Scratch() { std::free(data_); }

    // Null if there is no memory to be had.
    uint8_t* room(size_t size) {
        if (size > size_) {
            std::free(data_);
            data_ = static_cast<uint8_t*>(std::malloc(size));
            size_ = data_ ? size : 0;
        }
        return data_;
    }

private:
    uint8_t* data_ = nullptr;
    size_t size_ = 0;
};

// An "O&" converter from an int to a pointer to a C function.
template <typename Function>
int to_function(PyObject* address, Function* function) {
    *function = reinterpret_cast<Function>(PyLong_AsVoidPtr(address));
    return !PyErr_Occurred();
}

}  // namespace h5pack
