// A hash table of row numbers, by which rows are found from their keys. keys.py is the only caller.

#include "module.hpp"

#include <algorithm>
#include <cstring>

namespace {

using namespace h5pack;

constexpr uint32_t EMPTY = UINT32_MAX;
// Keys are handled in groups, so that the waits for their places in memory overlap.
constexpr size_t GROUP = 32;

// Strings between offsets or, if there are no offsets, integers of eight bytes.
class Keys {
public:
    Buffer values, offsets;

    bool valid() const {
        if (!offsets.len) return values.holds<int64_t>();
        const int64_t* edges = offsets.data<int64_t>();
        return offsets.holds<int64_t>() && edges[0] >= 0 && edges[size()] <= values.len &&
               std::is_sorted(edges, edges + size() + 1);
    }
    size_t size() const { return offsets.len ? offsets.count<int64_t>() - 1 : values.count<int64_t>(); }
    std::string_view operator[](size_t row) const {
        if (!offsets.len) return {values.data<char>() + 8 * row, 8};
        const int64_t* edges = offsets.data<int64_t>() + row;
        return {values.data<char>() + edges[0], static_cast<size_t>(edges[1] - edges[0])};
    }
    bool missing(size_t row) const {
        return offsets.len ? (*this)[row].empty() : values.data<int64_t>()[row] == INT64_MIN;
    }
    void prefetch(size_t row) const { __builtin_prefetch((offsets.len ? offsets : values).data<int64_t>() + row); }
};

uint64_t hash(std::string_view key) {
    uint64_t state = key.size();
    for (size_t at = 0; at < key.size(); at += 8) {
        uint64_t word = 0;
        std::memcpy(&word, key.data() + at, std::min<size_t>(8, key.size() - at));
        state = (state ^ word) * 0x9E3779B97F4A7C15;
        state = (state ^ state >> 32) * 0xBF58476D1CE4E5B9;
        state ^= state >> 29;
    }
    return state;
}

// Calls found(row, slot) for each of the `wanted` keys that is not missing. The slot holds the row of the
// equal one among `keys`, or else is the empty one where that would go.
template <typename Found>
void search(const Buffer& table, const Keys& keys, const Keys& wanted, Found found) {
    uint32_t* slots = table.data<uint32_t>();
    const size_t mask = table.count<uint32_t>() - 1;
    for (size_t first = 0; first < wanted.size(); first += GROUP) {
        const size_t count = std::min(GROUP, wanted.size() - first);
        size_t starts[GROUP];
        for (size_t i = 0; i < count; ++i) __builtin_prefetch(slots + (starts[i] = hash(wanted[first + i]) & mask));
        for (size_t i = 0; i < count; ++i) {
            if (slots[starts[i]] < keys.size()) keys.prefetch(slots[starts[i]]);
        }
        for (size_t i = 0; i < count; ++i) {
            if (wanted.missing(first + i)) continue;
            size_t at = starts[i];
            for (size_t left = mask; left && slots[at] < keys.size() && keys[slots[at]] != wanted[first + i]; --left) {
                at = (at + 1) & mask;
            }
            found(first + i, slots[at]);
        }
    }
}

bool fits(const Buffer& table, const Keys& keys) {
    const size_t slots = table.count<uint32_t>();
    return table.holds<uint32_t>() && !(slots & (slots - 1)) && keys.size() < std::min<size_t>(slots, EMPTY);
}

PyObject* py_index_keys(PyObject*, PyObject* arguments) {
    Buffer table;
    Keys keys;
    if (!PyArg_ParseTuple(arguments, "w*y*y*", table.slot(), keys.values.slot(), keys.offsets.slot())) return nullptr;
    if (!keys.valid() || !fits(table, keys)) return refuse("the table must have a power of two slots, and room");
    long long repeated = -1;
    {
        const WithoutGil released;
        std::fill_n(table.data<uint32_t>(), table.count<uint32_t>(), EMPTY);
        search(table, keys, keys, [&](size_t row, uint32_t& slot) {
            if (slot == EMPTY) slot = static_cast<uint32_t>(row);
            else if (repeated < 0) repeated = static_cast<long long>(row);
        });
    }
    return PyLong_FromLongLong(repeated);
}

PyObject* py_find_keys(PyObject*, PyObject* arguments) {
    Buffer rows, table;
    Keys keys, wanted;
    if (!PyArg_ParseTuple(arguments, "w*y*y*y*y*y*", rows.slot(), table.slot(), keys.values.slot(),
                          keys.offsets.slot(), wanted.values.slot(), wanted.offsets.slot())) {
        return nullptr;
    }
    // The keys of the table were checked when it was made, and are too many to check for every block.
    if (!wanted.valid() || !fits(table, keys) || !rows.holds<int64_t>() || rows.count<int64_t>() != wanted.size()) {
        return refuse("there must be an int64 for each wanted key, and the table of index_keys");
    }
    {
        const WithoutGil released;
        std::fill_n(rows.data<int64_t>(), wanted.size(), -1);
        search(table, keys, wanted, [&](size_t row, uint32_t slot) {
            if (slot != EMPTY) rows.data<int64_t>()[row] = slot;
        });
    }
    Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"index_keys", py_index_keys, METH_VARARGS, "Fill the table, and return the first row that repeats a key, or -1."},
    {"find_keys", py_find_keys, METH_VARARGS, "Find the row of each wanted key, or -1."},
    {nullptr, nullptr, 0, nullptr},
};

Exported exported(methods);

}  // namespace
