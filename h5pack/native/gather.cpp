// Copying scattered runs of bytes end to end, with the next ones fetched meanwhile. See chunks.py.

#include "chunks.hpp"
#include "threads.hpp"

namespace {

using namespace h5pack;

// So many lines of a run are fetched ahead. The CPU follows a longer run by itself.
constexpr size_t LINES_AHEAD = 4;
constexpr size_t RUNS_AHEAD = 16;
// Runs are located this many at a time, or fewer if they make this many bytes.
constexpr size_t GROUP_RUNS = 512, GROUP_BYTES = 128 << 10;
// Starting a thread pays for checking or copying this much.
constexpr size_t THREAD_BYTES = 512 << 10;
constexpr uint64_t NOWHERE = UINT64_MAX;

// Run n is `size` bytes from `start(n)`. False if one is not within the source. `checked_bytes` is how much
// `start` is expected to read for checksums. With `targets`, run n goes to that place in `out`.
template <typename Start>
bool gather(const Buffer& source, const Start& start, size_t count, size_t size, uint8_t* out, size_t threads,
            size_t checked_bytes, const uint64_t* targets = nullptr) {
    if (size > source.count()) return false;
    const uint8_t* const data = source.data();
    const size_t last_start = source.count() - size, fetched = std::min(size, LINES_AHEAD * CACHE_LINE);
    const size_t step = std::clamp<size_t>(GROUP_BYTES / (size + checked_bytes / count), 1, GROUP_RUNS);
    std::atomic<bool> inside{true};
    threads = std::min(threads, (count * (size + CACHE_LINE) + checked_bytes) / THREAD_BYTES);
    share((count + step - 1) / step, threads, [&](Items& groups) {
        for (size_t group; groups.take(group);) {
            const size_t first = group * step, runs = std::min(step, count - first);
            uint64_t starts[GROUP_RUNS];
            size_t found = 0;
            while (inside && found < runs && (starts[found] = start(first + found)) <= last_start) ++found;
            if (found < runs) {
                inside = false;
                continue;
            }
            for (size_t n = 0; n < runs + RUNS_AHEAD; ++n) {
                if (n < runs) {
                    const uint8_t* const run = data + starts[n];
                    fetch_pages(run, size);
                    for (size_t at = CACHE_LINE; at < fetched; at += CACHE_LINE) prefetch(run + at);
                }
                if (n < RUNS_AHEAD) continue;
                const size_t run = first + n - RUNS_AHEAD;
                copy_run(out + (targets ? targets[run] : run) * size, data + starts[n - RUNS_AHEAD], size);
            }
        }
    });
    return inside;
}

// What the kernels for runs of one size have in common. `start(number, size)` locates a run. With `targets`,
// `out` has `room` for so many runs.
template <typename Start>
PyObject* gather_numbered(const Buffer& source, const Buffer& numbers, const Buffer& out, size_t threads,
                          const Start& start, size_t checked_bytes = 0, const uint64_t* targets = nullptr,
                          size_t room = 0) {
    const size_t count = numbers.count<uint64_t>(), runs = targets ? room : count;
    if (!numbers.holds<uint64_t>() || !count || !runs || !out.len || out.count() % runs) {
        return refuse("out must have a run of bytes for each int64");
    }
    if (targets && *std::max_element(targets, targets + count) >= room) return refuse("a target is outside out");
    const size_t size = out.count() / runs;
    const uint64_t* const each = numbers.data<uint64_t>();
    bool inside;
    try {
        WithoutGil released;
        const auto locate = [&](size_t n) { return start(each[n], size); };
        inside = gather(source, locate, count, size, out.data(), threads, checked_bytes, targets);
    } catch (const std::bad_alloc&) {
        return PyErr_NoMemory();
    }
    return PyBool_FromLong(inside);
}

// Uncompressed chunks, and tables about them that other threads and processes fill in at the same time.
struct PlainChunks {
    // `places` has where each chunk is that is ready, and 0 for the others. `unchecked` may be empty. If not, it
    // has the addresses, as far as known, of chunks that are ready once they have passed their checksum.
    Buffer source, places, unchecked;
    Py_ssize_t rows;

    uint64_t place(uint64_t chunk) const {
        if (chunk >= places.count<uint64_t>()) return 0;
        return load_acquire(places.data<uint64_t>() + chunk);
    }

    // The place of a chunk of this size, or 0 if it cannot be made ready. `copy` is as for fletcher32.
    uint64_t check(uint64_t chunk, uint64_t size, uint8_t* copy = nullptr) const {
        if (chunk >= unchecked.count<uint64_t>()) return 0;
        const uint64_t address = load_relaxed(unchecked.data<uint64_t>() + chunk);
        if (!address || size > source.count() || !fits(address, size + CHECKSUM_BYTES, source.count())) return 0;
        if (!passes_checksum(source.data() + address, size, copy)) return 0;
        store_release(places.data<uint64_t>() + chunk, address);
        return address;
    }
};

// For rows that are each a whole chunk, which is checked in the pass that copies it.
PyObject* take_whole_chunks(const PlainChunks& chunks, const Buffer& rows, const Buffer& out, size_t threads) {
    const size_t count = rows.count<uint64_t>(), size = out.count() / count;
    std::atomic<bool> ready{true};
    try {
        WithoutGil released;
        share(count, std::min(threads, out.count() / THREAD_BYTES), [&](Items& items) {
            for (size_t n; items.take(n);) {
                const uint64_t chunk = rows.data<uint64_t>()[n], place = chunks.place(chunk);
                if (place && fits(place, size, chunks.source.count())) {
                    fetch_pages(chunks.source.data() + place, size);
                    copy_run(out.data() + n * size, chunks.source.data() + place, size);
                } else if (!ready || !chunks.check(chunk, size, out.data() + n * size)) {
                    ready = false;
                }
            }
        });
    } catch (const std::bad_alloc&) {
        return PyErr_NoMemory();
    }
    return PyBool_FromLong(ready);
}

PyObject* py_take_chunk_rows(PyObject*, PyObject* arguments) {
    constexpr size_t SAMPLE_ROWS = 32;
    PlainChunks chunks;
    Buffer rows, out, targets;
    Py_ssize_t threads, room = 0;
    if (!PyArg_ParseTuple(arguments, "y*w*y*ny*w*n|y*n", chunks.source.slot(), chunks.places.slot(),
                          chunks.unchecked.slot(), &chunks.rows, rows.slot(), out.slot(), &threads,
                          targets.slot(), &room)) {
        return nullptr;
    }
    if (room && (room < 0 || !targets.holds<uint64_t>() || targets.len != rows.len)) {
        return refuse("each row needs an int64 target");
    }
    if (!chunks.places.holds<uint64_t>() || !chunks.unchecked.holds<uint64_t>() || !rows.holds<uint64_t>() ||
        chunks.unchecked.len > chunks.places.len || chunks.rows < 1) {
        return refuse("the tables and rows must be int64, and chunks must have rows");
    }
    const uint64_t chunk_rows = chunks.rows, sample = std::min(rows.count<uint64_t>(), SAMPLE_ROWS);
    size_t checked_bytes = 0;  // estimated from the first rows
    for (size_t n = 0; n < sample; ++n) {
        if (!chunks.place(rows.data<uint64_t>()[n] / chunk_rows)) checked_bytes += out.count() / sample * chunk_rows;
    }
    if (!room && checked_bytes && chunk_rows == 1 && out.count() % rows.count<uint64_t>() == 0) {
        return take_whole_chunks(chunks, rows, out, threads);
    }
    const auto start = [&](uint64_t row, uint64_t size) {
        uint64_t place = chunks.place(row / chunk_rows);
        if (!place) place = chunks.check(row / chunk_rows, chunk_rows * size);
        return place ? place + row % chunk_rows * size : NOWHERE;
    };
    return gather_numbered(chunks.source, rows, out, threads, start, checked_bytes,
                           room ? targets.data<uint64_t>() : nullptr, room);
}

PyObject* py_gather_equal(PyObject*, PyObject* arguments) {
    Buffer source, starts, out;
    Py_ssize_t threads;
    if (!PyArg_ParseTuple(arguments, "y*y*w*n", source.slot(), starts.slot(), out.slot(), &threads)) return nullptr;
    return gather_numbered(source, starts, out, threads, [](uint64_t start, uint64_t) { return start; });
}

// The runs fill `out` or, with `targets`, those of its rows of `row_bytes`.
PyObject* py_gather_unequal(PyObject*, PyObject* arguments) {
    Buffer source, starts, sizes, out, targets;
    Py_ssize_t row_bytes = 0;
    if (!PyArg_ParseTuple(arguments, "y*y*y*w*|y*n", source.slot(), starts.slot(), sizes.slot(), out.slot(),
                          targets.slot(), &row_bytes)) {
        return nullptr;
    }
    if (!starts.holds<uint64_t>() || !sizes.holds<uint64_t>() || starts.len != sizes.len) {
        return refuse("starts and sizes must be as many int64");
    }
    if (row_bytes && (row_bytes < 0 || !targets.holds<uint64_t>())) return refuse("targets must be int64");
    const uint64_t* target = row_bytes ? targets.data<uint64_t>() : nullptr;
    const size_t count = starts.count<uint64_t>();
    size_t rows_left = row_bytes ? targets.count<uint64_t>() : 0, room = row_bytes ? 0 : out.count();
    uint8_t* to = out.data();
    const auto copy = [&](const uint8_t* from, size_t size) {
        while (size > room) {
            if (!rows_left || *target >= out.count() / row_bytes) return false;
            std::memcpy(to, from, room);
            from += room, size -= room;
            to = out.data() + *target++ * row_bytes, room = row_bytes, --rows_left;
        }
        std::memcpy(to, from, size);
        to += size, room -= size;
        return true;
    };
    size_t n = 0;
    {
        WithoutGil released;
        for (; n < count; ++n) {
            const uint64_t start = starts.data<uint64_t>()[n], size = sizes.data<uint64_t>()[n];
            const uint64_t later = starts.data<uint64_t>()[std::min(n + RUNS_AHEAD, count - 1)];
            if (later < source.count()) prefetch(source.data() + later);
            if (!fits(start, size, source.count()) || !copy(source.data() + start, size)) break;
        }
    }
    return PyBool_FromLong(n == count && !room && !rows_left);
}

// Copies a box of `axes` axes, whose last is a run of bytes. False if some of it lies outside a buffer.
bool copy_box(const Buffer& source, uint64_t from, const uint64_t* from_strides, const Buffer& out, uint64_t to,
              const uint64_t* to_strides, const uint64_t* sizes, size_t axes) {
    const uint64_t count = axes > 1 ? sizes[0] : 1, size = sizes[axes - 1];
    for (uint64_t n = 0; n < count; ++n, from += from_strides[0], to += to_strides[0]) {
        if (axes > 2) {
            if (!copy_box(source, from, from_strides + 1, out, to, to_strides + 1, sizes + 1, axes - 1)) return false;
        } else if (fits(from, size, source.count()) && fits(to, size, out.count())) {
            std::memcpy(out.data() + to, source.data() + from, size);
        } else {
            return false;
        }
    }
    return true;
}

PyObject* py_copy_boxes(PyObject*, PyObject* arguments) {
    Buffer source, table, out, out_strides;
    if (!PyArg_ParseTuple(arguments, "y*y*w*y*", source.slot(), table.slot(), out.slot(), out_strides.slot())) {
        return nullptr;
    }
    const size_t axes = out_strides.count<uint64_t>(), width = 2 + 2 * axes;
    if (!table.holds<uint64_t>() || !out_strides.holds<uint64_t>() || !axes || table.count<uint64_t>() % width) {
        return refuse("each box needs two int64, and two more for each axis");
    }
    bool inside = true;
    {
        WithoutGil released;
        const uint64_t *box = table.data<uint64_t>(), *const end = box + table.count<uint64_t>();
        for (; inside && box != end; box += width) {
            inside = copy_box(source, box[0], box + 2, out, box[1], out_strides.data<uint64_t>(), box + 2 + axes, axes);
        }
    }
    return PyBool_FromLong(inside);
}

// Each gives False, with out partly filled, if something is out of range.
PyMethodDef methods[] = {
    {"take_chunk_rows", py_take_chunk_rows, METH_VARARGS, "Fill out with rows of chunks that lie at places."},
    {"gather_equal", py_gather_equal, METH_VARARGS, "Fill out with runs of bytes of one size."},
    {"gather_unequal", py_gather_unequal, METH_VARARGS, "Fill out with runs of bytes of the given sizes."},
    {"copy_boxes", py_copy_boxes, METH_VARARGS, "Copy boxes of bytes from one strided layout to another."},
    {nullptr, nullptr, 0, nullptr},
};

Exported exported(methods);

}  // namespace
