// Looking at and reading many local files in one call, outside the GIL. files.py is the only caller.

#include "module.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace {

using namespace h5pack;

// CRC-32 as in zlib. The functions below take and give its state, which is the checksum inverted.

// Table k gives what a byte adds to the state when k more bytes follow it.
constexpr auto crc_tables = [] {
    std::array<std::array<uint32_t, 256>, 8> tables{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
        uint32_t state = byte;
        for (auto& table : tables) {
            for (int bit = 0; bit < 8; ++bit) state = state >> 1 ^ (state & 1 ? 0xEDB88320 : 0);
            table[byte] = state;
        }
    }
    return tables;
}();

uint32_t crc_by_table(uint32_t state, const uint8_t* at, size_t size) {
    for (; size >= 8; at += 8, size -= 8) {
        uint32_t next = 0;
        for (int i = 0; i < 8; ++i) next ^= crc_tables[7 - i][at[i] ^ (uint64_t{state} >> 8 * i & 0xFF)];
        state = next;
    }
    for (; size; ++at, --size) state = state >> 8 ^ crc_tables[0][*at ^ (state & 0xFF)];
    return state;
}

#ifdef __x86_64__
// Multiplies sixteen bytes by the power of x that carries them 64 bytes on, modulo the CRC's polynomial.
[[gnu::target("pclmul")]] inline __m128i carry_on(__m128i lane) {
    const __m128i powers = _mm_set_epi64x(0x1C6E41596, 0x154442BD4);
    return _mm_xor_si128(_mm_clmulepi64_si128(lane, powers, 0x00), _mm_clmulepi64_si128(lane, powers, 0x11));
}

// Folds a multiple of 64 bytes into 64 that have the same checksum.
[[gnu::target("pclmul")]] uint32_t crc_by_folding(uint32_t state, const uint8_t* at, size_t size) {
    const auto* words = reinterpret_cast<const __m128i*>(at);
    __m128i lanes[4];
    for (int i = 0; i < 4; ++i) lanes[i] = _mm_loadu_si128(words + i);
    lanes[0] = _mm_xor_si128(lanes[0], _mm_cvtsi32_si128(static_cast<int>(state)));
    for (size_t word = 4; word < size / 16; word += 4) {
        for (int i = 0; i < 4; ++i) lanes[i] = _mm_xor_si128(carry_on(lanes[i]), _mm_loadu_si128(words + word + i));
    }
    return crc_by_table(0, reinterpret_cast<const uint8_t*>(lanes), sizeof lanes);
}
#endif

uint32_t crc32(const uint8_t* at, size_t size) {
    uint32_t state = ~0u;
#ifdef __x86_64__
    if (size >= 128 && __builtin_cpu_supports("pclmul")) {
        const size_t whole = size - size % 64;
        state = crc_by_folding(state, at, whole);
        at += whole;
        size -= whole;
    }
#endif
    return ~crc_by_table(state, at, size);
}

// Files

constexpr int64_t unreadable = -1, changed = -2;

// One row of STATUS in files.py.
struct Status {
    int64_t type, size, mtime_ns;
    uint64_t device, inode;
};

class Descriptor {
public:
    Descriptor(const char* path, int flags) {
        do number_ = open(path, flags | O_CLOEXEC);
        while (number_ < 0 && errno == EINTR);
    }
    Descriptor(const Descriptor&) = delete;
    ~Descriptor() {
        if (number_ >= 0) close(number_);
    }
    operator int() const { return number_; }

private:
    int number_;
};

int64_t mtime_ns(const struct stat& status) {
#ifdef __APPLE__
    const timespec& time = status.st_mtimespec;
#else
    const timespec& time = status.st_mtim;
#endif
    return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
}

// The file's CRC-32, or why there is none.
int64_t read_file(const char* path, uint8_t* into, int64_t size, int64_t listed_mtime_ns) {
    const Descriptor file(path, O_RDONLY);
    if (file < 0) return unreadable;
    int64_t filled = 0;
    while (filled < size) {
        const ssize_t count = read(file, into + filled, size - filled);
        if (count == 0) break;
        if (count < 0 && errno != EINTR) return unreadable;
        if (count > 0) filled += count;
    }
    struct stat status;
    if (fstat(file, &status) < 0 || S_ISDIR(status.st_mode)) return unreadable;
    if (status.st_size != size || mtime_ns(status) != listed_mtime_ns) return changed;
    return filled == size ? int64_t{crc32(into, size)} : unreadable;
}

// Whether the buffer is that many paths, each ended by a NUL.
bool holds_paths(const Buffer& paths, size_t count) {
    const std::string_view bytes = paths.bytes();
    return static_cast<size_t>(std::count(bytes.begin(), bytes.end(), '\0')) == count &&
           (bytes.empty() || bytes.back() == '\0');
}

PyObject* py_stat_files(PyObject*, PyObject* arguments) {
    const char* folder_path;
    Buffer names, statuses;
    if (!PyArg_ParseTuple(arguments, "yy*w*", &folder_path, names.slot(), statuses.slot())) return nullptr;
    if (!statuses.holds<Status>() || !holds_paths(names, statuses.count<Status>())) {
        return refuse("there must be one status for each name, and no NUL in a name");
    }
    {
        const WithoutGil released;
        // Starting from the open folder saves the system from walking its path for every file.
        const Descriptor folder(folder_path, O_RDONLY | O_DIRECTORY);
        const char* name = names.data<char>();
        for (size_t i = 0; i < statuses.count<Status>(); ++i, name += std::strlen(name) + 1) {
            struct stat found;
            if (fstatat(*folder_path ? int{folder} : AT_FDCWD, name, &found, 0) < 0) continue;
            statuses.data<Status>()[i] = {found.st_mode & S_IFMT, found.st_size, mtime_ns(found),
                                          static_cast<uint64_t>(found.st_dev), found.st_ino};
        }
    }
    Py_RETURN_NONE;
}

PyObject* py_read_files(PyObject*, PyObject* arguments) {
    Buffer paths, offsets, mtimes, data, outcomes;
    if (!PyArg_ParseTuple(arguments, "y*y*y*w*w*", paths.slot(), offsets.slot(), mtimes.slot(), data.slot(),
                          outcomes.slot())) {
        return nullptr;
    }
    const size_t count = outcomes.count<int64_t>();
    if (!offsets.holds<int64_t>() || !mtimes.holds<int64_t>() || !outcomes.holds<int64_t>() ||
        offsets.count<int64_t>() != count + 1 || mtimes.count<int64_t>() != count || !holds_paths(paths, count)) {
        return refuse("there must be one int64 time and outcome for each path, and one more offset");
    }
    const int64_t* edges = offsets.data<int64_t>();
    if (edges[0] < 0 || edges[count] > data.len || !std::is_sorted(edges, edges + count + 1)) {
        return refuse("the offsets must rise and lie within the data");
    }
    {
        const WithoutGil released;
        const char* path = paths.data<char>();
        for (size_t i = 0; i < count; ++i, path += std::strlen(path) + 1) {
            outcomes.data<int64_t>()[i] =
                read_file(path, data.data() + edges[i], edges[i + 1] - edges[i], mtimes.data<int64_t>()[i]);
        }
    }
    Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"stat_files", py_stat_files, METH_VARARGS, "Fill in the status of each name in a folder."},
    {"read_files", py_read_files, METH_VARARGS, "Read each file into data, and give its CRC-32 or its fault."},
    {nullptr, nullptr, 0, nullptr},
};

Exported exported(methods);

}  // namespace
