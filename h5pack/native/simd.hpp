// Running one piece of code with the widest vectors that this CPU has.
#pragma once

#include "system.hpp"

#include <type_traits>

namespace h5pack {

// The widest that the CPU has, unless a test has chosen another.
InstructionSet instruction_set();

template <size_t bytes>
using Width = std::integral_constant<size_t, bytes>;

#if defined(X86_64)
template <typename Code>
TARGET("avx2") INLINE_CALLEES auto with_avx2(Code code) {
    return code(Width<32>());
}

template <typename Code>
TARGET("avx512f,avx512bw,avx512vl") INLINE_CALLEES auto with_avx512(Code code) {
    return code(Width<64>());
}
#endif

// Calls `code(width)`, where width is the bytes in a vector. The code, with all that it calls, is compiled
// once for each instruction set.
template <typename Code>
auto vectorised(Code code) {
#if defined(X86_64)
    if (instruction_set() == InstructionSet::AVX512) return with_avx512(code);
    if (instruction_set() == InstructionSet::AVX2) return with_avx2(code);
#endif
    return code(Width<16>());
}

}  // namespace h5pack
