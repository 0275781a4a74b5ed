// Making many reads of one file at once, into memory that is used again.
#pragma once

#include "chunks.hpp"
#include "threads.hpp"

#include <cerrno>
#include <vector>

namespace h5pack {

// No disk asks for its buffers to be aligned to more than this.
constexpr size_t MAX_ALIGNMENT = 4096;
// The memory of one queue, and so the most that one read may have.
constexpr size_t QUEUE_BYTES = 4 << 20;

// At least `needed` of `size` bytes from `address`. An aligned read may reach past the end of the file.
struct Read {
    uint64_t address, size, needed;
};

// Both ways of reading take `make_user()`, which gives a `use(n, data)` for one thread. It is called with the bytes
// of each read that succeeds, in any order.

// The way that every system has: a blocking read on each of many threads.
template <typename MakeUser>
void read_on_threads(int descriptor, const std::vector<Read>& reads, const MakeUser& make_user) {
    constexpr size_t THREADS = 32;
    share(reads.size(), THREADS, [&](Items& items) {
        Scratch scratch;
        auto use = make_user();
        for (size_t n; items.take(n);) {
            uint8_t* data = scratch.room(reads[n].size + MAX_ALIGNMENT);
            if (!data) continue;
            data += -reinterpret_cast<uintptr_t>(data) % MAX_ALIGNMENT;
            if (pread(descriptor, data, reads[n].size, reads[n].address) >= int64_t(reads[n].needed)) use(n, data);
        }
    });
}

#if defined(QUEUED_READS)

// Linux's io_submit, which containers allow where they forbid io_uring. It waits unless the file has O_DIRECT.
class Queue {
public:
    // False, with nothing read, if the system refuses. Queues are kept, as ending one takes tens of milliseconds.
    template <typename MakeUser>
    static bool read(int descriptor, const std::vector<Read>& reads, const MakeUser& make_user) {
        std::unique_ptr<Queue> queue;
        for (size_t n = 0; n < KEPT && !queue; ++n) queue.reset(idle_[n].exchange(nullptr));
        if (!queue) queue.reset(new Queue);
        if (!queue->context_) return false;
        auto use = make_user();
        if (!queue->run(descriptor, reads, use)) return true;
        for (auto& place : idle_) {
            Queue* none = nullptr;
            if (queue && place.compare_exchange_strong(none, queue.get())) queue.release();
        }
        return true;
    }

    ~Queue() {
        if (context_) syscall(SYS_io_destroy, context_);  // which waits for what is in flight
        if (memory_ != MAP_FAILED) munmap(memory_, QUEUE_BYTES);
    }

private:
    static constexpr size_t DEPTH = 128, KEPT = 16;

    Queue() : memory_(mmap(nullptr, QUEUE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
        // A fork would otherwise make the pages copy-on-write while the disk is writing to them.
        if (memory_ == MAP_FAILED || madvise(memory_, QUEUE_BYTES, MADV_DONTFORK)) return;
        madvise(memory_, QUEUE_BYTES, MADV_HUGEPAGE);
        if (syscall(SYS_io_setup, DEPTH, &context_)) context_ = 0;
    }

    // The memory is a ring, in which reads take room in their order. False if some may still be in flight.
    template <typename Use>
    bool run(int descriptor, const std::vector<Read>& reads, Use& use) {
        std::vector<uint64_t> places(reads.size());
        std::vector<bool> ended(reads.size());
        const auto data = [&](size_t n) { return static_cast<uint8_t*>(memory_) + places[n] % QUEUE_BYTES; };
        size_t oldest = 0, next = 0, flying = 0;
        while (oldest < reads.size()) {
            iocb requests[DEPTH], *pointers[DEPTH];
            size_t count = 0;
            for (size_t n = next; n < reads.size() && flying + count < DEPTH; ++n, ++count) {
                places[n] = n == oldest ? 0 : places[n - 1] + reads[n - 1].size;
                if (places[n] % QUEUE_BYTES + reads[n].size > QUEUE_BYTES) places[n] += -places[n] % QUEUE_BYTES;
                if (places[n] + reads[n].size > places[oldest] + QUEUE_BYTES) break;
                iocb& request = *(pointers[count] = requests + count) = {};
                request.aio_data = n;
                request.aio_lio_opcode = IOCB_CMD_PREAD;
                request.aio_fildes = descriptor;
                request.aio_buf = reinterpret_cast<uintptr_t>(data(n));
                request.aio_nbytes = reads[n].size;
                request.aio_offset = reads[n].address;
            }
            const long taken = count ? std::max(syscall(SYS_io_submit, context_, count, pointers), 0L) : 0;
            next += taken;
            flying += taken;
            if (!flying) return true;  // the rest is refused, and so left undone
            // Each call to submit wakes the disk, which costs a virtual machine as much as many reads.
            io_event events[DEPTH];
            const long got = syscall(SYS_io_getevents, context_, (flying + 3) / 4, DEPTH, events, nullptr);
            if (got < 0 && errno != EINTR) return false;
            for (const io_event* event = events; event < events + std::max(got, 0L); ++event, --flying) {
                if (event->res >= int64_t(reads[event->data].needed)) use(event->data, data(event->data));
                ended[event->data] = true;
            }
            while (oldest < next && ended[oldest]) ++oldest;
        }
        return true;
    }

    void* const memory_;
    aio_context_t context_ = 0;

    static inline std::atomic<Queue*> idle_[KEPT];
    static inline const int forgotten_on_fork_ = after_fork([] {
        for (auto& place : idle_) place = nullptr;
    });
};

#else

struct Queue {
    template <typename MakeUser>
    static bool read(int, const std::vector<Read>&, const MakeUser&) {
        return false;
    }
};

#endif

}  // namespace h5pack
