// The vector code of a GridReader, in AVX2.
#pragma once

#include "grid.hpp"

#if defined(X86_64)
#define WITH_AVX2 TARGET("avx2,bmi,popcnt")

namespace h5pack {

struct Avx2 : Batch {
    using Batch::Batch;

    static bool is_supported() { return instruction_set() >= InstructionSet::AVX2; }

    template <typename Code>
    WITH_AVX2 INLINE_CALLEES static size_t run(Code code) {
        return code();
    }

    WITH_AVX2 size_t find_ends(int32_t at, int32_t stop, int32_t* ends, size_t& feeds) const {
        const char* bytes = data_.data() + at;
        uint64_t inside = ~uint64_t{0};
        char last[64];
        if (stop - at < 64) {
            std::fill(std::copy(bytes, data_.data() + stop, last), std::end(last), 0);
            bytes = last;
            inside = (uint64_t{1} << (stop - at)) - 1;
        }
        const uint64_t lines = find(bytes, '\n');
        uint64_t found = lines | (find(bytes, delimiter_) & inside) | (inside + 1);
        feeds += count_ones(lines);
        const size_t count = count_ones(found);
        // Writing eight whether they are there or not costs less than a branch that cannot be foreseen.
        for (size_t done = 0; done < count; done += 8) {
            UNROLL(8)
            for (size_t i = 0; i < 8; ++i, found &= found - 1) {
                ends[done + i] = at + static_cast<uint32_t>(_tzcnt_u64(found));
                KEEP_ORDER();  // or the compiler packs them into a vector first, which is slower
            }
        }
        return count;
    }

    // A fact about each cell takes one vector of 32-bit lanes. Their text takes four vectors: pair `i` has the
    // last 16 bytes of cell `i` in its low half, and those of cell `i + 4` in its high half.
    WITH_AVX2 unsigned read_short(size_t cell, unsigned wanted, double* values) {
        const Lanes length = load(ends_ + cell + 1) - load(ends_ + cell) - 1;
        wanted &= bits_of(length < 16);
        if (!wanted) return 0;

        // A cell's sum is OTHER for each byte that is no digit, and for a mark also its distance from the end.
        const Bytes distance = {16, 15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1,
                                16, 15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1};
        const Lanes first_two = (16 - (length & 15)) * 0x101 + 0x100;
        Bytes digits[4];
        __m256i sums[4];
        Lanes head{};
        UNROLL(4)
        for (int i = 0; i < 4; ++i) {
            const Bytes bytes = load_pair(ends_ + cell + 1 + i), outside = distance > spread(length, i);
            const Bytes numbers = Bytes(Unsigned(bytes) - '0') & ~outside, is_digit = Unsigned(numbers) <= 9;
            const Bytes weights = ((bytes == reader_.mark()) & distance) | OTHER;
            digits[i] = numbers & is_digit;
            sums[i] = _mm256_sad_epu8(__m256i(weights & ~is_digit), __m256i{});
            head |= Lanes(shuffle(bytes, Bytes(first_two))) & (Lanes{0, 1, 2, 3, 0, 1, 2, 3} == i);
        }
        const __m256i halves =
            _mm256_packus_epi32(_mm256_packus_epi32(sums[0], sums[1]), _mm256_packus_epi32(sums[2], sums[3]));
        const Lanes negative = (head & 0xFF) == '-';
        const Lanes sum = Lanes(_mm256_madd_epi16(halves, _mm256_set1_epi16(1))) - (negative & OTHER);
        const Lanes marked = (sum > OTHER) & (sum < 2 * OTHER), places = (sum - OTHER - 1) & marked;
        const Lanes whole = length + negative + marked - places;
        const Lanes zero_first = ((negative ? head >> 8 : head) & 0xFF) == '0';
        wanted &= bits_of((marked | (sum == 0)) & (whole > 0) & ~(zero_first & (whole > 1)));

        // The whole part moves up by one byte, over the mark.
        __m256i fours[4];
        UNROLL(4)
        for (int i = 0; i < 4; ++i) {
            const Bytes moves = distance > spread(places | (~marked & 16), i);
            const __m256i joined = __m256i(shuffle(digits[i], 16 - distance + moves));
            const __m256i twos = _mm256_maddubs_epi16(joined, _mm256_set1_epi16(0x010A));
            fours[i] = _mm256_madd_epi16(twos, _mm256_set1_epi32(0x00010064));
        }
        const __m256 eights[2] = {join_fours(fours[0], fours[1]), join_fours(fours[2], fours[3])};
        const Lanes high = Lanes(_mm256_shuffle_ps(eights[0], eights[1], 0b10001000));
        const Lanes low = Lanes(_mm256_shuffle_ps(eights[0], eights[1], 0b11011101));

        // Only the division rounds. The divisor has the sign, so that -0 keeps its own.
        const __m256i powers = _mm256_setr_epi32(1, 10, 100, 1000, 10'000, 100'000, 1'000'000, 10'000'000);
        const Lanes power = Lanes(_mm256_permutevar8x32_epi32(powers, __m256i(places)));
        const Lanes factor = ((((places > 7) & 99'999'999) + 1) ^ negative) - negative;
        const __m256d results[2] = {
            (doubles<0>(high) * 1e8 + doubles<0>(low)) / (doubles<0>(power) * doubles<0>(factor)),
            (doubles<1>(high) * 1e8 + doubles<1>(low)) / (doubles<1>(power) * doubles<1>(factor))};
        if (wanted == 0xFF) {
            _mm256_storeu_pd(values, results[0]);
            _mm256_storeu_pd(values + 4, results[1]);
        } else {
            for (unsigned left = wanted; left; left &= left - 1) {
                const int i = trailing_zeros(left);
                values[i] = results[i / 4][i % 4];
            }
        }

        // As in NumberReader::fraction_traits, 1.234 is no evidence for a decimal point.
        const Lanes grouped = (places == 3) & (whole <= 3) & ~zero_first;
        const Lanes traits = marked ? int{FLOAT} | (~grouped & static_cast<int>(reader_.point())) : int{INT};
        std::memcpy(seen_ + cell, &traits, sizeof traits);
        return wanted;
    }

    WITH_AVX2 void add_traits(size_t cell, size_t column, size_t count) {
        uint32_t* RESTRICT const traits = traits_ + column;
        for (size_t i = 0; i < count; ++i) traits[i] |= seen_[cell + i];
    }

    // A comparison of these gives -1 where it holds, and 0 elsewhere.
    using Lanes = Vector<int32_t, 32>;
    using Bytes = Vector<int8_t, 32>;
    using Unsigned = Vector<uint8_t, 32>;

    static constexpr int8_t OTHER = 32;

    // A bit for each of 64 bytes that is `c`.
    WITH_AVX2 static uint64_t find(const char* bytes, char c) {
        const uint32_t low = _mm256_movemask_epi8(__m256i(Bytes(load(bytes)) == c));
        const uint32_t high = _mm256_movemask_epi8(__m256i(Bytes(load(bytes + 32)) == c));
        return uint64_t{high} << 32 | low;
    }

    WITH_AVX2 static Lanes load(const void* at) { return Lanes(_mm256_loadu_si256(static_cast<const __m256i*>(at))); }

    WITH_AVX2 Bytes load_pair(const int32_t* ends) const {
        const auto before = [&](int i) { return reinterpret_cast<const __m128i*>(data_.data() + ends[i] - 16); };
        return Bytes(_mm256_set_m128i(_mm_loadu_si128(before(4)), _mm_loadu_si128(before(0))));
    }

    WITH_AVX2 static unsigned bits_of(Lanes holds) { return _mm256_movemask_ps(__m256(holds)); }

    // Picks bytes within each half. A negative place gives 0.
    WITH_AVX2 static Bytes shuffle(Bytes bytes, Bytes places) {
        return Bytes(_mm256_shuffle_epi8(__m256i(bytes), __m256i(places)));
    }

    // A small fact about the cells of one pair, in each of their bytes.
    WITH_AVX2 static Bytes spread(Lanes facts, int pair) {
        return shuffle(Bytes(facts), Bytes(_mm256_set1_epi8(4 * pair)));
    }

    // Numbers of eight digits from those of four. They are typed as floats only for the shuffle that follows.
    WITH_AVX2 static __m256 join_fours(__m256i first, __m256i second) {
        return __m256(_mm256_madd_epi16(_mm256_packus_epi32(first, second), _mm256_set1_epi32(0x00012710)));
    }

    template <int half>
    WITH_AVX2 static __m256d doubles(Lanes lanes) {
        return _mm256_cvtepi32_pd(_mm256_extracti128_si256(__m256i(lanes), half));
    }
};

}  // namespace h5pack

#undef WITH_AVX2
#endif
