// What every kernel starts with. These files are at once CUDA, HIP, OpenCL C and plain C, and
// include nothing. A header for the language comes before them, and defines:
//
//   u8, u16, u32, u64, i64      integers
//   u128                        16 aligned bytes, with the u32 members x, y, z and w
//   WORD_OF(Element, count)     a type of that many elements, which moves in one access
//   KERNEL, HELPER              what precedes a kernel's name, and a helper's type
//   GLOBAL, SHARED              device memory, and the memory of one group (a thread block)
//   GROUP, THREAD, BARRIER()    the group's index, the thread's index in it, and their meeting point
//   MULTIPLY_HIGH(a, b)         the upper half of a product of two u32
//   LEADING_ZEROS(x)            of a u64
//   MAGNITUDE(x)                of an i64, as a u64
//   AS_FLOAT(x), AS_BITS(x)     a u32 as a float, and back
//
// It may also name the hardware's conversions: see floats.h.
//
// A kernel takes its buffers and then one Plan, which plans.py packs. The host splits work into
// launches of at most 2^30 items, so an index has 32 bits and only a byte offset has 64.

#ifndef READ
#define READ(Type, address) (*(GLOBAL const Type *)(address))
#define WRITE(Type, address) (*(GLOBAL Type *)(address))
#endif

#define UNROLLED _Pragma("unroll")

// Division by a length that only the host knows, as a multiplication (Granlund and Montgomery).
typedef struct {
    u32 length, multiplier, shift, padding;
} Divisor;

// Exact below 2^31.
HELPER u32 divide(u32 index, Divisor by) {
    return (MULTIPLY_HIGH(index, by.multiplier) + index) >> by.shift;
}
