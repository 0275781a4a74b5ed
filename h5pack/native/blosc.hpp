// Decoding a range of bytes from a blosc frame of byte-shuffled LZ4, which is what h5pack writes by default.
//
// The blosc library decodes whole blocks only. A random row needs each byte plane only as far as that row.
#pragma once

#include "chunks.hpp"
#include "lz4.hpp"
#include "simd.hpp"

#include <algorithm>
#include <cstring>

namespace h5pack {

class BloscFrame {
public:
    BloscFrame(const uint8_t* data, size_t stored_size) : data_(data), stored_size_(stored_size) {}

    // Whether the header has these sizes. The library trusts it, and would read past the end of a short frame.
    bool decodes_to(size_t size) const {
        return stored_size_ >= HEADER_BYTES && word(4) == size && word(12) == stored_size_;
    }

    // Whether `decode` knows this kind of frame.
    bool is_usual() const {
        const size_t size = word(4), block = block_bytes();
        return data_[0] == 2 && data_[1] == 1 && (data_[2] & ~UNSPLIT) == (LZ4 | SHUFFLED) && itemsize() &&
               block && block <= size && block % itemsize() == 0 && size % itemsize() == 0 &&
               HEADER_BYTES + 4 * ((size + block - 1) / block) <= stored_size_;
    }

    size_t scratch_bytes() const { return block_bytes() + MAX_STREAMS * Lz4Block::SPARE_BYTES; }

    // Fills at least `out[start:stop]`, where `out` has room for all the frame's bytes. False if it is damaged.
    bool decode(size_t start, size_t stop, uint8_t* scratch, uint8_t* out) const {
        const size_t planes = itemsize();
        for (size_t block = start / block_bytes(); block * block_bytes() < stop; ++block) {
            const size_t base = block * block_bytes(), size = std::min(block_bytes(), word(4) - base);
            const size_t first = (std::max(start, base) - base) / planes;
            const size_t last = (std::min(stop - base, size) + planes - 1) / planes;
            // A block is either one stream of LZ4, or is split into one for each plane.
            const bool split = !(data_[2] & UNSPLIT) && size == block_bytes() && planes <= MAX_STREAMS &&
                               size / planes >= MIN_STREAM_BYTES;
            const size_t stream_bytes = split ? size / planes : size, wanted = split ? last : size;
            const size_t stride = split ? stream_bytes + Lz4Block::SPARE_BYTES : size / planes;
            Lz4Block compressed[MAX_STREAMS];
            size_t count = 0, at = word(HEADER_BYTES + 4 * block);
            for (size_t stream = 0; stream < (split ? planes : 1); ++stream, at += 4 + word(at)) {
                if (at + 4 > stored_size_ || at + 4 + word(at) > stored_size_) return false;
                if (word(at) == stream_bytes) {
                    std::memcpy(scratch + stream * stride, data_ + at + 4, wanted);
                } else {
                    compressed[count++] = {data_ + at + 4, word(at), scratch + stream * stride, stream_bytes, wanted};
                }
            }
            if (!vectorised([&](auto) { return Lz4Block::decode_all(compressed, count); })) return false;
            unshuffle(scratch + first, stride, last - first, planes, out + base + first * planes);
        }
        return true;
    }

private:
    static constexpr size_t HEADER_BYTES = 16, MAX_STREAMS = 16, MIN_STREAM_BYTES = 128;
    static constexpr int SHUFFLED = 0x01, UNSPLIT = 0x10, LZ4 = 0x20;

    size_t word(size_t at) const { return load_little_endian(data_ + at); }
    size_t itemsize() const { return data_[3]; }
    size_t block_bytes() const { return word(8); }

    const uint8_t* data_;
    size_t stored_size_;
};

}  // namespace h5pack
