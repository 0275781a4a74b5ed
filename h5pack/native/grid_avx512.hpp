// The vector code of a GridReader, in AVX-512. It gains on processors that run these vectors at full width.
#pragma once

#include "grid.hpp"

#if defined(X86_64)
#define WITH_AVX512 TARGET("avx512f,avx512bw,avx512vl,avx512dq,avx512vbmi2,avx512bitalg,bmi,bmi2,popcnt")

namespace h5pack {

struct Avx512 : Batch {
    using Batch::Batch;

    static bool is_supported() { return instruction_set() == InstructionSet::AVX512 && has_later_avx512(); }

    template <typename Code>
    WITH_AVX512 INLINE_CALLEES static size_t run(Code code) {
        return code();
    }

    WITH_AVX512 size_t find_ends(int32_t at, int32_t stop, int32_t* ends, size_t& feeds) const {
        const int32_t left = stop - at;
        const uint64_t inside = _bzhi_u64(~uint64_t{0}, std::min(left, 64));
        const __m512i bytes = _mm512_maskz_loadu_epi8(inside, data_.data() + at);
        const uint64_t lines = _mm512_cmpeq_epi8_mask(bytes, _mm512_set1_epi8('\n'));
        const uint64_t found = lines | (_mm512_cmpeq_epi8_mask(bytes, _mm512_set1_epi8(delimiter_)) & inside) | (inside + 1);
        feeds += count_ones(lines);
        const size_t count = count_ones(found);
        __m512i places = _mm512_maskz_compress_epi8(found, byte_numbers());
        for (size_t done = 0; done < count; done += 16, places = _mm512_alignr_epi32(places, places, 4)) {
            const __m512i sixteen = _mm512_cvtepu8_epi32(_mm512_castsi512_si128(places));
            _mm512_storeu_si512(ends + done, _mm512_add_epi32(sixteen, _mm512_set1_epi32(at)));
        }
        return count;
    }

    WITH_AVX512 static __m512i byte_numbers() {
        constexpr int64_t first = 0x0706050403020100, step = 0x0808080808080808;
        return _mm512_set_epi64(first + 7 * step, first + 6 * step, first + 5 * step, first + 4 * step,
                                first + 3 * step, first + 2 * step, first + step, first);
    }

    // The 16 bytes before each of four ends.
    WITH_AVX512 __m512i load_four(const int32_t* ends) const {
        const auto before = [&](int i) { return reinterpret_cast<const __m128i*>(data_.data() + ends[i] - 16); };
        __m512i bytes = _mm512_castsi128_si512(_mm_loadu_si128(before(0)));
        bytes = _mm512_inserti32x4(bytes, _mm_loadu_si128(before(1)), 1);
        bytes = _mm512_inserti32x4(bytes, _mm_loadu_si128(before(2)), 2);
        return _mm512_inserti32x4(bytes, _mm_loadu_si128(before(3)), 3);
    }

    // For each of eight cells, 16 bits that say which of its bytes are `c`.
    WITH_AVX512 static __m128i find(__m512i low, __m512i high, char c) {
        const __m512i wanted = _mm512_set1_epi8(c);
        return _mm_set_epi64x(_mm512_cmpeq_epi8_mask(high, wanted), _mm512_cmpeq_epi8_mask(low, wanted));
    }

    // Four cells as numbers of four digits. The bytes of `whole` move up by one, over the decimal mark.
    WITH_AVX512 static __m512i join_digits(__m512i digits, uint64_t kept, uint64_t whole) {
        digits = _mm512_maskz_mov_epi8(kept, digits);
        digits = _mm512_mask_mov_epi8(digits, whole, _mm512_bslli_epi128(digits, 1));
        const __m512i twos = _mm512_maddubs_epi16(digits, _mm512_set1_epi16(0x010A));
        return _mm512_madd_epi16(twos, _mm512_set1_epi32(0x00010064));
    }

    WITH_AVX512 unsigned read_short(size_t cell, unsigned wanted, double* values) {
        const auto* edges = reinterpret_cast<const __m256i*>(ends_ + cell);
        const auto* stops = reinterpret_cast<const __m256i*>(ends_ + cell + 1);
        const __m128i one = _mm_set1_epi16(1), ones = _mm_set1_epi16(-1);
        const __m256i spans = _mm256_sub_epi32(_mm256_loadu_si256(stops), _mm256_loadu_si256(edges));
        const __m128i length = _mm_sub_epi16(_mm256_cvtusepi32_epi16(spans), one);
        wanted &= _mm_cmplt_epu16_mask(length, _mm_set1_epi16(16));
        if (!wanted) return 0;

        // From here, a cell is 16 bits, one for each byte, with its last byte highest.
        const __m512i low = load_four(ends_ + cell + 1), high = load_four(ends_ + cell + 5);
        const __m512i zero = _mm512_set1_epi8('0'), ten = _mm512_set1_epi8(10);
        const __m512i low_digits = _mm512_sub_epi8(low, zero), high_digits = _mm512_sub_epi8(high, zero);
        const __m128i all = _mm_andnot_si128(_mm_srlv_epi16(ones, length), ones);
        const __m128i minus = _mm_andnot_si128(_mm_slli_epi16(all, 1), _mm_and_si128(all, find(low, high, '-')));
        const __m128i body = _mm_xor_si128(all, minus), first = _mm_andnot_si128(_mm_slli_epi16(body, 1), body);
        const __m128i mark = _mm_and_si128(body, find(low, high, reader_.mark()));
        const __m128i digits = _mm_and_si128(
            body, _mm_set_epi64x(_mm512_cmplt_epu8_mask(high_digits, ten), _mm512_cmplt_epu8_mask(low_digits, ten)));
        const __m128i before_mark = _mm_sub_epi16(mark, one);
        const __mmask8 marked = _mm_test_epi16_mask(mark, mark), zero_first = _mm_test_epi16_mask(first, find(low, high, '0'));
        wanted &= _mm_cmpeq_epi16_mask(_mm_or_si128(digits, mark), body) & _mm_test_epi16_mask(first, digits);
        wanted &= _mm_testn_epi16_mask(mark, before_mark);
        wanted &= ~(zero_first & _mm_test_epi16_mask(_mm_slli_epi16(first, 1), digits));

        const __m128i whole = _mm_maskz_mov_epi16(marked, _mm_or_si128(mark, before_mark));
        const __m512i fours = _mm512_packus_epi32(
            join_digits(low_digits, _mm_cvtsi128_si64(digits), _mm_cvtsi128_si64(whole)),
            join_digits(high_digits, _mm_extract_epi64(digits, 1), _mm_extract_epi64(whole, 1)));
        const __m512i eights = _mm512_madd_epi16(fours, _mm512_set1_epi32(0x00012710));
        const __m512i mixed = _mm512_add_epi64(_mm512_mul_epu32(eights, _mm512_set1_epi64(100000000)),
                                               _mm512_srli_epi64(eights, 32));
        const __m512i integers = _mm512_permutexvar_epi64(_mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0), mixed);

        const __m128i places = _mm_maskz_popcnt_epi16(marked, _mm_xor_si128(whole, ones));
        const __m512d powers = _mm512_permutex2var_pd(_mm512_loadu_pd(POWERS), _mm512_cvtepu16_epi64(places),
                                                      _mm512_loadu_pd(POWERS + 8));
        const __m512d sizes = _mm512_div_pd(_mm512_cvtepi64_pd(integers), powers);
        const __mmask8 negative = _mm_test_epi16_mask(minus, minus);
        _mm512_mask_storeu_pd(values, wanted, _mm512_mask_xor_pd(sizes, negative, sizes, _mm512_set1_pd(-0.0)));

        // As in NumberReader::fraction_traits, 1.234 is no evidence for a decimal point.
        const __mmask8 grouped = _mm_cmpeq_epi16_mask(places, _mm_set1_epi16(3)) & ~zero_first &
                                 _mm_cmpge_epu16_mask(first, _mm_set1_epi16(1 << 9));
        __m256i traits = _mm256_mask_mov_epi32(_mm256_set1_epi32(INT), marked, _mm256_set1_epi32(FLOAT));
        traits = _mm256_mask_or_epi32(traits, marked & ~grouped, traits, _mm256_set1_epi32(reader_.point()));
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(seen_ + cell), traits);
        return wanted;
    }

    WITH_AVX512 void add_traits(size_t cell, size_t column, size_t count) {
        for (size_t done = 0; done < count; done += 16) {
            const __mmask16 wanted = _bzhi_u32(0xFFFF, std::min<size_t>(count - done, 16));
            const __m512i known = _mm512_maskz_loadu_epi32(wanted, traits_ + column + done);
            const __m512i seen = _mm512_maskz_loadu_epi32(wanted, seen_ + cell + done);
            const __mmask16 fresh = _mm512_test_epi32_mask(_mm512_andnot_si512(known, seen), seen);
            if (fresh) _mm512_mask_storeu_epi32(traits_ + column + done, fresh, _mm512_or_si512(known, seen));
        }
    }
};

}  // namespace h5pack

#undef WITH_AVX512
#endif
