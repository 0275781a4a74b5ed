// Lines of nothing but numbers, eight cells at a time, on x86-64 CPUs with AVX2 or AVX-512.
#pragma once

#include "number.hpp"
#include "simd.hpp"

#if defined(X86_64)

namespace h5pack {

// The text, and the cells of it that are being read.
struct Batch {
    static constexpr size_t BATCH = 1024;

    Batch(std::string_view data, char delimiter, const NumberReader& reader, size_t width, uint32_t* traits)
        : data_(data), delimiter_(delimiter), reader_(reader), width_(width), traits_(traits) {}

    const std::string_view data_;
    const char delimiter_;
    const NumberReader& reader_;
    const size_t width_;
    uint32_t* const traits_;
    // The end of the cell before the batch, then those of its cells, then room for whole vectors.
    int32_t ends_[1 + BATCH + 64 + 16];
    uint32_t seen_[BATCH + 64 + 16];
};

// Works through the text in batches: it finds where the cells end, reads them as one long run, and then
// checks that the lines end where rows do. Cells that the vectors do not take go to the NumberReader.
//
// `Vectors` is a Batch with these functions, for one instruction set:
//   find_ends   notes the delimiters and line feeds among 64 bytes, and `stop` as the last end, and counts them.
//   read_short  is NumberReader::read_short for eight cells. It returns a bit for each that it has read.
//   add_traits  adds what was seen in a run of cells to the traits of their columns.
//   run         calls some code, which it compiles for that instruction set.
template <typename Vectors>
class GridReader : Vectors {
  public:
    using Vectors::Vectors;

    // The number of rows from `start` to `stop`, or 0 if they are not plain or more than `capacity`.
    size_t read(int32_t start, int32_t stop, double* values, size_t capacity) {
        return Vectors::run([&] { return read_batches(start, stop, values, capacity); });
    }

  private:
    using Vectors::BATCH, Vectors::data_, Vectors::reader_, Vectors::width_, Vectors::ends_, Vectors::seen_;
    using Vectors::find_ends, Vectors::read_short, Vectors::add_traits;

    size_t read_batches(int32_t start, int32_t stop, double* values, size_t capacity) {
        if (stop > start && data_[stop - 1] == '\n') --stop;
        if (stop == start) return 0;
        size_t cells = 0, feeds = 0, rows = 0, column = 0;
        ends_[0] = start - 1;
        for (int32_t at = start; at <= stop;) {
            size_t count = 0;
            for (; count < BATCH && at <= stop; at += 64) count += find_ends(at, stop, ends_ + 1 + count, feeds);
            if (cells + count > capacity * width_) return 0;
            std::fill_n(ends_ + 1 + count, 8, ends_[count]);
            for (size_t cell = 0; cell < count; cell += 8) {
                if (!read_eight(cell, std::min<size_t>(8, count - cell), stop, values + cells + cell)) return 0;
            }
            for (size_t cell = 0; cell < count;) {
                const size_t run = std::min(width_ - column, count - cell);
                add_traits(cell, column, run);
                cell += run;
                column += run;
                if (column < width_) break;
                if (ends_[cell] != stop && data_[ends_[cell]] != '\n') return 0;
                column = 0;
                ++rows;
            }
            cells += count;
            ends_[0] = ends_[count];
        }
        return !column && rows == feeds + 1 ? rows : 0;
    }

    bool read_eight(size_t cell, size_t count, int32_t stop, double* values) {
        unsigned left = (1u << count) - 1;
        if (ends_[cell + 1] >= 16) left &= ~read_short(cell, left, values);
        for (; left; left &= left - 1) {
            const size_t own = cell + trailing_zeros(left);
            const char *const from = data_.data() + (ends_[own] + 1), *to = data_.data() + ends_[own + 1];
            if (from < to && to[-1] == '\r' && (ends_[own + 1] == stop || *to == '\n')) --to;
            seen_[own] = reader_.read(data_.data(), from, to, values[own - cell]);
            // Whether an empty cell counts depends on the rest of its row, and on the delimiter.
            if (seen_[own] == DECLINED || seen_[own] & EMPTY) return false;
        }
        return true;
    }
};

}  // namespace h5pack

#endif
