// Plain grids of numbers, from bytes to float64, outside the GIL. grid.py is the only caller.
//
// Nothing here reports an error: on anything that is not plain it returns False, and Python takes the block.

#include "module.hpp"
#include "number.hpp"

namespace {

using namespace h5pack;

// A bit for each of up to 64 bytes that is `a`, `b` or a line feed. Finding the ends of cells first lets
// the processor work on several cells at once.
inline uint64_t find_ends(const char* at, const char* end, char a, char b) {
    uint64_t found = 0;
#ifdef __SSE2__
    if (end - at >= 64) {
        for (int part = 0; part < 64; part += 16) {
            const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(at + part));
            const auto is = [&](char c) { return _mm_cmpeq_epi8(bytes, _mm_set1_epi8(c)); };
            const int mask = _mm_movemask_epi8(_mm_or_si128(_mm_or_si128(is(a), is(b)), is('\n')));
            found |= static_cast<uint64_t>(mask) << part;
        }
        return found;
    }
#endif
    for (int i = 0; i < std::min<int64_t>(64, end - at); ++i) {
        found |= static_cast<uint64_t>((at[i] == a) | (at[i] == b) | (at[i] == '\n')) << i;
    }
    return found;
}

size_t count_feeds(const char* at, size_t size) {
    size_t total = 0;
    // Counting in a byte, over runs too short to overflow it, is what compilers turn into vector code.
    for (; size >= 240; at += 240, size -= 240) {
        uint8_t count = 0;
        for (int i = 0; i < 240; ++i) count += at[i] == '\n';
        total += count;
    }
    return total + std::count(at, at + size, '\n');
}

struct Output {
    double* values;
    size_t size;
    uint32_t* traits;
    size_t width;
};

// Hands out the ends of cells in turn. The end of the data comes last, as often as it is asked for.
class Ends {
  public:
    Ends(std::string_view data, char a, char b)
        : at_(data.data()), end_(at_ + data.size()), found_(find_ends(at_, end_, a, b)), a_(a), b_(b) {}

    [[gnu::always_inline]] const char* next() {
        while (!found_) {
            if (end_ - at_ <= 64) return end_;
            at_ += 64;
            found_ = find_ends(at_, end_, a_, b_);
        }
        const char* const stop = at_ + __builtin_ctzll(found_);
        found_ &= found_ - 1;
        return stop;
    }

  private:
    const char *at_, *const end_;
    uint64_t found_;
    const char a_, b_;
};

// The last line has no line end. A space as the delimiter stands for any run of spaces and tabs.
template <bool RUNS>
bool parse_lines(std::string_view data, Output out, char delimiter, bool trailing, const NumberReader& reader) {
    const char *const begin = data.data(), *const end = begin + data.size();
    const auto ends_line = [end](const char* stop) { return stop == end || *stop == '\n'; };
    Ends ends(data, delimiter, RUNS ? '\t' : delimiter);
    const char *cell = begin, *stop = begin;
    const auto find_cell = [&]() __attribute__((always_inline)) {
        for (stop = ends.next(); RUNS && stop == cell && !ends_line(stop); stop = ends.next()) ++cell;
    };

    for (double* row = out.values; row != out.values + out.size; row += out.width) {
        if (row != out.values && stop == end) return false;
        uint32_t in_every_cell = EMPTY;
        const size_t last = out.width - 1;
        for (size_t column = 0; column < last; ++column, cell = stop + 1) {
            find_cell();
            if (ends_line(stop)) return false;
            const uint32_t traits = reader.read(begin, cell, stop, row[column]);
            if (traits == DECLINED) return false;
            out.traits[column] |= traits;
            in_every_cell &= traits;
        }

        const auto without_return = [&] { return stop - (stop > cell && stop[-1] == '\r' && ends_line(stop)); };
        find_cell();
        if (RUNS && last && without_return() == cell) return false;
        const uint32_t traits = reader.read(begin, cell, without_return(), row[last]);
        // A row of empty cells is no row, unless the file has only one column.
        if (traits == DECLINED || (last && (in_every_cell & traits))) return false;
        out.traits[last] |= traits;
        while (!ends_line(stop)) {
            cell = stop + 1;
            stop = ends.next();
            if (!(RUNS || trailing) || without_return() != cell) return false;
        }
        cell = stop + (stop != end);
    }
    return out.size && stop == end;
}

// Cell i is data[offsets[i]:offsets[i + 1]], and the cells come column after column.
bool parse_cells(std::string_view data, Output out, const int64_t* offsets, const NumberReader& reader) {
    const char* const start = data.data();
    const size_t rows = out.size / out.width;
    for (size_t column = 0, i = 0; column < out.width; ++column) {
        uint32_t seen = 0;
        for (size_t row = 0; row < rows; ++row, ++i) {
            const int64_t from = offsets[i], to = offsets[i + 1];
            if (from < 0 || to < from || static_cast<size_t>(to) > data.size()) return false;
            const uint32_t traits = reader.read(start, start + from, start + to, out.values[i]);
            if (traits == DECLINED) return false;
            seen |= traits;
        }
        out.traits[column] |= seen;
    }
    return true;
}

// Runs `parse` on the output arrays without the GIL, if they are whole rows.
template <typename Parse>
PyObject* fill(const Buffer& values, const Buffer& traits, Parse parse) {
    const Output out{static_cast<double*>(values.buf), values.len / sizeof(double),
                     static_cast<uint32_t*>(traits.buf), traits.len / sizeof(uint32_t)};
    if (!values.holds<double>() || !traits.holds<uint32_t>() || !out.width || out.size % out.width) {
        PyErr_SetString(PyExc_ValueError, "values must be float64 rows, with one uint32 of traits a column");
        return nullptr;
    }
    PyThreadState* const thread = PyEval_SaveThread();
    const bool done = parse(out);
    for (size_t column = 0; column < out.width; ++column) out.traits[column] &= ~EMPTY;
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(done);
}

PyObject* py_count_feeds(PyObject*, PyObject* argument) {
    Buffer data;
    if (PyObject_GetBuffer(argument, data.slot(), PyBUF_SIMPLE) < 0) return nullptr;
    // Taking the GIL back can cost more than counting a small file.
    PyThreadState* const thread = data.len > (1 << 20) ? PyEval_SaveThread() : nullptr;
    const size_t count = count_feeds(data.bytes().data(), data.bytes().size());
    if (thread) PyEval_RestoreThread(thread);
    return PyLong_FromSize_t(count);
}

PyObject* py_parse_lines(PyObject*, PyObject* arguments) {
    Buffer data, values, traits, words, numbers;
    char delimiter, mark;
    int trailing;
    if (!PyArg_ParseTuple(arguments, "y*w*w*cpcy*y*", data.slot(), values.slot(), traits.slot(), &delimiter,
                          &trailing, &mark, words.slot(), numbers.slot())) {
        return nullptr;
    }
    const NumberReader reader(mark, words.bytes(), numbers.bytes());
    const auto parse = delimiter == ' ' ? parse_lines<true> : parse_lines<false>;
    return fill(values, traits, [&](Output out) { return parse(data.bytes(), out, delimiter, trailing, reader); });
}

PyObject* py_parse_cells(PyObject*, PyObject* arguments) {
    Buffer data, values, traits, offsets, words, numbers;
    char mark;
    if (!PyArg_ParseTuple(arguments, "y*w*w*y*cy*y*", data.slot(), values.slot(), traits.slot(), offsets.slot(),
                          &mark, words.slot(), numbers.slot())) {
        return nullptr;
    }
    if (!offsets.holds<int64_t>() || offsets.len != values.len + 8) {
        PyErr_SetString(PyExc_ValueError, "offsets must be int64, and one more than the values");
        return nullptr;
    }
    const NumberReader reader(mark, words.bytes(), numbers.bytes());
    const auto* edges = static_cast<const int64_t*>(offsets.buf);
    return fill(values, traits, [&](Output out) { return parse_cells(data.bytes(), out, edges, reader); });
}

PyMethodDef methods[] = {
    {"count_feeds", py_count_feeds, METH_O, "The number of line feeds."},
    {"parse_lines", py_parse_lines, METH_VARARGS, "Fill values and traits from lines; False if not plain."},
    {"parse_cells", py_parse_cells, METH_VARARGS, "Fill values and traits from cells; False if not plain."},
    {nullptr, nullptr, 0, nullptr},
};

Exported exported(methods);

}  // namespace
