// The conversions of NVIDIA's GPUs, written in PTX so that NVRTC needs no toolkit.

#if __CUDA_ARCH__
HELPER float ptx_widen_float16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
HELPER u16 ptx_narrow_float16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#define WIDEN_FLOAT16 ptx_widen_float16
#define NARROW_FLOAT16 ptx_narrow_float16
#endif

#if __CUDA_ARCH__ >= 800
HELPER u16 ptx_narrow_bfloat16(float value) {
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#define NARROW_BFLOAT16 ptx_narrow_bfloat16
#endif

// These convert a pair. Both bytes get the same value, and one is kept.
#if __CUDA_ARCH__ >= 900
HELPER u8 ptx_narrow_e4m3(float value) {
    u16 bits;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(bits) : "f"(value));
    return (u8)bits;
}
HELPER u8 ptx_narrow_e5m2(float value) {
    u16 bits;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(bits) : "f"(value));
    return (u8)bits;
}
#define NARROW_E4M3 ptx_narrow_e4m3
#define NARROW_E5M2 ptx_narrow_e5m2
#endif
