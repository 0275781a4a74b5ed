// Kernels that turn positions in an epoch into rows. order.py has their plain twins.

#include "module.hpp"
#include "threads.hpp"

#include <algorithm>

namespace h5pack {
namespace {

constexpr size_t ROUNDS = 6;
// How many values ahead memory is asked for.
constexpr size_t AHEAD = 48;
// Taking the GIL back can cost more than the work on fewer values.
constexpr size_t FEW = 1 << 14;
// Searches are shared between threads in groups of this many, which stay in the CPU's cache between passes.
constexpr size_t SEARCH_GROUP = 2048;

template <typename T>
struct Span {
    explicit Span(const Buffer& buffer) : at(buffer.data<T>()), size(buffer.count<T>()) {}
    Span(T* at, size_t size) : at(at), size(size) {}
    Span part(size_t first, size_t most) const { return Span(at + first, std::min(most, size - first)); }
    T& operator[](size_t index) const { return at[index]; }
    T* const at;
    const size_t size;
};

// Does the work on this many values, which gives false if one of them is out of range.
template <typename Work>
PyObject* run(size_t count, Work work) {
    const auto unlocked = [&] {
        const WithoutGil released;
        return work();
    };
    try {
        if (!(count < FEW ? work() : unlocked())) return refuse("a value is out of range");
    } catch (const std::bad_alloc&) {
        return PyErr_NoMemory();
    }
    Py_RETURN_NONE;
}

bool hash_words(Span<uint64_t> words, uint64_t state) {
    for (size_t index = 0; index < words.size; ++index) {
        uint64_t word = words[index] * 0x9E3779B97F4A7C15 + state;
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9;
        word = (word ^ word >> 27) * 0x94D049BB133111EB;
        words[index] = word ^ word >> 31;
    }
    return true;
}

// The rounds of one cell depend on each other, so a group of cells goes through each round together.
template <size_t GROUP>
void mix(uint64_t* cells, const uint32_t* tables, uint32_t side) {
    uint32_t left[GROUP], right[GROUP];
    for (size_t n = 0; n < GROUP; ++n) {
        if (n && cells[n] == cells[n - 1] + 1 && right[n - 1] + 1 < side) {  // which saves a division
            left[n] = left[n - 1], right[n] = right[n - 1] + 1;
        } else {
            left[n] = cells[n] / side, right[n] = cells[n] % side;
        }
    }
    const auto round = [side](uint32_t* changed, const uint32_t* keys, const uint32_t* table) {
        for (size_t n = 0; n < GROUP; ++n) {
            const uint32_t sum = changed[n] + table[keys[n]];
            changed[n] = std::min(sum, sum - side);
        }
    };
    for (size_t number = 0; number < ROUNDS; number += 2) {
        round(left, right, tables + number * side);
        round(right, left, tables + (number + 1) * side);
    }
    for (size_t n = 0; n < GROUP; ++n) cells[n] = uint64_t{left[n]} * side + right[n];
}

// Every entry of the tables must be below their length.
bool permute(Span<uint64_t> cells, Span<const uint32_t> tables, uint64_t size) {
    constexpr size_t GROUP = 64;
    const uint32_t side = tables.size / ROUNDS;
    if (std::any_of(cells.at, cells.at + cells.size, [&](auto cell) { return cell >= size; })) return false;
    const size_t grouped = cells.size - cells.size % GROUP;
    for (size_t index = 0; index < grouped; index += GROUP) mix<GROUP>(&cells[index], tables.at, side);
    for (size_t index = 0; index < cells.size; ++index) {
        if (index >= grouped) mix<1>(&cells[index], tables.at, side);
        while (cells[index] >= size) mix<1>(&cells[index], tables.at, side);
    }
    return true;
}

// guide[cell] is how many of the ends are at most cell << shift.
bool fill_guide(Span<uint32_t> guide, Span<const uint64_t> ends, unsigned shift) {
    std::fill(guide.at, guide.at + guide.size, 0);
    const uint64_t short_of_a_cell = (uint64_t{1} << shift) - 1;
    for (size_t index = 0; index < ends.size; ++index) {
        const uint64_t cell = (ends[index] + short_of_a_cell) >> shift;
        if (cell < guide.size) guide[cell] = index + 1;
    }
    uint32_t passed = 0;
    for (size_t cell = 0; cell < guide.size; ++cell) guide[cell] = passed = std::max(passed, guide[cell]);
    return true;
}

bool find_pieces(Span<uint64_t> pieces, Span<const uint64_t> values, Span<const uint64_t> ends,
                 Span<const uint32_t> guide, unsigned shift) {
    for (size_t index = 0; index < values.size; ++index) {
        if (index + AHEAD < values.size && values[index + AHEAD] >> shift < guide.size) {
            prefetch(&guide[values[index + AHEAD] >> shift]);
        }
        if (values[index] >= ends[ends.size - 1] || values[index] >> shift >= guide.size) return false;
        pieces[index] = std::min<uint64_t>(guide[values[index] >> shift], ends.size - 1);
    }
    for (size_t index = 0; index < values.size; ++index) {
        if (index + AHEAD < values.size) prefetch(&ends[pieces[index + AHEAD]]);
        uint64_t piece = pieces[index];
        // These steps have no branch to mispredict, and nearly always arrive.
        for (int step = 0; step < 3; ++step) piece += ends[piece] <= values[index];
        while (ends[piece] <= values[index]) ++piece;
        pieces[index] = piece;
    }
    return true;
}

PyObject* py_hash_words(PyObject*, PyObject* arguments) {
    Buffer words;
    unsigned long long state;
    if (!PyArg_ParseTuple(arguments, "w*K", words.slot(), &state)) return nullptr;
    if (!words.holds<uint64_t>()) return refuse("words must be uint64");
    return run(words.len / 8, [&] { return hash_words(Span<uint64_t>(words), state); });
}

PyObject* py_permute(PyObject*, PyObject* arguments) {
    Buffer cells, tables;
    unsigned long long size;
    if (!PyArg_ParseTuple(arguments, "w*y*K", cells.slot(), tables.slot(), &size)) return nullptr;
    const uint64_t side = tables.len / sizeof(uint32_t) / ROUNDS;
    if (!cells.holds<uint64_t>() || !tables.holds<uint32_t>() || side >> 31 || side * side < size) {
        return refuse("cells must be int64, and tables six rows of uint32 whose square covers the size");
    }
    return run(cells.len / 8, [&] { return permute(Span<uint64_t>(cells), Span<const uint32_t>(tables), size); });
}

PyObject* py_fill_guide(PyObject*, PyObject* arguments) {
    Buffer guide, ends;
    unsigned shift;
    if (!PyArg_ParseTuple(arguments, "w*y*I", guide.slot(), ends.slot(), &shift)) return nullptr;
    if (!guide.holds<uint32_t>() || !ends.holds<uint64_t>() || shift > 63) {
        return refuse("the guide must be uint32, and the ends int64");
    }
    return run(ends.len / 8, [&] { return fill_guide(Span<uint32_t>(guide), Span<const uint64_t>(ends), shift); });
}

PyObject* py_find_pieces(PyObject*, PyObject* arguments) {
    Buffer pieces, values, ends, guide;
    unsigned shift, threads;
    if (!PyArg_ParseTuple(arguments, "w*y*y*y*II", pieces.slot(), values.slot(), ends.slot(), guide.slot(), &shift,
                          &threads)) {
        return nullptr;
    }
    if (!pieces.holds<uint64_t>() || !values.holds<uint64_t>() || pieces.len != values.len ||
        !ends.holds<uint64_t>() || !ends.len || !guide.holds<uint32_t>() || shift > 63) {
        return refuse("the guide must be uint32, and the rest int64, with a piece for each value");
    }
    const size_t count = values.count<uint64_t>();
    return run(count, [&] {
        std::atomic<bool> inside{true};
        share((count + SEARCH_GROUP - 1) / SEARCH_GROUP, count < FEW ? 1 : threads, [&](Items& groups) {
            for (size_t group; groups.take(group);) {
                const size_t first = group * SEARCH_GROUP;
                if (!find_pieces(Span<uint64_t>(pieces).part(first, SEARCH_GROUP),
                                 Span<const uint64_t>(values).part(first, SEARCH_GROUP), Span<const uint64_t>(ends),
                                 Span<const uint32_t>(guide), shift)) {
                    inside = false;
                }
            }
        });
        return inside.load();
    });
}

PyMethodDef methods[] = {
    {"hash_words", py_hash_words, METH_VARARGS, "Replace each word by its SplitMix64 hash."},
    {"permute", py_permute, METH_VARARGS, "Send each cell through a Feistel network until it is below the size."},
    {"fill_guide", py_fill_guide, METH_VARARGS, "Fill the table from which find_pieces starts its searches."},
    {"find_pieces", py_find_pieces, METH_VARARGS, "Count the ends that are at most each value."},
    {nullptr, nullptr, 0, nullptr},
};

Exported exported(methods);

}  // namespace
}  // namespace h5pack
