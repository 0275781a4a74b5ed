// Compressing many chunks in one call, through the C functions of libraries that Python has loaded.
// compression.py finds their addresses.

#include "chunks.hpp"

#include <algorithm>
#include <memory>

namespace {

using namespace h5pack;

// The arguments that every encoder starts with.
struct EncodingJob {
    Buffer chunks, out, offsets;
    Py_ssize_t itemsize;
    int with_checksums;

    bool parse(PyObject* arguments) {
        if (!PyArg_ParseTuple(arguments, "y*npw*w*", chunks.slot(), &itemsize, &with_checksums, out.slot(),
                              offsets.slot())) {
            return false;
        }
        const bool whole = offsets.holds<int64_t>() && offsets.count<int64_t>() > 1 && itemsize > 0 && chunks.len &&
                           chunks.count() % count() == 0 && size() % itemsize == 0 && size() < (1u << 30);
        if (!whole) refuse("chunks must be of whole items, with one more int64 offset than chunks");
        return whole;
    }
    size_t count() const { return offsets.count<int64_t>() - 1; }
    size_t size() const { return chunks.count() / count(); }

    // `compress(chunk, target, room)` gives the compressed size, or 0 if it failed. Returns whether none did.
    template <typename Compress>
    PyObject* encode(Compress compress) {
        size_t done = 0;
        {
            WithoutGil released;
            size_t end = offsets.data<int64_t>()[0] = 0;
            while (done < count() && out.count() - end > CHECKSUM_BYTES) {
                uint8_t* target = out.data() + end;
                const size_t room = out.count() - end - CHECKSUM_BYTES;
                const size_t length = compress(chunks.data() + done * size(), target, room);
                if (!length) break;
                end += length;
                if (with_checksums) {
                    store_little_endian(fletcher32(target, length), target + length);
                    end += CHECKSUM_BYTES;
                }
                offsets.data<int64_t>()[++done] = end;
            }
        }
        return PyBool_FromLong(done == count());
    }
};

PyObject* py_encode_blosc(PyObject*, PyObject* arguments) {
    int (*compress)(int level, int shuffle, size_t itemsize, size_t size, const void* from, void* to, size_t room,
                    const char* codec, size_t block, int threads);
    PyObject* common;
    const char* codec;
    int level;
    Py_ssize_t block;
    EncodingJob job;
    if (!PyArg_ParseTuple(arguments, "O!(O&)isn", &PyTuple_Type, &common, to_function<decltype(compress)>, &compress,
                          &level, &codec, &block) ||
        !job.parse(common)) {
        return nullptr;
    }
    const size_t size = job.size();
    return job.encode([&](const uint8_t* chunk, uint8_t* target, size_t room) -> size_t {
        room = std::min(room, size + BLOSC_HEADER_BYTES);
        return std::max(compress(level, 1, job.itemsize, size, chunk, target, room, codec, block, 1), 0);
    });
}

// The public members of ISA-L's isal_zstream, and ample room for its private ones (about 82 KB).
struct IsalStream {
    uint8_t* next_in;
    uint32_t avail_in, total_in;
    uint8_t* next_out;
    uint32_t avail_out, total_out;
    void* huffman_tables;
    uint32_t level, level_buffer_size;
    uint8_t* level_buffer;
    uint16_t end_of_stream, flush, wrapper, history_bits;
    uint8_t state[256 << 10];
};

PyObject* py_encode_isal(PyObject*, PyObject* arguments) {
    // ISA-L's output depends on the sizes of its buffers, so these are the ones that python-isal gives it.
    constexpr uint32_t LEVEL_BUFFER_BYTES[] = {0, 276 << 10, 324 << 10, 340 << 10};
    constexpr size_t FIRST_OUTPUT_BYTES = 16 << 10;
    constexpr uint16_t FULL_FLUSH = 2, ZLIB_WRAPPER = 3, HISTORY_BITS = 15;
    void (*start)(IsalStream*);
    int (*deflate)(IsalStream*);
    PyObject* common;
    int level;
    EncodingJob job;
    if (!PyArg_ParseTuple(arguments, "O!(O&O&)i", &PyTuple_Type, &common, to_function<decltype(start)>, &start,
                          to_function<decltype(deflate)>, &deflate, &level) ||
        !job.parse(common)) {
        return nullptr;
    }
    if (level < 1 || level > 3) return refuse("ISA-L has levels 1 to 3");
    const size_t size = job.size();
    Scratch scratch, level_scratch;
    uint8_t* const planes = scratch.room(size);
    uint8_t* const level_buffer = level_scratch.room(LEVEL_BUFFER_BYTES[level]);
    const std::unique_ptr<IsalStream> stream(new (std::nothrow) IsalStream);
    if (!planes || !level_buffer || !stream) return PyErr_NoMemory();
    return job.encode([&](const uint8_t* chunk, uint8_t* target, size_t room) -> size_t {
        shuffle(chunk, size / job.itemsize, job.itemsize, planes);
        start(stream.get());
        stream->level = level;
        stream->level_buffer = level_buffer;
        stream->level_buffer_size = LEVEL_BUFFER_BYTES[level];
        stream->wrapper = ZLIB_WRAPPER;
        stream->history_bits = HISTORY_BITS;
        stream->flush = FULL_FLUSH;
        stream->end_of_stream = 1;
        stream->next_in = planes;
        stream->avail_in = static_cast<uint32_t>(size);
        stream->next_out = target;
        for (size_t offered = FIRST_OUTPUT_BYTES; stream->total_out < room; offered *= 2) {
            stream->avail_out = static_cast<uint32_t>(std::min(offered, room) - stream->total_out);
            if (deflate(stream.get()) != 0) break;
            if (stream->avail_out) return stream->total_out;
        }
        return 0;
    });
}

PyMethodDef methods[] = {
    {"encode_blosc", py_encode_blosc, METH_VARARGS, "Fill out and offsets; False if blosc failed."},
    {"encode_isal", py_encode_isal, METH_VARARGS, "Fill out and offsets; False if ISA-L failed."},
    {nullptr, nullptr, 0, nullptr},
};

Exported exported(methods);

}  // namespace
