// Columns of cells that are already apart, to numbers, times and codes, outside the GIL.
// formats/csv/kernels.py is the only caller, and formats/csv/cells.py is the definition.
//
// Each function returns False or None for what is not plain, and Python then reads the column.

#include <charconv>
#include <unordered_map>

#include "module.hpp"
#include "number.hpp"

namespace {

using namespace h5pack;

// Mark bits of times.
constexpr uint32_t ZONED = 1 << 10, UNZONED = 1 << 11, SECONDS = 1 << 27, MICROSECONDS = 1 << 28,
                   NANOSECONDS = 1 << 29;

// Cell i is values[offsets[i]:offsets[i + 1]].
struct Cells {
    Buffer values, offsets;

    size_t size() const { return offsets.count<int64_t>() - 1; }

    std::string_view operator[](size_t i) const {
        const int64_t* const edges = offsets.data<int64_t>() + i;
        return {values.data<char>() + edges[0], static_cast<size_t>(edges[1] - edges[0])};
    }

    // Whether the cells lie inside `values`, and `out` has one 8-byte item for each.
    bool fit(const Buffer& out) const {
        if (!offsets.holds<int64_t>() || !out.holds<int64_t>() || offsets.len != out.len + 8) return false;
        const int64_t *first = offsets.data<int64_t>(), *last = first + size();
        return *first >= 0 && std::is_sorted(first, last + 1) && *last <= values.len;
    }
};

constexpr const char* MISFIT = "the offsets must rise within the values, and be one more than the results";

bool read_numbers(const Cells& cells, const NumberReader& reader, double* out, uint32_t* traits, size_t width) {
    const size_t rows = cells.size() / width;
    for (size_t column = 0, i = 0; column < width; ++column) {
        for (size_t row = 0; row < rows; ++row, ++i) {
            const std::string_view cell = cells[i];
            const uint32_t seen = reader.read(cells.values.data<char>(), cell.data(), cell.data() + cell.size(), out[i]);
            if (seen == DECLINED) return false;
            traits[column] |= seen & ~EMPTY;
        }
    }
    return true;
}

template <typename Integer>
bool read_integers(const Cells& cells, Integer* out) {
    for (size_t i = 0; i < cells.size(); ++i) {
        const std::string_view cell = cells[i];
        const auto [stop, error] = std::from_chars(cell.data(), cell.data() + cell.size(), out[i]);
        if (error != std::errc() || stop != cell.data() + cell.size()) return false;
        if (cell.size() > 1 && cell[cell[0] == '-'] == '0') return false;
    }
    return true;
}

// Reads 2024-01-31, then perhaps T10:15, :00, .25 and Z or +01:00.
class TimeReader {
  public:
    explicit TimeReader(std::string_view cell) : at_(cell.data()), end_(at_ + cell.size()) {}

    int64_t days = 0, seconds = 0, nanoseconds = 0;

    // The cell's traits. `seconds` count from midnight of `days`, in UTC.
    uint32_t read() {
        if (!read_date()) return DECLINED;
        if (at_ == end_) return UNZONED;
        int hour, minute, second = 0;
        if (!(take('T') || take(' ')) || !two(hour, 23) || !take(':') || !two(minute, 59)) return DECLINED;
        uint32_t traits = SECONDS;
        if (take(':')) {
            if (!two(second, 59)) return DECLINED;
            if (take('.')) {
                int places = 0;
                for (; places < 9 && at_ < end_ && is_digit(*at_); ++places) nanoseconds = nanoseconds * 10 + *at_++ - '0';
                if (!places) return DECLINED;
                nanoseconds *= static_cast<int64_t>(POWERS[9 - places]);
                traits |= places > 6 ? NANOSECONDS : MICROSECONDS;
            }
        }
        seconds = (hour * 60 + minute) * 60 + second;
        if (at_ == end_) return traits | UNZONED;
        return read_zone() && at_ == end_ ? traits | ZONED : DECLINED;
    }

  private:
    bool take(char c) {
        if (at_ == end_ || *at_ != c) return false;
        ++at_;
        return true;
    }

    bool two(int& value, int most) {
        if (end_ - at_ < 2 || !is_digit(at_[0]) || !is_digit(at_[1])) return false;
        value = (at_[0] - '0') * 10 + at_[1] - '0';
        at_ += 2;
        return value <= most;
    }

    bool read_date() {
        static constexpr int BEFORE[] = {0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365};
        int century, year, month, day;
        if (!two(century, 99) || !two(year, 99) || !take('-') || !two(month, 12) || !take('-') || !two(day, 31)) {
            return false;
        }
        const bool leap = (year ? year : century) % 4 == 0;
        const int past = century * 100 + year - 1;
        if (past < 0 || !month || !day || day > BEFORE[month] - BEFORE[month - 1] + (leap && month == 2)) return false;
        constexpr int EPOCH = 719163;  // 1970-01-01, where 0001-01-01 is day 1
        days = past * 365 + past / 4 - past / 100 + past / 400 + BEFORE[month - 1] + (leap && month > 2) + day - EPOCH;
        return true;
    }

    bool read_zone() {
        if (take('Z')) return true;
        const bool west = take('-');
        int hours, minutes = 0;
        if (!(west || take('+')) || !two(hours, 23)) return false;
        if ((take(':') || at_ != end_) && !two(minutes, 59)) return false;
        seconds += (west ? 60 : -60) * (hours * 60 + minutes);
        return true;
    }

    const char *at_, *const end_;
};

// The traits of all cells together. The values are in the finest unit that `known` has.
uint32_t read_times(const Cells& cells, const NumberReader& missing, uint32_t known, int64_t* out) {
    uint32_t traits = DECLINED;
    for (size_t i = 0; i < cells.size(); ++i) {
        if (missing.is_missing_word(cells[i])) {
            out[i] = std::numeric_limits<int64_t>::min();
            traits |= GAP;
            continue;
        }
        TimeReader time(cells[i]);
        const uint32_t seen = time.read();
        if (seen == DECLINED || seen & ~known) return DECLINED;
        traits |= seen;
        const int64_t seconds = time.days * 86400 + time.seconds;
        if (known & NANOSECONDS) {
            if (std::abs(seconds) > 9'000'000'000) return DECLINED;  // near the end of int64
            out[i] = seconds * 1'000'000'000 + time.nanoseconds;
        } else if (known & MICROSECONDS) {
            out[i] = seconds * 1'000'000 + time.nanoseconds / 1000;
        } else {
            out[i] = known & SECONDS ? seconds : time.days;
        }
    }
    return traits;
}

PyObject* py_read_numbers(PyObject*, PyObject* arguments) {
    Cells cells;
    Buffer out, traits, words, numbers;
    char mark;
    if (!PyArg_ParseTuple(arguments, "y*y*w*w*cy*y*", cells.values.slot(), cells.offsets.slot(), out.slot(),
                          traits.slot(), &mark, words.slot(), numbers.slot())) {
        return nullptr;
    }
    const size_t width = traits.count<uint32_t>();
    if (!cells.fit(out) || !traits.holds<uint32_t>() || !width || cells.size() % width) return refuse(MISFIT);
    const NumberReader reader(mark, words.bytes(), numbers.bytes());
    return PyBool_FromLong([&] {
        const WithoutGil unlocked;
        return read_numbers(cells, reader, out.data<double>(), traits.data<uint32_t>(), width);
    }());
}

PyObject* py_read_integers(PyObject*, PyObject* arguments) {
    Cells cells;
    Buffer out;
    int is_unsigned;
    if (!PyArg_ParseTuple(arguments, "y*y*w*p", cells.values.slot(), cells.offsets.slot(), out.slot(), &is_unsigned)) {
        return nullptr;
    }
    if (!cells.fit(out)) return refuse(MISFIT);
    return PyBool_FromLong([&] {
        const WithoutGil unlocked;
        return is_unsigned ? read_integers(cells, out.data<uint64_t>()) : read_integers(cells, out.data<int64_t>());
    }());
}

PyObject* py_read_times(PyObject*, PyObject* arguments) {
    Cells cells;
    Buffer out, words;
    unsigned known;
    if (!PyArg_ParseTuple(arguments, "y*y*w*Iy*", cells.values.slot(), cells.offsets.slot(), out.slot(), &known,
                          words.slot())) {
        return nullptr;
    }
    if (!cells.fit(out)) return refuse(MISFIT);
    return PyLong_FromUnsignedLong([&] {
        const WithoutGil unlocked;
        return read_times(cells, NumberReader('.', words.bytes(), {}), known, out.data<int64_t>());
    }());
}

PyObject* py_code_cells(PyObject*, PyObject* arguments) try {
    Cells cells;
    Buffer codes, firsts;
    if (!PyArg_ParseTuple(arguments, "y*y*w*w*", cells.values.slot(), cells.offsets.slot(), codes.slot(), firsts.slot())) {
        return nullptr;
    }
    if (!cells.fit(codes) || !cells.fit(firsts)) return refuse(MISFIT);
    return PyLong_FromSize_t([&] {
        const WithoutGil unlocked;
        std::unordered_map<std::string_view, int64_t> known;
        for (size_t i = 0; i < cells.size(); ++i) {
            const auto [entry, is_new] = known.try_emplace(cells[i], known.size());
            if (is_new) firsts.data<int64_t>()[entry->second] = i;
            codes.data<int64_t>()[i] = entry->second;
        }
        return known.size();
    }());
} catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
}

PyMethodDef methods[] = {
    {"read_numbers", py_read_numbers, METH_VARARGS, "Fill float64 values, and traits for each column."},
    {"read_integers", py_read_integers, METH_VARARGS, "Fill int64 or uint64 values."},
    {"read_times", py_read_times, METH_VARARGS, "Fill int64 times. Their traits, or 0 if one has others than known."},
    {"code_cells", py_code_cells, METH_VARARGS, "Fill codes, and the first cell of each. The number of codes."},
    {nullptr, nullptr, 0, nullptr},
};

Exported exported(methods);

}  // namespace
