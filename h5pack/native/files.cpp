// Looking at and reading many local files in one call, outside the GIL. files.py is the only caller.

#include "chunks.hpp"
#include "threads.hpp"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <vector>

#if defined(POSIX_FILES)

namespace {

using namespace h5pack;

// ISA-L's crc32_gzip_refl, whose address files.py finds.
using Crc32 = uint32_t (*)(uint32_t crc, const uint8_t* data, uint64_t size);

// Small enough that its CRC is taken from the processor's cache.
constexpr int64_t PIECE_BYTES = 256 << 10;

// Files are looked at in runs, by several threads, which on a network file system also wait side by side.
constexpr size_t STAT_RUN = 128, STAT_THREADS = 4;

constexpr int64_t unreadable = -1, changed = -2;

// One row of STATUS in files.py.
struct Status {
    int64_t type, size, mtime_ns, stamp;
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

uint64_t nanoseconds(const timespec& time) { return static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec; }

int64_t mtime_ns(const struct stat& status) { return static_cast<int64_t>(nanoseconds(status.st_mtim)); }

int64_t stamp(const struct stat& status) { return (nanoseconds(status.st_ctim) ^ (status.st_ino << 24)) & INT64_MAX; }

// The file's CRC-32, or why there is none.
int64_t read_file(const char* path, uint8_t* into, int64_t size, int64_t listed_mtime_ns, Crc32 crc32) {
    const Descriptor file(path, O_RDONLY);
    if (file < 0) return unreadable;
    int64_t filled = 0;
    uint32_t crc = 0;
    while (filled < size) {
        const ssize_t count = read(file, into + filled, std::min(size - filled, PIECE_BYTES));
        if (count == 0) break;
        if (count < 0 && errno != EINTR) return unreadable;
        if (count < 0) continue;
        crc = crc32(crc, into + filled, count);
        filled += count;
    }
    struct stat status;
    if (fstat(file, &status) < 0 || S_ISDIR(status.st_mode)) return unreadable;
    if (status.st_size != size || mtime_ns(status) != listed_mtime_ns) return changed;
    return filled == size ? int64_t{crc} : unreadable;
}

// Whether the buffer is that many paths, each ended by a NUL.
bool holds_paths(const Buffer& paths, size_t count) {
    const std::string_view bytes = paths.bytes();
    return static_cast<size_t>(std::count(bytes.begin(), bytes.end(), '\0')) == count &&
           (bytes.empty() || bytes.back() == '\0');
}

PyObject* py_stat_files(PyObject*, PyObject* arguments) try {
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
        const int base = *folder_path ? int{folder} : AT_FDCWD;
        std::vector<const char*> starts(statuses.count<Status>());
        const char* name = names.data<char>();
        for (const char*& start : starts) name += std::strlen(start = name) + 1;
        share((starts.size() + STAT_RUN - 1) / STAT_RUN, STAT_THREADS, [&](Items& runs) {
            for (size_t run; runs.take(run);) {
                for (size_t i = run * STAT_RUN; i < std::min((run + 1) * STAT_RUN, starts.size()); ++i) {
                    struct stat found;
                    if (fstatat(base, starts[i], &found, 0) < 0) continue;
                    statuses.data<Status>()[i] = {found.st_mode & S_IFMT, found.st_size, mtime_ns(found), stamp(found),
                                                  static_cast<uint64_t>(found.st_dev), found.st_ino};
                }
            }
        });
    }
    Py_RETURN_NONE;
} catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
}

PyObject* py_read_files(PyObject*, PyObject* arguments) {
    Buffer paths, offsets, mtimes, data, outcomes;
    Crc32 crc32;
    if (!PyArg_ParseTuple(arguments, "y*y*y*w*w*O&", paths.slot(), offsets.slot(), mtimes.slot(), data.slot(),
                          outcomes.slot(), to_function<Crc32>, &crc32)) {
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
            const int64_t size = edges[i + 1] - edges[i], mtime = mtimes.data<int64_t>()[i];
            outcomes.data<int64_t>()[i] = read_file(path, data.data() + edges[i], size, mtime, crc32);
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

#endif
