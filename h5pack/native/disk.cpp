// Reading fragments of chunks from a disk: each is checked, decoded and copied as its read ends. See disk.py.
//
// Whatever fails, is damaged or is unusual is left undone, for h5pack/storage/read/chunks.py to deal with or report.

#include "decoding.hpp"

#if defined(POSIX_FILES)
#include "inflight.hpp"

#include <tuple>

namespace {

using namespace h5pack;

// Neighbours are joined in reads of up to this size, over gaps that cost less than another read.
constexpr uint64_t READ_BYTES = 512 << 10, GAP_BYTES = 4 << 10;

enum Outcome : uint8_t { UNDONE, COPIED, CHUNK_PASSED };

// The bytes of the file that one copy needs, or a part of them.
struct Piece {
    enum Check { NONE, PAGES, CHUNK };
    uint64_t start, stop;
    Check check;
    size_t copy;

    bool operator<(const Piece& other) const { return std::tie(start, check) < std::tie(other.start, other.check); }
};

// The arguments of one call.
struct Job {
    int descriptor, queued, verify;
    Py_ssize_t alignment, page_bytes;
    Buffer copies, sums, sum_edges, out, outcomes;
    Filters filters;

    const Copy& copy(size_t n) const { return copies.data<Copy>()[n]; }
    uint64_t sum_edge(size_t n) const { return sum_edges.data<uint64_t>()[n]; }

    // Whether a copy comes with the sum of each page that it touches.
    bool has_sums(size_t n) const {
        if (!sum_edges.len) return false;
        const uint64_t count = (copy(n).offset + copy(n).size - 1) / page_bytes - copy(n).offset / page_bytes + 1;
        if (sum_edge(n + 1) - sum_edge(n) != count || !fits(sum_edge(n), count, sums.count<uint32_t>())) return false;
        return !std::count(sums.data<uint32_t>() + sum_edge(n), sums.data<uint32_t>() + sum_edge(n + 1), 0);
    }

    // Adds the least that must be read for a copy. Nothing, if it is not one for this kernel.
    void add_pieces(size_t n, std::vector<Piece>& pieces) const {
        const Copy& each = copy(n);
        if (each.mask || !each.size || !fits(each.address, each.stored_size, INT64_MAX)) return;
        if (!fits(each.offset, each.size, each.chunk_size) || !fits(each.target, each.size, out.count())) return;
        const bool in_place = !filters.change_bytes() && each.stored_size == each.chunk_size + filters.tail_bytes();
        const uint64_t start = each.address + each.offset, stop = start + each.size;
        Piece piece{each.address, each.address + each.stored_size, Piece::CHUNK, n};
        if (in_place && verify && has_sums(n)) {
            const uint64_t end = (each.offset + each.size + page_bytes - 1) / page_bytes * page_bytes;
            piece = {start - each.offset % page_bytes, each.address + std::min(end, each.chunk_size), Piece::PAGES, n};
        } else if (in_place && (!verify || (each.checked && each.size < each.chunk_size))) {
            for (uint64_t at = start; at < stop; at += READ_BYTES) {
                pieces.push_back({at, std::min(at + READ_BYTES, stop), Piece::NONE, n});
            }
            return;
        }
        if (piece.stop - piece.start <= QUEUE_BYTES - 2 * MAX_ALIGNMENT) pieces.push_back(piece);
    }

    // Whether the pages of a piece have the sums that were recorded. All zeros were recorded as 1.
    bool pages_pass(const Piece& piece, const uint8_t* data) const {
        const uint32_t* sum = sums.data<uint32_t>() + sum_edge(piece.copy);
        for (uint64_t at = 0, size = piece.stop - piece.start; at < size; at += page_bytes) {
            if (std::max(fletcher32(data + at, std::min<uint64_t>(page_bytes, size - at)), 1u) != *sum++) return false;
        }
        return true;
    }
};

// The pieces of a job in the order of the file, and the reads that cover them.
class Reading {
public:
    explicit Reading(const Job& job) : job_(job) {
        for (size_t n = 0; n < job.outcomes.count(); ++n) {
            job.add_pieces(n, pieces_);
            missing_.push_back(job.copy(n).size);
        }
        std::sort(pieces_.begin(), pieces_.end());
        for (size_t n = 0; n < pieces_.size(); ++n) add_to_reads(n);
        edges_.push_back(pieces_.size());
        copied_.resize(pieces_.size());
    }

    void run() {
        const auto make_user = [this] {
            return [this, decoder = Decoder(job_.filters, job_.out)](size_t read, const uint8_t* data) mutable {
                use(read, data, decoder);
            };
        };
        if (!job_.queued || !Queue::read(job_.descriptor, reads_, make_user)) {
            read_on_threads(job_.descriptor, reads_, make_user);
        }
        for (size_t n = 0; n < pieces_.size(); ++n) {
            const Piece& piece = pieces_[n];
            if (!copied_[n]) continue;
            if (piece.check == Piece::NONE && (missing_[piece.copy] -= piece.stop - piece.start)) continue;
            job_.outcomes.data()[piece.copy] = piece.check == Piece::CHUNK ? CHUNK_PASSED : COPIED;
        }
    }

private:
    void add_to_reads(size_t n) {
        const Piece& piece = pieces_[n];
        const uint64_t start = piece.start - piece.start % job_.alignment;
        const Read* last = n ? &reads_.back() : nullptr;
        if (!last || start > last->address + last->size + GAP_BYTES ||
            piece.stop - last->address > std::max(last->size, READ_BYTES)) {
            reads_.push_back({start, 0, 0});
            edges_.push_back(n);
        }
        Read& read = reads_.back();
        read.needed = std::max(read.needed, piece.stop - read.address);
        read.size = read.needed + -read.needed % job_.alignment;
        copies_.push_back(job_.copy(piece.copy));
        copies_.back().checked = !job_.verify;  // what comes from the disk anew is checked anew
    }

    void use(size_t read, const uint8_t* bytes, Decoder& decoder) {
        for (size_t n = edges_[read], next; n < edges_[read + 1]; n = next) {
            const Piece& piece = pieces_[n];
            const Copy& copy = copies_[n];
            const uint8_t* const data = bytes + (piece.start - reads_[read].address);
            next = n + 1;
            if (piece.check == Piece::CHUNK) {
                const auto is_alike = [&](size_t m) {
                    return pieces_[m].check == Piece::CHUNK && copies_[m].chunk == copy.chunk;
                };
                while (next < edges_[read + 1] && is_alike(next)) ++next;
                const bool copied = decoder.copy(data, &copy, copies_.data() + next);
                std::fill(copied_.begin() + n, copied_.begin() + next, copied);
            } else if (piece.check == Piece::NONE || job_.pages_pass(piece, data)) {
                const uint64_t first = copy.address + copy.offset, start = std::max(first, piece.start);
                copy_run(job_.out.data() + copy.target + (start - first), data + (start - piece.start),
                         std::min(first + copy.size, piece.stop) - start);
                copied_[n] = true;
            }
        }
    }

    const Job& job_;
    // For each piece: its copy, and whether it was made.
    std::vector<Piece> pieces_;
    std::vector<Copy> copies_;
    std::vector<uint8_t> copied_;
    // Read n has the pieces from `edges_[n]` to before `edges_[n + 1]`.
    std::vector<Read> reads_;
    std::vector<size_t> edges_;
    // For each copy, the bytes that its pieces have yet to give.
    std::vector<uint64_t> missing_;
};

PyObject* py_read_fragments(PyObject*, PyObject* arguments) {
    Job job;
    if (!PyArg_ParseTuple(arguments, "(inp)y*(ny*y*)O&pw*w*", &job.descriptor, &job.alignment, &job.queued,
                          job.copies.slot(), &job.page_bytes, job.sums.slot(), job.sum_edges.slot(), to_filters,
                          &job.filters, &job.verify, job.out.slot(), job.outcomes.slot())) {
        return nullptr;
    }
    const size_t count = job.outcomes.count();
    if (!job.copies.holds<Copy>() || job.copies.count<Copy>() != count) {
        return refuse("copies must be of the type COPY, with one byte in outcomes for each");
    }
    if (job.alignment < 1 || MAX_ALIGNMENT % job.alignment) return refuse("no disk has that alignment");
    if (job.sum_edges.len && (job.page_bytes < 1 || !job.sums.holds<uint32_t>() || !job.sum_edges.holds<uint64_t>() ||
                              job.sum_edges.count<uint64_t>() != count + 1)) {
        return refuse("sums must be uint32, with one more int64 edge than copies");
    }
    try {
        WithoutGil released;
        Reading(job).run();
    } catch (const std::bad_alloc&) {
        return PyErr_NoMemory();
    }
    Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"read_fragments", py_read_fragments, METH_VARARGS, "Fill out with fragments of chunks, and outcomes with which."},
    {nullptr, nullptr, 0, nullptr},
};

Exported exported(methods);

}  // namespace

#endif
