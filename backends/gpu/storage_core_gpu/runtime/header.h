// CUDA's and HIP's words for what the shared kernels need. A plugin adds its hardware's conversions.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
typedef struct __align__(16) { u32 x, y, z, w; } u128;
#define WORD_OF(Element, count) struct __align__(count * sizeof(Element)) { Element lanes[count]; }

#define KERNEL extern "C" __global__ void __launch_bounds__(GROUP_SIZE)
#define HELPER __device__ __forceinline__
#define GLOBAL
#define SHARED __shared__
#define GROUP ((u32)blockIdx.x)
#define THREAD ((u32)threadIdx.x)
#define BARRIER __syncthreads
#define MULTIPLY_HIGH __umulhi
#define LEADING_ZEROS(x) ((u32)__clzll((i64)(x)))
#define MAGNITUDE(x) ((x) < 0 ? 0 - (u64)(x) : (u64)(x))
#define AS_FLOAT __uint_as_float
#define AS_BITS __float_as_uint
#define AS_DOUBLE(x) __longlong_as_double((i64)(x))
#define AS_BITS64(x) ((u64)__double_as_longlong(x))
