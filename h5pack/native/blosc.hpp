// Decoding a range of bytes from a blosc frame of byte-shuffled LZ4, which is what h5pack writes by default.
//
// The blosc library decodes whole blocks only. A random row needs each byte plane only as far as that row.
#pragma once

#include "chunks.hpp"

#include <algorithm>
#include <cstring>

namespace h5pack {

// Copies go in steps of this many bytes, so an output needs twice as many to spare after its end.
constexpr size_t LZ4_STEP = 16;
constexpr size_t LZ4_SPARE_BYTES = 2 * LZ4_STEP;

// The two may overlap: all is read before any is written.
inline void copy_step(uint8_t* to, const uint8_t* from) {
    uint8_t step[LZ4_STEP];
    std::memcpy(step, from, LZ4_STEP);
    std::memcpy(to, step, LZ4_STEP);
}

// Adds the bytes that follow a length of 15 in an LZ4 token.
inline bool extend_length(const uint8_t*& in, const uint8_t* end, size_t& length) {
    do {
        if (in == end) return false;
        length += *in;
    } while (*in++ == 255);
    return true;
}

// Decodes at least the first `wanted` of the `size` bytes in an LZ4 block. False if the block is damaged.
inline bool decode_lz4(const uint8_t* in, const uint8_t* end, uint8_t* out, size_t size, size_t wanted) {
    size_t at = 0;
    while (at < wanted) {
        if (in == end) return false;
        const size_t token = *in++;
        size_t literals = token >> 4, match = (token & 15) + 4;
        if (__builtin_expect(literals < 15 && static_cast<size_t>(end - in) > LZ4_STEP, true)) {
            copy_step(out + at, in);
        } else {
            if (literals == 15 && !extend_length(in, end, literals)) return false;
            const size_t left = end - in;
            if (literals > left || literals > size - at) return false;
            if (left - literals >= LZ4_STEP && literals <= 4 * LZ4_STEP) {
                for (size_t done = 0; done < literals; done += LZ4_STEP) copy_step(out + at + done, in + done);
            } else {
                std::memcpy(out + at, in, literals);
            }
            if (left - literals < 2) return left == literals && at + literals == size;  // the last has no match
        }
        in += literals;
        at += literals;
        const size_t distance = in[0] | in[1] << 8;
        in += 2;
        if (distance - 1 >= at) return false;
        if (__builtin_expect(match <= LZ4_STEP && match <= distance, true)) {
            copy_step(out + at, out + at - distance);
        } else {
            if (match == 19 && !extend_length(in, end, match)) return false;
            if (at + match > size) return false;
            const uint8_t* from = out + at - distance;
            if (distance >= LZ4_STEP) {
                for (size_t done = 0; done < match; done += LZ4_STEP) copy_step(out + at + done, from + done);
            } else {  // a short pattern, of which each copy doubles what can be copied next
                for (size_t done = 0; done < match; done += distance + done) {
                    const size_t length = std::min(distance + done, match - done);
                    if (length <= LZ4_STEP) {
                        copy_step(out + at + done, from);
                    } else {
                        std::memcpy(out + at + done, from, length);
                    }
                }
            }
        }
        at += match;
    }
    return at < size;  // a block ends with literals
}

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
        return data_[0] == 2 && data_[1] == 1 && (data_[2] & ~(SHUFFLED | UNSPLIT)) == LZ4 && itemsize() &&
               block && block <= size && block % itemsize() == 0 && size % itemsize() == 0 &&
               HEADER_BYTES + 4 * ((size + block - 1) / block) <= stored_size_;
    }

    size_t scratch_bytes() const { return block_bytes() + LZ4_SPARE_BYTES; }

    // Fills at least `out[start:stop]`, where `out` has room for all the frame's bytes. False if it is damaged.
    bool decode(size_t start, size_t stop, uint8_t* scratch, uint8_t* out) const {
        const size_t planes = data_[2] & SHUFFLED ? itemsize() : 1;
        for (size_t block = start / block_bytes(); block * block_bytes() < stop; ++block) {
            const size_t base = block * block_bytes(), size = std::min(block_bytes(), word(4) - base);
            const size_t first = (std::max(start, base) - base) / planes;
            const size_t last = (std::min(stop - base, size) + planes - 1) / planes;
            const bool split = !(data_[2] & UNSPLIT) && size == block_bytes() && itemsize() <= MAX_STREAMS &&
                               size / itemsize() >= MIN_STREAM_BYTES;
            const size_t streams = split ? itemsize() : 1, stream_bytes = size / streams;
            const size_t wanted = streams == planes ? last : stream_bytes;
            size_t at = word(HEADER_BYTES + 4 * block);
            for (size_t stream = 0; stream < streams; ++stream) {
                if (at + 4 > stored_size_ || at + 4 + word(at) > stored_size_) return false;
                const size_t length = word(at);
                const uint8_t* in = data_ + at + 4;
                uint8_t* target = scratch + stream * stream_bytes;
                if (length == stream_bytes) {
                    std::memcpy(target, in, wanted);
                } else if (!decode_lz4(in, in + length, target, stream_bytes, wanted)) {
                    return false;
                }
                at += 4 + length;
            }
            unshuffle(scratch + first, size / planes, last - first, planes, out + base + first * planes);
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
