// What CUDA C takes for granted, for g++. It includes no system header, so that a kernel compiles quickly.

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(...)
// Inlining gives each access an address of its own in the code, by which the accesses of a warp are matched.
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(n) __attribute__((aligned(n)))
// Shared arrays lie far apart, so that an overrun of one does not land in the next.
#define __shared__ static __attribute__((aligned(65536)))

struct uint3 { unsigned x, y, z; };
struct __align__(8) float2 { float x, y; };
struct __align__(16) float4 { float x, y, z, w; };
struct __align__(16) double2 { double x, y; };
struct __align__(16) int4 { int x, y, z, w; };

extern "C" {
unsigned sim_thread(), sim_block(), sim_threads(), sim_blocks();
unsigned sim_shuffle(unsigned mask, unsigned value, unsigned source_lane);
void sim_atomic(void* address, unsigned size);
bool sim_is_shared(void* address);
void __syncthreads();
float half_bits_to_float(unsigned short bits);
unsigned short float_to_half_bits(float value);
void* memcpy(void*, const void*, unsigned long);

#define UNARY(name) double name(double); float name##f(float);
#define BINARY(name) double name(double, double); float name##f(float, float);
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(sqrt) UNARY(cbrt) UNARY(exp) UNARY(exp2)
UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos)
UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh) UNARY(erf) UNARY(erfc)
UNARY(lgamma) BINARY(pow) BINARY(fmod) BINARY(atan2) BINARY(hypot) BINARY(copysign) BINARY(nextafter) BINARY(fmax)
BINARY(fmin)
#undef UNARY
#undef BINARY
double fma(double, double, double);
float fmaf(float, float, float);
}

#define threadIdx (uint3{sim_thread(), 0, 0})
#define blockIdx (uint3{sim_block(), 0, 0})
#define blockDim (uint3{sim_threads(), 1, 1})
#define gridDim (uint3{sim_blocks(), 1, 1})
#define __popcll __builtin_popcountll
#define UNWATCHED __attribute__((no_sanitize_thread))

template <class T> UNWATCHED T __shfl_sync(unsigned mask, T value, int lane) {
  union { T value; unsigned words[(sizeof(T) + 3) / 4]; } both = {value};
  for (unsigned& word : both.words) word = sim_shuffle(mask, word, lane & 31);
  return both.value;
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, sim_thread() ^ bits);
}

template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned distance) {
  return __shfl_sync(mask, value, sim_thread() % 32 + distance < 32 ? sim_thread() + distance : sim_thread());
}

template <class T> T sim_flushed(T x) { return x; }
inline float sim_flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

// Threads switch only at barriers and shuffles, so these are atomic as they stand.
template <class T> UNWATCHED T atomicAdd(T* address, T value) {
  sim_atomic(address, sizeof(T));
  const T old = *address;
  // In global memory, a device flushes subnormal floats here whatever the compiler's options.
  *address = sim_is_shared(address) ? old + value : sim_flushed(sim_flushed(old) + sim_flushed(value));
  return old;
}

template <class T> UNWATCHED T atomicCAS(T* address, T expected, T value) {
  sim_atomic(address, sizeof(T));
  const T old = *address;
  if (old == expected) *address = value;
  return old;
}

template <int... I> struct Positions {};

template <class... A, int... I> UNWATCHED void sim_unpack(void (*kernel)(A...), void** arguments, Positions<I...>) {
  kernel(*static_cast<A*>(arguments[I])...);
}

template <class... A> void sim_call(void (*kernel)(A...), void** arguments) {
  sim_unpack(kernel, arguments, Positions<__integer_pack(int(sizeof...(A)))...>{});
}

// The way into a kernel, which takes its arguments as cuLaunchKernel does.
#define SIMULATE(kernel) extern "C" void sim_enter_##kernel(void** arguments) { sim_call(kernel, arguments); }
