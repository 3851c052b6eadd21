// OpenCL C's words for what the shared kernels need. It names no conversions of the hardware's,
// since a device may flush subnormals and may lack both float16 and float64.

#define u8 uchar
#define u16 ushort
#define u32 uint
#define u64 ulong
#define i64 long
#define u128 uint4
#define JOIN(a, b) a##b
#define WORD_OF(Element, count) JOIN(Element, count)

#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) void
#define HELPER __attribute__((always_inline))
#define GLOBAL global
#define SHARED local
#define GROUP ((u32)get_group_id(0))
#define THREAD ((u32)get_local_id(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define MULTIPLY_HIGH(a, b) ((u32)((u64)(a) * (b) >> 32))
#define LEADING_ZEROS(x) ((u32)clz(x))
#define MAGNITUDE abs
#define AS_FLOAT as_float
#define AS_BITS as_uint
