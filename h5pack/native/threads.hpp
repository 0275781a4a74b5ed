// Sharing the items of one call between short-lived threads.
#pragma once

#include "system.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <thread>

namespace h5pack {

// Helpers in the whole process that have not ended yet. They do not survive a fork.
inline std::atomic<size_t> live_helpers{0};
inline const int forgotten_on_fork = after_fork([] { live_helpers = 0; });

// Hands out each number below a limit once.
class Items {
public:
    explicit Items(size_t count) : count_(count) {}
    bool take(size_t& item) { return (item = next_++) < count_; }
    bool any_left() const { return next_ < count_; }

private:
    const size_t count_;
    std::atomic<size_t> next_{0};
};

// Calls `work(items)` on this thread and on up to `threads - 1` helpers. It must take items until none are left.
//
// The caller never waits for a helper to start. On busy cores it does all the work itself, and no further helpers
// are started until the late ones have ended.
template <typename Work>
void share(size_t count, size_t threads, const Work& work) {
    if (std::min(threads, count) < 2) {
        Items items(count);
        return work(items);
    }
    struct Shared : Items {
        using Items::Items;
        std::atomic<int> working{0};
    };
    const auto shared = std::make_shared<Shared>(count);
    for (size_t helper = 1; helper < std::min(threads, count); ++helper) {
        if (++live_helpers >= threads) {
            --live_helpers;
            break;
        }
        try {
            std::thread([shared, &work] {
                ++shared->working;
                if (shared->any_left()) work(*shared);  // or else the caller may have returned, and `work` is gone
                --live_helpers;
                --shared->working;
            }).detach();
        } catch (const std::exception&) {  // the system has no more threads to give
            --live_helpers;
            break;
        }
    }
    work(*shared);
    for (int spins = 0; shared->working; ++spins) {
        if (spins < 500) {
            std::this_thread::yield();
        } else {
            std::this_thread::sleep_for(std::chrono::microseconds(50));
        }
    }
}

}  // namespace h5pack
