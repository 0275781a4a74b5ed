// One cell to one double, equal bit for bit to Python's float(). formats/csv/cells.py is the definition.
#pragma once

#include "system.hpp"

#include <algorithm>
#include <cfloat>
#include <cstdio>
#include <cstring>
#include <limits>
#include <string_view>

static_assert(FLT_EVAL_METHOD == 0, "a division must round once, to double");

namespace h5pack {

// Trait and Mark bits. A cell that is not plain has none. EMPTY never leaves the extension.
constexpr uint32_t DECLINED = 0, GAP = 1 << 0, INT = 1 << 2, FLOAT = 1 << 3, POINT = 1 << 9, EMPTY = 1u << 31;

constexpr uint64_t EXACT_LIMIT = uint64_t{1} << 53;
constexpr uint64_t EACH_BYTE = 0x0101010101010101;
constexpr double POWERS[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,
                             1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18};

// Eight bytes, with digits as their values.
inline uint64_t load_digits(const char* at) {
    uint64_t word;
    std::memcpy(&word, at, 8);
    return word ^ (EACH_BYTE * '0');
}

// The high bit of the first byte that is no digit, and perhaps of later ones.
inline uint64_t non_digits(uint64_t word) { return ((word + EACH_BYTE * 0x76) | word) & (EACH_BYTE * 0x80); }

inline uint64_t value_of_eight(uint64_t word) {
    word = (word * 2561 >> 8) & 0x00FF00FF00FF00FF;
    word = (word * 6553601 >> 16) & 0x0000FFFF0000FFFF;
    return word * 42949672960001 >> 32;
}

inline bool is_digit(char c) { return static_cast<unsigned char>(c - '0') < 10; }

inline double with_sign(double value, bool negative) {
    uint64_t bits;
    std::memcpy(&bits, &value, 8);
    bits |= uint64_t{negative} << 63;
    std::memcpy(&value, &bits, 8);
    return value;
}

// The first 64 bits of each power of ten, and the power of two that the first of them stands for. Times any
// 64-bit integer, these powers give neither an infinite nor a subnormal double.
struct Tens {
    static constexpr int LIMIT = 288;
    uint64_t bits[2 * LIMIT + 1] = {};
    int16_t twos[2 * LIMIT + 1] = {};

    constexpr Tens() {
        for (const int step : {1, -1}) {
            uint128 power = uint128{1} << 120;  // the spare bits take up the error of each step
            for (int ten = 0, two = 0; ten * step <= LIMIT; ten += step) {
                bits[LIMIT + ten] = static_cast<uint64_t>(power >> 57);
                twos[LIMIT + ten] = static_cast<int16_t>(two);
                power = step > 0 ? power * 10 : power / 10;
                for (; power >> 121; power >>= 1) ++two;
                for (; !(power >> 120); power <<= 1) --two;
            }
        }
    }
};
inline constexpr Tens TENS;

// digits * 10**exponent, unless that is so near the midpoint of two doubles that more bits are needed.
inline bool scale_exactly(uint64_t digits, int64_t exponent, double& value) {
    value = 0;
    if (!digits) return true;
    if (exponent < -Tens::LIMIT || exponent > Tens::LIMIT) return false;
    const int zeros = leading_zeros(digits);
    // Both the power and the product are cut short, so this is too small by less than 3.
    const uint64_t product = uint128{digits << zeros} * TENS.bits[Tens::LIMIT + exponent] >> 64;
    const int carry = product >> 63, spare = 10 + carry;
    const uint64_t raised = product + (uint64_t{1} << (spare - 1));
    if (((raised + 3) & ((1u << spare) - 1)) <= 3) return false;
    // The leading 1 adds to the exponent's bits, as does a significand that rounds up to 2.
    const uint64_t significand = ((product >> (spare - 1)) + 1) >> 1;
    const uint64_t twos = 1022 + TENS.twos[Tens::LIMIT + exponent] + 63 - zeros + carry;
    const uint64_t bits = (twos << 52) + significand;
    std::memcpy(&value, &bits, 8);
    return true;
}

class NumberReader {
  public:
    // `words` are the lower-case spellings of a missing value, one to a line and the shortest first.
    // `numbers` are the packed doubles that mean the same.
    NumberReader(char mark, std::string_view words, std::string_view numbers)
        : mark_(mark), point_(mark == '.' ? POINT : 0), words_(words), numbers_(numbers),
          longest_word_(words.size() - (words.rfind('\n') + 1)) {}

    // Reads the cell from `at` to `stop` and returns its traits. Bytes from `begin` on may be looked at.
    ALWAYS_INLINE uint32_t read([[maybe_unused]] const char* begin, const char* at, const char* stop,
                                double& value) const {
#if defined(X86_64)
        if (EXPECT(stop - begin >= 36 && stop > at && numbers_.empty(), true)) {
            if (const uint32_t traits = read_short(at, stop, value); EXPECT(traits, INT)) return traits;
            if (const uint32_t traits = read_fraction(at, stop, value)) return traits;
        }
#endif
        return read_unless_missing(at, stop, value);
    }

    bool is_missing_word(std::string_view cell) const {
        if (cell.size() > longest_word_) return false;
        for (size_t at = 0; at <= words_.size();) {
            const size_t next = std::min(words_.find('\n', at), words_.size());
            if (next - at > cell.size()) break;
            if (spells(cell.data(), cell.data() + cell.size(), words_.substr(at, next - at))) return true;
            at = next + 1;
        }
        return false;
    }

    bool has_missing_numbers() const { return !numbers_.empty(); }
    char mark() const { return mark_; }
    // The trait of a cell that can only have a decimal point.
    uint32_t point() const { return point_; }

  private:
    static constexpr double NOT_A_NUMBER = std::numeric_limits<double>::quiet_NaN();

#if defined(X86_64)
    // All ones in the last `count` of 16 bytes.
    static __m128i last_bytes(int64_t count) {
        static constexpr uint64_t halves[] = {0, 0, ~uint64_t{0}, ~uint64_t{0}};
        return _mm_loadu_si128(reinterpret_cast<const __m128i*>(reinterpret_cast<const char*>(halves) + count));
    }

    static int64_t value_of_sixteen(__m128i digits) {
        const __m128i twos = _mm_srli_epi16(_mm_mullo_epi16(digits, _mm_set1_epi16(2561)), 8);
        const __m128i fours = _mm_madd_epi16(twos, _mm_set1_epi32(0x00010064));
        const __m128i eights = _mm_madd_epi16(_mm_packs_epi32(fours, fours), _mm_set1_epi32(0x00012710));
        const uint64_t both = _mm_cvtsi128_si64(eights);
        return (both & 0xFFFFFFFF) * 100000000 + (both >> 32);
    }

    // The last `count` of the 16 bytes before `stop`, with digits as their values, and zeros before them.
    static __m128i digits_before(const char* stop, int64_t count) {
        const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(stop - 16));
        return _mm_and_si128(_mm_sub_epi8(bytes, _mm_set1_epi8('0')), last_bytes(count));
    }

    static unsigned find_others(__m128i digits) {
        return _mm_movemask_epi8(_mm_adds_epu8(digits, _mm_set1_epi8(0x76)));
    }

    // Up to 15 digits and marks after any minus, which is most cells: all at once, from the cell's end.
    ALWAYS_INLINE uint32_t read_short(const char* at, const char* stop, double& value) const {
        const bool negative = *at == '-';
        at += negative;
        const int64_t length = stop - at;
        if (static_cast<uint64_t>(length - 1) >= 15) return DECLINED;
        __m128i digits = digits_before(stop, length);
        const unsigned others = find_others(digits);
        if (!others) {
            value = with_sign(static_cast<double>(value_of_sixteen(digits)), negative);
            return ((length > 1) & (*at == '0')) ? DECLINED : INT;
        }
        const int64_t places = 15 - trailing_zeros(others), whole = length - places - 1;
        if ((others & (others - 1)) || stop[-places - 1] != mark_) return DECLINED;
        if (whole != 1 && (whole == 0 || *at == '0')) return DECLINED;
        // The whole part moves up by one byte, over the mark.
        const __m128i fraction = last_bytes(places);
        digits = _mm_or_si128(_mm_and_si128(fraction, digits), _mm_andnot_si128(fraction, _mm_slli_si128(digits, 1)));
        value = with_sign(static_cast<double>(value_of_sixteen(digits)) / POWERS[places], negative);
        return fraction_traits(at, whole, places);
    }

    // What repr and %e write: up to 19 significant digits around a mark, and perhaps an exponent like e-05.
    NEVER_INLINE uint32_t read_fraction(const char* at, const char* stop, double& value) const {
        const bool negative = *at == '-', scaled = stop - at > 5 && stop[-4] == 'e';
        at += negative;
        int64_t exponent = 0;
        if (scaled) {
            const int sign = ',' - stop[-3];  // a comma lies between plus and minus
            if (int{sign * sign != 1} | int{!is_digit(stop[-2])} | int{!is_digit(stop[-1])}) return DECLINED;
            exponent = sign * (10 * (stop[-2] - '0') + stop[-1] - '0');
            stop -= 4;
        }
        uint64_t digits = 0;
        const char* mark = at;
        for (; mark < stop && is_digit(*mark); ++mark) digits = digits * 10 + (*mark - '0');
        const int64_t whole = mark - at, places = stop - mark - 1;
        if (places < 0 || places > 32 || *mark != mark_ || whole == 0 || (whole > 1 && *at == '0')) return DECLINED;
        const int64_t last = std::min<int64_t>(places, 16);
        const __m128i high = digits_before(stop - 16, places - last), low = digits_before(stop, last);
        if (find_others(_mm_max_epu8(high, low))) return DECLINED;
        const uint64_t leading = value_of_sixteen(high);
        if (whole + places > 19 && (*at != '0' || leading > 999)) return DECLINED;
        digits *= static_cast<int64_t>(POWERS[std::min<int64_t>(places, 18)]);
        digits += leading * 10000000000000000 + value_of_sixteen(low);
        if (!scale_exactly(digits, exponent - places, value)) return DECLINED;
        value = with_sign(value, negative);
        return scaled ? FLOAT | point_ : fraction_traits(at, whole, places);
    }
#endif

    NEVER_INLINE uint32_t read_unless_missing(const char* at, const char* stop, double& value) const {
        const uint32_t traits = read_any(at, stop, value);
        if (traits == DECLINED || !is_missing(value)) return traits;
        value = NOT_A_NUMBER;
        return GAP;
    }

    // 1.234 could be a thousand and more, so it is no evidence for a decimal point.
    uint32_t fraction_traits(const char* at, int64_t whole, int64_t places) const {
        return places == 3 && whole >= 1 && whole <= 3 && *at != '0' ? FLOAT : FLOAT | point_;
    }

    // Appends digits to `digits`, which wraps around past 19 of them.
    static const char* take_digits(const char* at, const char* stop, uint64_t& digits) {
        for (; stop - at >= 8 && !non_digits(load_digits(at)); at += 8) {
            digits = digits * 100000000 + value_of_eight(load_digits(at));
        }
        for (; at < stop && is_digit(*at); ++at) digits = digits * 10 + (*at - '0');
        return at;
    }

    uint32_t read_any(const char* cell, const char* stop, double& value) const {
        while (cell < stop && (*cell == ' ' || *cell == '\t')) ++cell;
        while (cell < stop && (stop[-1] == ' ' || stop[-1] == '\t')) --stop;
        if (cell == stop) {
            value = NOT_A_NUMBER;
            return GAP | EMPTY;
        }
        const bool negative = *cell == '-';
        const char* const start = cell + (negative | (*cell == '+'));
        uint64_t digits = 0;
        const char* at = take_digits(start, stop, digits);
        const int64_t whole = at - start;
        const bool marked = at < stop && *at == mark_;
        if (marked) at = take_digits(at + 1, stop, digits);
        const int64_t places = marked ? at - start - whole - 1 : 0;
        if (whole + places == 0) return read_word(cell, start, stop, value);
        if (whole > 1 && *start == '0') return DECLINED;

        const char* const digits_end = at;
        int64_t exponent = 0;
        const bool scaled = stop - at >= 2 && (*at | 0x20) == 'e';
        if (scaled) {
            const bool down = at[1] == '-';
            at += 1 + (down | (at[1] == '+'));
            if (at == stop || stop - at > 4) return DECLINED;
            for (; at < stop && is_digit(*at); ++at) exponent = exponent * 10 + (*at - '0');
            exponent = down ? -exponent : exponent;
        }
        if (at != stop) return read_word(cell, start, stop, value);
        if (!marked && !scaled && (whole > 16 || digits > EXACT_LIMIT)) return DECLINED;

        int64_t significant = whole + places;
        if (significant > 19) {
            for (at = start; at < stop && (*at == '0' || *at == mark_); ++at) significant -= *at == '0';
        }
        if (significant > 19 || !scale_exactly(digits, exponent - places, value)) {
            if (!read_long(start, digits_end, exponent - places, value)) return DECLINED;
        }
        value = with_sign(value, negative);
        if (!marked) return scaled ? FLOAT : INT;
        return scaled ? FLOAT | point_ : fraction_traits(start, whole, places);
    }

    // The digits from `start` to `stop` times 10**exponent, unless that is beyond a double. Not every C++ library
    // has from_chars for doubles. strtod follows the locale, so it is given no mark.
    bool read_long(const char* start, const char* stop, int64_t exponent, double& value) const {
        constexpr int64_t MAX_DIGITS = 1100, EXPONENT_BYTES = 8;  // enough for any double that is written in full
        if (stop - start > MAX_DIGITS) return false;
        char text[MAX_DIGITS + EXPONENT_BYTES];
        char* end = std::remove_copy(start, stop, text, mark_);
        std::snprintf(end, EXPONENT_BYTES, "e%d", static_cast<int16_t>(exponent));
        value = nearest_double(text);
        return value > 0 && value <= DBL_MAX;
    }

    static bool spells(const char* at, const char* stop, std::string_view word) {
        return std::equal(at, stop, word.begin(), word.end(),
                          [](char c, char lower) { return (c >= 'A' && c <= 'Z' ? c + 32 : c) == lower; });
    }

    uint32_t read_word(const char* cell, const char* after_sign, const char* stop, double& value) const {
        if (is_missing_word(std::string_view(cell, stop - cell))) {
            value = NOT_A_NUMBER;
            return GAP;
        }
        if (!spells(after_sign, stop, "inf") && !spells(after_sign, stop, "infinity")) return DECLINED;
        value = with_sign(std::numeric_limits<double>::infinity(), *cell == '-');
        return FLOAT;
    }

    bool is_missing(double value) const {
        for (size_t at = 0; at + sizeof(double) <= numbers_.size(); at += sizeof(double)) {
            double number;
            std::memcpy(&number, numbers_.data() + at, sizeof number);
            if (number == value) return true;
        }
        return false;
    }

    const char mark_;
    const uint32_t point_;
    const std::string_view words_, numbers_;
    const size_t longest_word_;
};

}  // namespace h5pack
