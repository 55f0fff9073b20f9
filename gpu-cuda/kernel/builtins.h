/* What CUDA's headers would give the kernels. Without those, clang builds PTX that drivers as old as CUDA 11 load. */
#include <__clang_cuda_builtin_vars.h>

#define __CUDACC__
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
#define memcpy __builtin_memcpy

#define BUILTIN static __device__ __forceinline__

BUILTIN bool __isGlobal(const void *pointer) { return __nvvm_isspacep_global(pointer); }
BUILTIN int __popc(unsigned bits) { return __builtin_popcount(bits); }
BUILTIN unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __nvvm_mulhi_ull(a, b); }

BUILTIN void __threadfence() { __nvvm_membar_gl(); }
BUILTIN void __threadfence_system() { __nvvm_membar_sys(); }
BUILTIN void __nanosleep(unsigned time) { asm volatile("nanosleep.u32 %0;" ::"r"(time)); }
BUILTIN void __syncwarp(unsigned mask) { __nvvm_bar_warp_sync(mask); }
BUILTIN int __syncthreads_count(bool is_true) { return __nvvm_bar0_popc(is_true); }
BUILTIN unsigned __ballot_sync(unsigned mask, bool is_true) { return __nvvm_vote_ballot_sync(mask, is_true); }
BUILTIN unsigned long long __shfl_sync(unsigned mask, unsigned long long value, int lane) {
    unsigned low = __nvvm_shfl_sync_idx_i32(mask, value, lane, 31), high = __nvvm_shfl_sync_idx_i32(mask, value >> 32, lane, 31);
    return (unsigned long long)high << 32 | low;
}

#define ATOMIC(name, type, instruction, constraint)                                                              \
    BUILTIN type name(type *cell, type value) {                                                                  \
        asm volatile("atom." instruction " %0, [%1], %0;" : "+" constraint(value) : "l"(cell) : "memory");       \
        return value;                                                                                            \
    }
ATOMIC(atomicAdd, unsigned long long, "global.add.u64", "l")
ATOMIC(atomicMax, unsigned long long, "global.max.u64", "l")
ATOMIC(atomicInc, unsigned, "inc.u32", "r")
ATOMIC(atomicAdd_system, unsigned, "sys.global.add.u32", "r")
ATOMIC(atomicAdd_system, unsigned long long, "sys.global.add.u64", "l")
ATOMIC(atomicAdd_system, float, "sys.global.add.f32", "f")
ATOMIC(atomicAdd_system, double, "sys.global.add.f64", "d")

#define ATOMIC_SWAP(type, bits, constraint)                                                                      \
    BUILTIN type atomicCAS_system(type *cell, type expected, type value) {                                       \
        asm volatile("atom.sys.global.cas." bits " %0, [%1], %2, %0;"                                            \
                     : "+" constraint(value) : "l"(cell), constraint(expected) : "memory");                      \
        return value;                                                                                            \
    }
ATOMIC_SWAP(unsigned, "b32", "r")
ATOMIC_SWAP(unsigned long long, "b64", "l")

/* These are comments in the PTX. src/kernels.rs makes instructions of them for the GPUs that can overlap launches. */
BUILTIN void cudaGridDependencySynchronize() { asm volatile("// sm_90: griddepcontrol.wait;" ::: "memory"); }
BUILTIN void cudaTriggerProgrammaticLaunchCompletion() { asm volatile("// sm_90: griddepcontrol.launch_dependents;" ::: "memory"); }
