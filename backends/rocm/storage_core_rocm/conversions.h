// The conversions of AMD's GPUs. Only float16 has them on every model, and in one format.

#ifdef __HIP_DEVICE_COMPILE__
#define WIDEN_FLOAT16(bits) ((float)__builtin_bit_cast(_Float16, bits))
#define NARROW_FLOAT16(value) __builtin_bit_cast(u16, (_Float16)(value))
#endif
