// Stands in for a library that Wine 8 lacks. Extensions written in Rust, such as the tests'
// safetensors, take their random seeds from it. The product does not use it.

#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *bytes, SIZE_T count) {
    return RtlGenRandom(bytes, (ULONG)count);
}
