// All that depends on the compiler, the CPU's architecture or the operating system.
//
// The kernels need GCC or Clang, for their vector types and 128-bit integers. On Windows that is MinGW.
#pragma once

#if !defined(__GNUC__)
#error "The kernels need GCC or Clang. h5pack works without them."
#endif

#include <cstddef>
#include <cstdint>
#include <cstdlib>

#if defined(__x86_64__)
#define X86_64
// GCC 12 warns of the undefined vectors that its own intrinsics use.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

// The kernels that open or read files exist only with POSIX_FILES. On Windows their plain twins do the work.
#if !defined(_WIN32)
#define POSIX_FILES
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#endif

#if defined(__linux__)
#define QUEUED_READS
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#endif

#if defined(__APPLE__)
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

#define ALWAYS_INLINE [[gnu::always_inline]]
#define NEVER_INLINE [[gnu::noinline]]
#define INLINE_CALLEES [[gnu::flatten]]
// GCC for Windows does not align the stack for these. Build with -Wa,-muse-unaligned-vector-move there.
#define TARGET(instructions) [[gnu::target(instructions)]]
#define RESTRICT __restrict
#define EXPECT(value, expected) __builtin_expect(value, expected)

#define PRAGMA(text) _Pragma(#text)
#define UNROLL(times) PRAGMA(GCC unroll times)
// Before a loop whose turns do not depend on each other.
#if defined(__clang__)
#define INDEPENDENT PRAGMA(clang loop vectorize(assume_safety))
#else
#define INDEPENDENT PRAGMA(GCC ivdep)
#endif
// The compiler keeps a loop that has the first in its body, and moves no load or store across the second.
#define KEEP_LOOP() asm("")
#define KEEP_ORDER() asm("" ::: "memory")

namespace h5pack {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "several bytes are read at a time, the first lowest");

using uint128 = unsigned __int128;

template <typename Lane, size_t bytes>
struct VectorOf {
    typedef Lane Type __attribute__((vector_size(bytes)));
};
template <typename Lane, size_t bytes>
using Vector = typename VectorOf<Lane, bytes>::Type;

inline int count_ones(uint64_t bits) { return __builtin_popcountll(bits); }
// These three need a bit that is set.
inline int leading_zeros(uint64_t bits) { return __builtin_clzll(bits); }
inline int trailing_zeros(uint64_t bits) { return __builtin_ctzll(bits); }
inline int trailing_zeros(uint32_t bits) { return __builtin_ctz(bits); }

// Unless it is inlined early, GCC finds that this has no effect, and drops the call.
ALWAYS_INLINE inline void prefetch(const void* place) { __builtin_prefetch(place); }

// For numbers in memory that other threads and processes use at the same time.
inline uint64_t load_relaxed(const uint64_t* place) { return __atomic_load_n(place, __ATOMIC_RELAXED); }
inline uint64_t load_acquire(const uint64_t* place) { return __atomic_load_n(place, __ATOMIC_ACQUIRE); }
inline void store_release(uint64_t* place, uint64_t value) { __atomic_store_n(place, value, __ATOMIC_RELEASE); }

// The baseline is what every CPU of the architecture has: SSE2 on x86-64, NEON on aarch64.
enum class InstructionSet { BASELINE, AVX2, AVX512 };

inline InstructionSet widest_instruction_set() {
#if defined(X86_64)
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) return InstructionSet::AVX512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi")) return InstructionSet::AVX2;
#endif
    return InstructionSet::BASELINE;
}

#if defined(_WIN32)
// The strtod of msvcrt.dll rounds some long numbers wrongly.
inline double nearest_double(const char* text) { return __mingw_strtod(text, nullptr); }
inline int after_fork(void (*)()) { return 0; }
#else
inline double nearest_double(const char* text) { return std::strtod(text, nullptr); }
inline int after_fork(void (*in_child)()) { return pthread_atfork(nullptr, nullptr, in_child); }
#endif

#if defined(X86_64)
// The instructions for bytes and bits that AVX-512 gained with Ice Lake and Zen 4.
inline bool has_later_avx512() { return __builtin_cpu_supports("avx512vbmi2") && __builtin_cpu_supports("avx512bitalg"); }
#endif

}  // namespace h5pack
