/* The GPU's instructions that apply.c needs and C lacks. */
#define KERNEL __attribute__((nvptx_kernel))

INLINE u32 thread_index(void) { return __nvvm_read_ptx_sreg_tid_x(); }
INLINE u32 threads(void) { return __nvvm_read_ptx_sreg_ntid_x(); }
INLINE u32 block_index(void) { return __nvvm_read_ptx_sreg_ctaid_x(); }
INLINE u32 blocks(void) { return __nvvm_read_ptx_sreg_nctaid_x(); }
INLINE u32 piece_index(void) { return __nvvm_read_ptx_sreg_ctaid_y(); }
INLINE u32 pieces(void) { return __nvvm_read_ptx_sreg_nctaid_y(); }

#define AT(type, address) (*(__attribute__((address_space(1))) type *)(address))

INLINE void await_block(void) { __syncthreads(); }
INLINE void fence_gpu(void) { __nvvm_membar_gl(); }
INLINE void fence_system(void) { __nvvm_membar_sys(); }

/* Counts up to `last`, and then starts again at zero. Gives the old count. */
INLINE u32 count_up(u32 *counter, u32 last) { return __nvvm_atom_inc_gen_ui(counter, last); }

/* The atomics have the system's scope, since the memory may be another GPU's. Each gives the old value. */
#define ATOMIC_ADD(name, type, instruction, constraint)                                       \
    INLINE type name(u64 address, type value) {                                               \
        __asm__ volatile("atom.sys.global.add." instruction " %0, [%1], %0;"                  \
                         : "+" constraint(value) : "l"(address) : "memory");                  \
        return value;                                                                         \
    }
ATOMIC_ADD(add_u32, u32, "u32", "r")
ATOMIC_ADD(add_u64, u64, "u64", "l")
ATOMIC_ADD(add_f32, float, "f32", "f") /* It takes subnormal operands and sums for zero. */
ATOMIC_ADD(add_f64, double, "f64", "d")

#define ATOMIC_SWAP(name, type, instruction, constraint)                                      \
    INLINE type name(u64 address, type expected, type value) {                                \
        __asm__ volatile("atom.sys.global.cas." instruction " %0, [%1], %2, %0;"              \
                         : "+" constraint(value) : "l"(address), constraint(expected) : "memory"); \
        return value;                                                                         \
    }
ATOMIC_SWAP(swap_u32, u32, "b32", "r")
ATOMIC_SWAP(swap_u64, u64, "b64", "l")
