// Running one piece of code with the widest vectors that this CPU has.
#pragma once

#include <cstddef>
#include <type_traits>

namespace h5pack {

// The baseline is what every CPU of the architecture has: SSE2 on x86-64, NEON on aarch64.
enum class InstructionSet { BASELINE, AVX2, AVX512 };

// The widest that the CPU has, unless a test has chosen another.
InstructionSet instruction_set();

template <size_t bytes>
using Width = std::integral_constant<size_t, bytes>;

#if defined(__x86_64__)
template <typename Code>
__attribute__((target("avx2"), flatten)) auto with_avx2(Code code) {
    return code(Width<32>());
}

template <typename Code>
__attribute__((target("avx512f,avx512bw,avx512vl"), flatten)) auto with_avx512(Code code) {
    return code(Width<64>());
}
#endif

// Calls `code(width)`, where width is the bytes in a vector. The code, with all that it calls, is compiled
// once for each instruction set.
template <typename Code>
auto vectorised(Code code) {
#if defined(__x86_64__)
    if (instruction_set() == InstructionSet::AVX512) return with_avx512(code);
    if (instruction_set() == InstructionSet::AVX2) return with_avx2(code);
#endif
    return code(Width<16>());
}

}  // namespace h5pack
