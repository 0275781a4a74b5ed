// An LZ4 decoder for the byte planes of numbers, which are made of very short matches from close by.
//
// Such a match has to wait for the bytes that were just written, so two blocks are decoded side by side.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace h5pack {

class Lz4Block {
public:
    // Bytes are copied in steps of this size, so the output needs room to spare after its end.
    static constexpr size_t STEP = 16, SPARE_BYTES = 64;

    Lz4Block() = default;

    // At least the first `wanted` of the block's `size` bytes will be decoded.
    Lz4Block(const uint8_t* in, size_t stored_size, uint8_t* out, size_t size, size_t wanted)
        : in_(in), in_end_(in + stored_size), out_(out), first_(out), stop_(out + wanted), end_(out + size) {}

    // False if one of the blocks is damaged.
    static bool decode_all(const Lz4Block* blocks, size_t count) {
        Lz4Block a, b;
        for (size_t next = 0;;) {
            while (!a.done() && !b.done()) {
                if (!a.advance() || !b.advance()) return false;
            }
            if (a.done()) a = b;
            if (next == count) break;
            b = blocks[next++];
        }
        while (!a.done()) {
            if (!a.advance()) return false;
        }
        return true;
    }

private:
    typedef uint8_t Step __attribute__((vector_size(STEP)));

    // Row n repeats the first n bytes of a step.
    struct Patterns {
        uint8_t rows[STEP + 1][STEP] = {};
        constexpr Patterns() {
            for (size_t n = 1; n <= STEP; ++n) {
                for (size_t at = 0; at < STEP; ++at) rows[n][at] = static_cast<uint8_t>(at % n);
            }
        }
    };

    // Writes one step of a match, which may overlap its own output.
    static void repeat(uint8_t* to, size_t distance) {
        alignas(STEP) static constexpr Patterns patterns;
        Step bytes, pattern, repeated;
        std::memcpy(&bytes, to - distance, STEP);
        std::memcpy(&pattern, patterns.rows[distance < STEP ? distance : STEP], STEP);
#if defined(__clang__)
        for (size_t at = 0; at < STEP; ++at) repeated[at] = bytes[pattern[at]];
#else
        repeated = __builtin_shuffle(bytes, pattern);
#endif
        std::memcpy(to, &repeated, STEP);
    }

    bool done() const { return out_ >= stop_; }

    // Decodes one sequence: some literal bytes, then a match. False if it is damaged.
    bool advance() {
        if (in_ == in_end_) return false;
        const size_t token = *in_++;
        size_t literals = token >> 4, match = (token & 15) + 4;
        if (__builtin_expect(literals < 15 && in_end_ - in_ >= std::ptrdiff_t{STEP}, true)) {
            std::memcpy(out_, in_, STEP);
        } else {
            if (literals == 15 && !extend(literals)) return false;
            const size_t left = in_end_ - in_, room = end_ - out_;
            if (literals > left || literals > room) return false;
            std::memcpy(out_, in_, literals);
            if (left - literals < 2) {  // the last sequence has no match
                out_ = end_;
                return literals == left && literals == room;
            }
        }
        in_ += literals;
        out_ += literals;
        const size_t distance = static_cast<uint16_t>(in_[0] | in_[1] << 8);
        in_ += 2;
        if (distance - 1 >= static_cast<size_t>(out_ - first_)) return false;
        repeat(out_, distance);
        if (__builtin_expect(match > STEP, false)) {
            if (match == 19 && !extend(match)) return false;
            if (static_cast<std::ptrdiff_t>(match) >= end_ - out_) return false;
            continue_match(distance, match);
        }
        out_ += match;
        return out_ < end_;
    }

    // Adds the bytes that follow a length of 15 in a token.
    bool extend(size_t& length) {
        do {
            if (in_ == in_end_) return false;
            length += *in_;
        } while (*in_++ == 255);
        return true;
    }

    // Writes the rest of a match, after its first step.
    void continue_match(size_t distance, size_t match) const {
        if (match <= 4 * STEP) {
            for (size_t at = STEP; at < match; at += STEP) repeat(out_ + at, distance);
            return;
        }
        // Each copy doubles what can be copied next.
        for (size_t at = 0; at < match; at += distance + at) {
            std::memcpy(out_ + at, out_ - distance, std::min(distance + at, match - at));
        }
    }

    const uint8_t *in_ = nullptr, *in_end_ = nullptr;
    uint8_t *out_ = nullptr, *first_ = nullptr, *stop_ = nullptr, *end_ = nullptr;
};

}  // namespace h5pack
