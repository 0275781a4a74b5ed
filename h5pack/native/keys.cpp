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
    void prefetch_edges(size_t row) const {
        if (offsets.len) prefetch(offsets.data<int64_t>() + row);
    }
};

uint64_t hash(std::string_view key) {
    uint64_t state = key.size();
    const auto mix = [&](uint64_t word) {
        state = (state ^ word) * 0x9E3779B97F4A7C15;
        state = (state ^ state >> 32) * 0xBF58476D1CE4E5B9;
        state ^= state >> 29;
    };
    uint64_t word = 0;
    if (key.size() < 8) {
        for (const char byte : key) word = word << 8 | static_cast<uint8_t>(byte);
        mix(word);
    }
    for (size_t at = 0; key.size() >= 8 && at < key.size(); at += 8) {
        std::memcpy(&word, key.data() + std::min(at, key.size() - 8), 8);  // the last word overlaps
        mix(word);
    }
    return state;
}

// Open addressing. A slot has a row number in its low bits, and in the rest more bits of that key's hash,
// which spare nearly all looks at other keys.
class Table {
public:
    explicit Table(const Buffer& slots) : slots_(slots.data<uint32_t>()), mask_(slots.count<uint32_t>() - 1) {}

    size_t row(uint32_t slot) const { return slot & mask_; }

    // Calls found(row, slot, entry) for each of the `wanted` keys that is not missing. The slot is that of the
    // equal one among `keys`, or else the empty one that `entry` would fill.
    template <typename Found>
    void search(const Keys& keys, const Keys& wanted, Found found) const {
        for (size_t first = 0; first < wanted.size(); first += GROUP) {
            const size_t count = std::min(GROUP, wanted.size() - first);
            size_t places[GROUP];
            uint32_t tags[GROUP];
            for (size_t i = 0; i < count; ++i) {
                const uint64_t own = hash(wanted[first + i]);
                tags[i] = (own >> 32) & ~mask_;
                prefetch(slots_ + (places[i] = own & mask_));
            }
            for (size_t i = 0; i < count; ++i) {
                places[i] = next_alike(places[i], tags[i]);
                if (slots_[places[i]] != EMPTY) keys.prefetch_edges(row(slots_[places[i]]));
            }
            for (size_t i = 0; i < count; ++i) {
                if (slots_[places[i]] != EMPTY) prefetch(keys[row(slots_[places[i]])].data());
            }
            for (size_t i = 0; i < count; ++i) {
                if (wanted.missing(first + i)) continue;
                size_t at = places[i];
                while (slots_[at] != EMPTY && keys[row(slots_[at])] != wanted[first + i]) {
                    at = next_alike((at + 1) & mask_, tags[i]);
                }
                found(first + i, slots_[at], tags[i] | static_cast<uint32_t>(first + i));
            }
        }
    }

private:
    // From `at` on, the first slot that is empty or has this tag.
    size_t next_alike(size_t at, uint32_t tag) const {
        while (slots_[at] != EMPTY && (slots_[at] & ~mask_) != tag) at = (at + 1) & mask_;
        return at;
    }

    uint32_t* const slots_;
    const size_t mask_;
};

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
        Table(table).search(keys, keys, [&](size_t row, uint32_t& slot, uint32_t entry) {
            if (slot == EMPTY) slot = entry;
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
        const Table slots(table);
        slots.search(keys, wanted, [&](size_t row, uint32_t slot, uint32_t) {
            if (slot != EMPTY) rows.data<int64_t>()[row] = slots.row(slot);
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
