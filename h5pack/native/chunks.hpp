// HDF5's checksum and byte shuffle, for the kernels that encode and decode chunks.
#pragma once

#include <cstddef>
#include <cstdint>

namespace h5pack {

constexpr size_t CHECKSUM_BYTES = 4;

uint32_t fletcher32(const uint8_t* data, size_t size);

// Byte 0 of every item, then byte 1 of every item, and so on. `size` is a multiple of `itemsize`.
void shuffle(const uint8_t* items, size_t size, size_t itemsize, uint8_t* planes);
void unshuffle(const uint8_t* planes, size_t size, size_t itemsize, uint8_t* items);

inline void store_little_endian(uint32_t value, uint8_t* place) {
    for (int byte = 0; byte < 4; ++byte) place[byte] = static_cast<uint8_t>(value >> 8 * byte);
}

}  // namespace h5pack
