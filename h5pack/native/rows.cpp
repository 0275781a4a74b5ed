// Blocks of delimited text to rows, outside the GIL. formats/csv/kernels.py is the only caller, and
// formats/csv/grammar.py is the definition.
//
// Nothing here reports bad data: on anything that is not regular it declines, and Python takes the block.

#include <vector>

#include "grid_avx2.hpp"
#include "grid_avx512.hpp"
#include "module.hpp"
#include "number.hpp"
#include "simd.hpp"

namespace {

using namespace h5pack;

constexpr std::string_view BOM = "\xef\xbb\xbf";

bool is_blank(char c) { return c == ' ' || c == '\t'; }
bool is_line_end(char c) { return c == '\n' || c == '\r'; }

// Hands out in turn the places of four kinds of byte, and after them the end, as often as it is asked.
// Finding 64 at a time lets the processor work on several cells at once.
class Finder {
  public:
    Finder(const char* at, const char* end, char a, char b, char c, char d)
        : at_(at), end_(end), wanted_{a, b, c, d}, found_(find()) {}

    ALWAYS_INLINE const char* next() {
        while (!found_) {
            if (end_ - at_ <= 64) return end_;
            at_ += 64;
            found_ = find();
        }
        const char* const place = at_ + trailing_zeros(found_);
        found_ &= found_ - 1;
        return place;
    }

  private:
    uint64_t find() const {
        uint64_t found = 0;
#if defined(X86_64)
        if (end_ - at_ >= 64) {
            for (int part = 0; part < 64; part += 16) {
                const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(at_ + part));
                const auto is = [&](int i) { return _mm_cmpeq_epi8(bytes, _mm_set1_epi8(wanted_[i])); };
                const __m128i any = _mm_or_si128(_mm_or_si128(is(0), is(1)), _mm_or_si128(is(2), is(3)));
                found |= static_cast<uint64_t>(_mm_movemask_epi8(any)) << part;
            }
            return found;
        }
#endif
        for (int i = 0; i < std::min<int64_t>(64, end_ - at_); ++i) {
            const auto is = [&](int which) -> int { return at_[i] == wanted_[which]; };
            found |= static_cast<uint64_t>(is(0) | is(1) | is(2) | is(3)) << i;
        }
        return found;
    }

    const char* at_;
    const char* end_;
    char wanted_[4];
    uint64_t found_;
};

struct Grammar {
    // The delimiter " " stands for any run of blanks. The quote and the escape are one byte or none.
    std::string_view delimiter, padding, quote, escape;

    bool runs() const { return delimiter == " "; }
    bool pads(char c) const { return padding.find(c) != padding.npos; }

    // Whether the two bytes at `at`, inside quotes, stand for the second of them.
    bool is_escape(const char* at, const char* end) const {
        return *at == escape[0] && at + 1 < end && (at[1] == quote[0] || at[1] == escape[0]);
    }

    // The quote that closes the one at `open`, or `end`.
    const char* find_close(const char* open, const char* end, bool& escaped) const {
        for (const char* at = open + 1; at < end; ++at) {
            if (*at != quote[0] && *at != escape[0]) continue;
            if (is_escape(at, end)) {
                escaped = true;
                ++at;
            } else if (*at == quote[0]) {
                return at;
            }
        }
        return end;
    }

    // Whether a cell starts after `before`, given that this is outside quotes.
    bool starts_cell(std::string_view before) const {
        const auto take = [&](std::string_view last) {
            const bool there = before.size() >= last.size() && before.substr(before.size() - last.size()) == last;
            if (there) before.remove_suffix(last.size());
            return there;
        };
        while (!before.empty() && pads(before.back())) before.remove_suffix(1);
        if (!take(BOM) && (take(delimiter) || (runs() && take("\t")))) return true;
        return before.empty() || is_line_end(before.back());
    }
};

// What is done with a column's cells. The numbers are those of `Way` in split.py.
enum Way : uint8_t { DROP, POINT_NUMBER, COMMA_NUMBER, CUT };

struct Cell {
    const char *from, *to;
    bool escaped;
};

// A row whose quotes hold as many delimiters to each line break as whole rows would.
struct Suspect {
    size_t start, stop, line;
};

struct Output {
    double* grid;
    uint32_t* traits;
    int64_t* lines;
    size_t capacity;
    size_t rows = 0, line_count = 0;
    std::vector<Cell> cut = {};
    std::vector<Suspect> suspects = {};
};

// Reads the rows of one part of the data. SIMPLE: the delimiter is one byte, and blanks are not layout.
template <bool SIMPLE>
class RowReader {
  public:
    RowReader(const char* data, const char* start, const char* end, const Grammar& grammar)
        : data_(data), end_(end), at_(start), grammar_(grammar), delimiter_(grammar.delimiter[0]),
          quote_(grammar.quote.empty() ? '\n' : grammar.quote[0]), runs_(grammar.runs()),
          stops_(start, end, delimiter_, runs_ ? '\t' : delimiter_, '\n', '\r') {}

    bool at_end() const { return at_ == end_; }

    ALWAYS_INLINE bool read_row(std::string_view ways, bool trailing, const NumberReader* readers,
                                double*& number, Output& out) {
        const char* const start = at_;
        if (end_ - start >= 3 && std::string_view(start, 3) == BOM) return false;
        quoted_lines_ = quoted_delimiters_ = 0;
        uint32_t empty = EMPTY;
        bool more = true;
        Cell cell{};
        for (size_t column = 0; column < ways.size(); ++column) {
            if (!more) return false;
            stop_ = next_stop(at_);
            if (SIMPLE && ways[column] == POINT_NUMBER) read_numbers(ways, column, readers[0], number, out.traits, empty);
            if (!find_cell(cell, more)) return false;
            if (!SIMPLE && runs_ && !more && cell.from == stop_ && ways.size() > 1) return false;
            const uint8_t way = ways[column];
            if (way == POINT_NUMBER || way == COMMA_NUMBER) {
                const uint32_t traits = readers[way - POINT_NUMBER].read(data_, cell.from, cell.to, *number++);
                if (traits == DECLINED) return false;
                out.traits[column] |= traits & ~EMPTY;
                empty &= traits;
            } else {
                if (way == CUT) out.cut.push_back(cell);
                if (empty && !std::all_of(cell.from, cell.to, is_blank)) empty = 0;
            }
        }
        // A row of empty cells is no row. In a file of one column it is a missing value, unless it comes last.
        if (empty && (ways.size() > 1 || cell.from != cell.to || (at_end() && cell.to == stop_))) return false;
        while (more) {
            stop_ = next_stop(at_);
            if (!(trailing || runs_) || !find_cell(cell, more) || cell.from != stop_) return false;
        }
        // Trailing delimiters and runs of blanks make whole rows hold more delimiters than they need.
        const size_t needed = quoted_lines_ * (ways.size() - 1);
        if (quoted_lines_ && (SIMPLE && !trailing ? quoted_delimiters_ == needed : quoted_delimiters_ >= needed)) {
            out.suspects.push_back({static_cast<size_t>(start - data_), static_cast<size_t>(at_ - data_), line_});
        }
        out.lines[out.rows++] = line_;
        line_ += 1 + quoted_lines_;
        out.line_count += 1 + quoted_lines_;
        return true;
    }

  private:
    // The next line end or delimiter that does not overlap the delimiter before.
    ALWAYS_INLINE const char* next_stop(const char* from) {
        for (;;) {
            const char* const stop = stops_.next();
            if (SIMPLE || stop == end_) return stop;
            const std::string_view rest(stop, end_ - stop);
            const bool delimits = runs_ || rest.substr(0, grammar_.delimiter.size()) == grammar_.delimiter;
            if (stop >= from && (delimits || is_line_end(*stop))) return stop;
        }
    }

    // A short cut through a run of bare numbers that does not end the row. Its state stays in registers.
    ALWAYS_INLINE void read_numbers(std::string_view ways, size_t& column, const NumberReader& reader,
                                    double*& number, uint32_t* traits, uint32_t& empty) {
        Finder stops = stops_;
        const char *at = at_, *stop = stop_;
        for (; column + 1 < ways.size() && ways[column] == POINT_NUMBER && stop != end_ && *stop == delimiter_; ++column) {
            const uint32_t seen = reader.read(data_, at, stop, *number);
            if (seen == DECLINED) break;
            traits[column] |= seen & ~EMPTY;
            empty &= seen;
            ++number;
            at = stop + 1;
            stop = stops.next();
        }
        stops_ = stops;
        at_ = at;
        stop_ = stop;
    }

    // Finds the cell at `at_`, whose first stop is `stop_`, and moves past it. `more` says if the row goes on.
    ALWAYS_INLINE bool find_cell(Cell& cell, bool& more) {
        if (!SIMPLE) {
            while (runs_ && stop_ == at_ && at_ != end_ && is_blank(*at_)) stop_ = next_stop(++at_);
            while (at_ < stop_ && grammar_.pads(*at_)) ++at_;
        }
        cell = {at_, stop_, false};
        if (at_ < stop_ && EXPECT(*at_ == quote_, false)) {
            if (!find_quoted(cell)) return false;
        } else if (!SIMPLE) {
            while (cell.from < cell.to && grammar_.pads(cell.to[-1])) --cell.to;
        }
        more = stop_ != end_ && (SIMPLE ? *stop_ == delimiter_ : !is_line_end(*stop_));
        if (more) {
            at_ = stop_ + (SIMPLE ? 1 : grammar_.delimiter.size());
        } else {
            at_ = is_crlf(stop_) ? stops_.next() + 1 : stop_ + (stop_ != end_);
        }
        return true;
    }

    ALWAYS_INLINE bool find_quoted(Cell& cell) {
        const char* const close = grammar_.find_close(at_, end_, cell.escaped);
        if (close == end_) return false;
        for (; stop_ < close; stop_ = next_stop(stop_ + 1)) {
            if (!is_line_end(*stop_)) {
                ++quoted_delimiters_;
            } else if (!is_crlf(stop_)) {
                ++quoted_lines_;
            }
        }
        cell.from = at_ + 1;
        cell.to = close;
        return std::all_of(close + 1, stop_, is_blank);
    }

    bool is_crlf(const char* at) const { return end_ - at > 1 && at[0] == '\r' && at[1] == '\n'; }

    const char *const data_, *const end_, *at_, *stop_ = nullptr;
    const Grammar& grammar_;
    const char delimiter_, quote_;
    const bool runs_;
    Finder stops_;
    size_t line_ = 1, quoted_lines_ = 0, quoted_delimiters_ = 0;
};

struct Request {
    std::string_view data;
    // The start and stop of each part, whose rows are counted in `counts`.
    const int64_t* parts;
    int64_t* counts;
    size_t part_count;
    Grammar grammar;
    std::string_view ways;
    bool trailing;
    // Whether to stop when the output is full, and not to decline.
    bool sample;
    NumberReader readers[2];
};

template <bool SIMPLE>
bool read_rows(const Request& request, Output& out) {
    const char* const data = request.data.data();
    double* number = out.grid;
    for (size_t part = 0; part < request.part_count; ++part) {
        RowReader<SIMPLE> reader(data, data + request.parts[2 * part], data + request.parts[2 * part + 1],
                                 request.grammar);
        const size_t before = out.rows;
        while (!reader.at_end()) {
            if (out.rows == out.capacity) return request.sample;
            if (!reader.read_row(request.ways, request.trailing, request.readers, number, out)) return false;
        }
        request.counts[part] = out.rows - before;
    }
    return true;
}

template <typename Reader>
bool read_grids_with(const Request& request, const NumberReader& numbers, Output& out) {
    Reader reader(request.data, request.grammar.delimiter[0], numbers, request.ways.size(), out.traits);
    size_t rows = 0;
    for (size_t part = 0; part < request.part_count; ++part) {
        const size_t count = reader.read(request.parts[2 * part], request.parts[2 * part + 1],
                                         out.grid + rows * request.ways.size(), out.capacity - rows);
        if (!count) return false;
        request.counts[part] = count;
        for (size_t line = 1; line <= count; ++line) out.lines[rows++] = line;
    }
    out.rows = out.line_count = rows;
    return true;
}

// Rows of nothing but numbers, eight cells at a time. On false, `read_rows` may yet take them.
bool read_grids(const Request& request, [[maybe_unused]] Output& out) {
    const uint8_t way = request.ways[0];
    if (way != POINT_NUMBER && way != COMMA_NUMBER) return false;
    if (request.ways.find_first_not_of(way) != request.ways.npos || request.trailing) return false;
    const NumberReader& numbers = request.readers[way - POINT_NUMBER];
    if (numbers.has_missing_numbers() || request.data.size() >= INT32_MAX) return false;
#if defined(X86_64)
    if (Avx512::is_supported()) return read_grids_with<GridReader<Avx512>>(request, numbers, out);
    if (Avx2::is_supported()) return read_grids_with<GridReader<Avx2>>(request, numbers, out);
#endif
    return false;
}

bool read_any(const Request& request, Output& out) {
    const Grammar& grammar = request.grammar;
    const bool one_byte = grammar.delimiter.size() == 1;
    if (one_byte && read_grids(request, out)) return true;
    std::fill_n(out.traits, request.ways.size(), 0);
    const bool simple = one_byte && !grammar.runs() && grammar.padding.empty();
    return simple ? read_rows<true>(request, out) : read_rows<false>(request, out);
}

// Copies the cut cells, which lie row after row, column after column.
void gather(const Output& out, size_t columns, const Grammar& grammar, char* values, int64_t* offsets) {
    char* to = values;
    *offsets++ = 0;
    for (size_t column = 0; column < columns; ++column) {
        for (size_t row = 0; row < out.rows; ++row) {
            const Cell& cell = out.cut[row * columns + column];
            if (!cell.escaped) to = std::copy(cell.from, cell.to, to);
            for (const char* at = cell.from; cell.escaped && at < cell.to; ++at) {
                if (grammar.is_escape(at, cell.to)) ++at;
                *to++ = *at;
            }
            *offsets++ = to - values;
        }
    }
}

// For "O&": a tuple of delimiter, padding, quote and escape, which must outlive the call.
int to_grammar(PyObject* tuple, void* place) {
    const char* bytes[4];
    Py_ssize_t sizes[4];
    if (!PyArg_ParseTuple(tuple, "y#y#y#y#", bytes, sizes, bytes + 1, sizes + 1, bytes + 2, sizes + 2, bytes + 3,
                          sizes + 3)) {
        return 0;
    }
    if (!sizes[0] || sizes[2] > 1 || sizes[3] != sizes[2]) {
        refuse("a grammar needs a delimiter, and one byte each of quote and escape, or neither");
        return 0;
    }
    const auto view = [&](int i) { return std::string_view(bytes[i], sizes[i]); };
    *static_cast<Grammar*>(place) = {view(0), view(1), view(2), view(3)};
    return 1;
}

// The parts must lie in order inside the data, so that their cells together are no larger than it.
bool are_parts(const Buffer& parts, size_t size) {
    const int64_t *first = parts.data<int64_t>(), *last = first + parts.count<int64_t>();
    return first != last && *first >= 0 && std::is_sorted(first, last) && static_cast<size_t>(last[-1]) <= size;
}

template <typename T>
PyObject* as_bytes(const std::vector<T>& items) {
    return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(items.data()), items.size() * sizeof(T));
}

PyObject* py_split_rows(PyObject*, PyObject* arguments) try {
    Buffer data, parts, ways, words, numbers, counts, lines, grid, traits, values, offsets;
    Grammar grammar;
    int trailing, sample;
    if (!PyArg_ParseTuple(arguments, "y*y*O&y*ppy*y*w*w*w*w*w*w*", data.slot(), parts.slot(), to_grammar, &grammar,
                          ways.slot(), &trailing, &sample, words.slot(), numbers.slot(), counts.slot(), lines.slot(),
                          grid.slot(), traits.slot(), values.slot(), offsets.slot())) {
        return nullptr;
    }
    const auto count = [&](Way way) -> size_t { return std::count(ways.data(), ways.data() + ways.len, way); };
    const size_t capacity = lines.count<int64_t>(), cut = count(CUT);
    const bool typed = parts.holds<int64_t>() && counts.holds<int64_t>() && lines.holds<int64_t>() &&
                       grid.holds<double>() && traits.holds<uint32_t>() && offsets.holds<int64_t>();
    if (!typed || !ways.len || !are_parts(parts, data.len) || parts.len != 2 * counts.len ||
        traits.count<uint32_t>() != ways.count() || (cut && values.len < data.len) ||
        grid.count<double>() != capacity * (count(POINT_NUMBER) + count(COMMA_NUMBER)) ||
        offsets.count<int64_t>() != capacity * cut + 1) {
        return refuse("the arrays do not fit the data and its columns");
    }
    const Request request{data.bytes(), parts.data<int64_t>(), counts.data<int64_t>(), counts.count<int64_t>(),
                          grammar, ways.bytes(), trailing != 0, sample != 0,
                          {{'.', words.bytes(), numbers.bytes()}, {',', words.bytes(), numbers.bytes()}}};
    Output out{grid.data<double>(), traits.data<uint32_t>(), lines.data<int64_t>(), capacity};
    bool taken;
    {
        const WithoutGil unlocked;
        out.cut.reserve(capacity * cut);
        taken = read_any(request, out);
        if (taken) gather(out, cut, grammar, values.data<char>(), offsets.data<int64_t>());
    }
    if (!taken) Py_RETURN_NONE;
    return Py_BuildValue("nnN", static_cast<Py_ssize_t>(out.rows), static_cast<Py_ssize_t>(out.line_count),
                         as_bytes(out.suspects));
} catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
}

PyObject* py_find_quoted(PyObject*, PyObject* arguments) try {
    Buffer buffer;
    Grammar grammar;
    if (!PyArg_ParseTuple(arguments, "y*O&", buffer.slot(), to_grammar, &grammar)) return nullptr;
    std::vector<int64_t> places;
    if (!grammar.quote.empty()) {
        const WithoutGil unlocked;
        const char *const data = buffer.data<char>(), *const end = data + buffer.len;
        const char quote = grammar.quote[0], escape = grammar.escape[0];
        Finder marks(data, end, quote, escape, quote, escape);
        for (const char* at = marks.next(); at != end; at = marks.next()) {
            const bool inside = places.size() % 2;
            if (inside && grammar.is_escape(at, end)) {
                marks.next();
            } else if (*at == quote && (inside || grammar.starts_cell(std::string_view(data, at - data)))) {
                places.push_back(at - data);
            }
        }
    }
    return as_bytes(places);
} catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
}

// LF, CRLF and CR each count once.
size_t count_line_ends(const char* at, size_t size) {
    const auto ends_line = [](const char* c) { return (c[0] == '\n') | ((c[0] == '\r') & (c[1] != '\n')); };
    size_t total = 0;
    // Counting in a byte, over runs too short to overflow it, is what compilers turn into vector code.
    for (; size > 192; at += 192, size -= 192) {
        uint8_t count = 0;
        for (int i = 0; i < 192; ++i) count += ends_line(at + i);
        total += count;
    }
    for (; size > 1; ++at, --size) total += ends_line(at);
    return total + (size && is_line_end(*at));
}

const uint8_t* skip_ascii(const uint8_t* at, const uint8_t* end) {
    for (; end - at >= 256; at += 256) {
        uint8_t bits = 0;
        for (int i = 0; i < 256; ++i) bits |= at[i];
        if (bits >= 0x80) break;
    }
    while (at < end && *at < 0x80) ++at;
    return at;
}

bool is_utf8(const uint8_t* at, const uint8_t* end) {
    while (at < end) {
        if (uint64_t word; end - at >= 8) {
            std::memcpy(&word, at, 8);
            word &= EACH_BYTE * 0x80;
            at += word ? trailing_zeros(word) / 8 : 8;
            if (!word) continue;
        }
        const uint8_t lead = *at++;
        if (lead < 0x80) continue;
        const int following = lead < 0xE0 ? 1 : lead < 0xF0 ? 2 : 3;
        if (lead < 0xC2 || lead > 0xF4 || end - at < following) return false;
        // These bounds leave out overlong forms, surrogates and what lies past U+10FFFF.
        const uint8_t least = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
        const uint8_t most = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
        if (*at < least || *at > most) return false;
        for (int i = 0; i < following; ++i) {
            if ((*at++ & 0xC0) != 0x80) return false;
        }
    }
    return true;
}

// Runs `scan` over an argument's bytes. Taking the GIL back can cost more than scanning a few of them.
template <typename Scan>
PyObject* scanned(PyObject* argument, Scan scan) {
    Buffer data;
    if (PyObject_GetBuffer(argument, data.slot(), PyBUF_SIMPLE) < 0) return nullptr;
    PyThreadState* const thread = data.len > (1 << 16) ? PyEval_SaveThread() : nullptr;
    const size_t result = vectorised([&](auto) -> size_t { return scan(data.data(), data.data() + data.len); });
    if (thread) PyEval_RestoreThread(thread);
    return PyLong_FromSize_t(result);
}

PyObject* py_count_line_ends(PyObject*, PyObject* data) {
    return scanned(data, [](auto at, auto end) { return count_line_ends(reinterpret_cast<char*>(at), end - at); });
}

PyObject* py_count_ascii(PyObject*, PyObject* data) {
    return scanned(data, [](auto at, auto end) { return skip_ascii(at, end) - at; });
}

PyObject* py_is_utf8(PyObject*, PyObject* data) {
    return scanned(data, [](auto at, auto end) { return is_utf8(skip_ascii(at, end), end); });
}

PyObject* py_unfilled_bytearray(PyObject*, PyObject* argument) {
    const Py_ssize_t size = PyLong_AsSsize_t(argument);
    return PyErr_Occurred() ? nullptr : PyByteArray_FromStringAndSize(nullptr, size);
}

PyMethodDef methods[] = {
    {"split_rows", py_split_rows, METH_VARARGS, "Fill the arrays. The rows, lines and suspects, or None."},
    {"find_quoted", py_find_quoted, METH_VARARGS, "Where quotes open and close cells, as packed int64."},
    {"count_line_ends", py_count_line_ends, METH_O, "The number of LF, CRLF and CR."},
    {"count_ascii", py_count_ascii, METH_O, "How many bytes come before the first that is not ASCII."},
    {"is_utf8", py_is_utf8, METH_O, "1 if Python would decode the bytes as UTF-8, else 0."},
    {"unfilled_bytearray", py_unfilled_bytearray, METH_O, "A bytearray that has not been set to zeros."},
    {nullptr, nullptr, 0, nullptr},
};

Exported exported(methods);

}  // namespace
