// What every kernel may use. NVRTC has no standard headers, and CUDA's own would double the time of a compile.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

#define INLINE __device__ __forceinline__

// `Bits` is as wide as the type. `Wrapping` is never promoted to a signed int, whose overflow is undefined.
template <int BYTES> struct Unsigned;
template <> struct Unsigned<1> { typedef u8 Bits; typedef u32 Wrapping; };
template <> struct Unsigned<2> { typedef u16 Bits; typedef u32 Wrapping; };
template <> struct Unsigned<4> { typedef u32 Bits; typedef u32 Wrapping; };
template <> struct Unsigned<8> { typedef u64 Bits; typedef u64 Wrapping; };
template <class T> using Bits = typename Unsigned<sizeof(T)>::Bits;
template <class T> using Wrapping = typename Unsigned<sizeof(T)>::Wrapping;

template <class To, class From> __device__ inline To bitcast(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

// Arithmetic with NumPy's meaning.

template <class T> __device__ inline T maximum(T x, T y) { return x > y || x != x ? x : y; }
template <class T> __device__ inline T minimum(T x, T y) { return x < y || x != x ? x : y; }

// One instruction in place of three. It takes -0 for less than +0, where `maximum` and `minimum` give their second.
#if __CUDA_ARCH__ >= 800
INLINE float at_least(float x, float y) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y)); return x; }
INLINE float at_most(float x, float y) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y)); return x; }
#else
INLINE float at_least(float x, float y) { return x == 0 && y == 0 ? x + y : maximum(x, y); }
INLINE float at_most(float x, float y) { return x == 0 && y == 0 ? -(-x - y) : minimum(x, y); }
#endif

template <class T> __device__ inline T int_add(T x, T y) { return T(Wrapping<T>(x) + Wrapping<T>(y)); }
template <class T> __device__ inline T int_sub(T x, T y) { return T(Wrapping<T>(x) - Wrapping<T>(y)); }
template <class T> __device__ inline T int_mul(T x, T y) { return T(Wrapping<T>(x) * Wrapping<T>(y)); }
template <class T> __device__ inline bool is_negative(T x) { return !(x > 0) && x != 0; }
template <class T> __device__ inline bool is_minus_one(T x) { return is_negative(x) && x == T(-1); }
template <class T> __device__ inline T int_neg(T x) { return int_sub(T(0), x); }
template <class T> __device__ inline T int_abs(T x) { return is_negative(x) ? int_neg(x) : x; }
template <class T> __device__ inline T int_quot(T x, T y) { return !y ? 0 : is_minus_one(y) ? int_neg(x) : x / y; }
template <class T> __device__ inline T int_rem(T x, T y) { return !y || is_minus_one(y) ? 0 : x % y; }
template <class T> __device__ inline T int_popcount(T x) { return __popcll(Bits<T>(x)); }

template <class T> __device__ inline T int_shl(T x, T n) {
  return Bits<T>(n) < 8 * sizeof(T) ? Wrapping<T>(x) << n : 0;
}

template <class T> __device__ inline T int_shr(T x, T n) {
  return Bits<T>(n) < 8 * sizeof(T) ? x >> n : is_negative(x) ? T(-1) : 0;
}

template <class T> __device__ inline T int_pow(T base, T exponent) {
  if (is_negative(exponent) && base != 1 && !is_minus_one(base)) return 0;
  T power = 1;
  for (Bits<T> rest = exponent; rest; rest >>= 1, base = int_mul(base, base))
    if (rest & 1) power = int_mul(power, base);
  return power;
}

template <class T> __device__ inline T floor_div(T x, T y) { return x / y - (x % y < 0); }
template <class T> __device__ inline T floor_mod(T x, T y) { return x % y + (x % y < 0 ? y : 0); }

// Casts. Out of range, x86-64 gives the least integer, where a GPU would saturate.

template <class F> __device__ inline i32 to_i32(F x) { return x >= F(-0x1p31) && x < F(0x1p31) ? i32(x) : 1u << 31; }
template <class F> __device__ inline i64 to_i64(F x) { return x >= F(-0x1p63) && x < F(0x1p63) ? i64(x) : 1ull << 63; }
template <class F> __device__ inline u64 to_u64(F x) {
  return x >= F(0x1p63) ? to_i64(x - F(0x1p63)) ^ 1ull << 63 : to_i64(x);
}

// From bfloat16, all that is out of range gives 0, as in ml_dtypes.
template <class T> __device__ inline T or_zero(float x, float least, float end) {
  return x >= least && x < end ? T(x) : T(0);
}

// Rounds to the neighbour whose last bit is set. Rounding that to half precision equals rounding `x` to it directly.
__device__ inline float round_to_odd(double x) {
  const float nearest = float(x);
  if (double(nearest) == x || x != x) return nearest;
  return bitcast<float>((bitcast<u32>(nearest) - (fabs(double(nearest)) > fabs(x))) | 1u);
}

// A double holds 53 bits, so the last 11 of a longer integer are first rounded to odd in their turn.
template <class T> __device__ inline float integer_to_odd(T x) {
  if (sizeof(T) < 8 || u64(int_abs(x)) >> 53 == 0) return round_to_odd(double(x));
  return round_to_odd(double((x | (x & 0x7ff) + 0x7ff) & ~T(0x7ff)));
}

__device__ inline float to_float(bf16 x) { return bitcast<float>(u32(x.bits) << 16); }

__device__ inline float to_float(f16 x) {
#ifdef __CUDA_ARCH__
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
#else
  return half_bits_to_float(x.bits);
#endif
}

__device__ inline f16 to_f16(float x) {
  f16 y;
#ifdef __CUDA_ARCH__
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
#else
  y.bits = float_to_half_bits(x);
#endif
  return y;
}

__device__ inline bf16 to_bf16(float x) {
  bf16 y;
#if __CUDA_ARCH__ >= 800
  u32 pair;  // Converting a pair is plain arithmetic. The conversion of one number has a quarter of its throughput.
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
  y.bits = pair >> 16;
#else
  const u32 bits = bitcast<u32>(x);
  y.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  return y;
}

// Memory. A pack moves in one instruction, of up to 128 bits. Where there is a `count`, only so many elements exist.

template <class T, int N> struct __align__(sizeof(T) * N) Pack { T at[N]; };
template <int N> struct Pointers { void* at[N]; };

// Numbers from the host travel with a launch. An address too small to be a real one is an offset into them.
template <int BYTES> struct __align__(16) Numbers { u8 bytes[BYTES]; };
template <class T, int BYTES> INLINE const T* located(const T* address, const Numbers<BYTES>& numbers) {
  return u64(address) < BYTES ? (const T*)(numbers.bytes + u64(address)) : address;
}

template <int N, class T> INLINE Pack<T, N> load(const T* address) { return *(const Pack<T, N>*)address; }
template <int N, class T> INLINE void store(T* address, const Pack<T, N>& pack) { *(Pack<T, N>*)address = pack; }

template <int N, class T> INLINE Pack<T, N> load(const T* address, int count) {
  if (count == N) return load<N>(address);
  Pack<T, N> pack = {};
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (i < count) pack.at[i] = address[i];
  return pack;
}

template <int N, class T> INLINE void store(T* address, const Pack<T, N>& pack, int count) {
  if (count == N) return store(address, pack);
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (i < count) address[i] = pack.at[i];
}

// Of several threads that store to one address, any may win.
template <class T> INLINE void store_any(T* address, T value) { *(volatile Bits<T>*)address = bitcast<Bits<T>>(value); }

// An element of under 4 bytes is swapped together with the rest of its word.
template <class T, class Combine> __device__ inline void atomic_combine(T* address, T value, Combine combine) {
  typedef Wrapping<T> Word;
  const int offset = u64(address) % sizeof(Word);
  Word* word = (Word*)((char*)address - offset);
  const Word others = ~(Word(Bits<T>(-1)) << 8 * offset);
  for (Word expected = 0;;) {
    const T combined = combine(bitcast<T>(Bits<T>(expected >> 8 * offset)), value);
    const Word seen = atomicCAS(word, expected, (expected & others) | Word(bitcast<Bits<T>>(combined)) << 8 * offset);
    if (seen == expected) return;
    expected = seen;
  }
}

// The hardware's float atomic flushes subnormal operands and sums. Beside a term this large, a subnormal operand is
// lost in the rounding anyway, and a sum is either 0 or normal.
__device__ inline void atomic_add_float(float* address, float value) {
  if (!(fabsf(value) < 0x1p-100f))
    atomicAdd(address, value);
  else if (value != 0)
    atomic_combine(address, value, [](float x, float y) { return x + y; });
  else if (!bitcast<u32>(value))
    atomicCAS((u32*)address, 1u << 31, 0u);  // Zeros are common, and change only a negative zero.
}

// Reductions.

template <class T> INLINE void fill(T& x, T value) { x = value; }
template <class Row, int N, class T> INLINE void fill(Row (&array)[N], T value) {
#pragma unroll
  for (Row& row : array) fill(row, value);
}

template <class T> __device__ inline T read_lane(T value, int lane) {
  u32 words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof value);
#pragma unroll
  for (u32& word : words) word = __shfl_sync(~0u, word, lane);
  memcpy(&value, words, sizeof value);
  return value;
}

template <int WORDS> __device__ inline void* scratch() {
  __shared__ u64 words[WORDS];
  return words;
}

// Combines the values of each group of COUNT threads that lie STRIDE apart, and gives them all the same bits.
// All THREADS of the block must call it. The three are powers of two.
template <int COUNT, int STRIDE, int THREADS, class T, class Combine>
__device__ inline T combine_threads(T value, Combine combine) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  constexpr int SPAN = COUNT * STRIDE, LANES = SPAN < 32 ? SPAN : 32;
#pragma unroll
  for (int distance = STRIDE; distance < LANES; distance *= 2)
    value = combine(value, read_lane(value, lane ^ distance));
  if constexpr (SPAN > 32) {
    constexpr int GROUPS = STRIDE < 32 ? STRIDE : 32, GAP = STRIDE / GROUPS, WARPS = SPAN / 32 / GAP;
    T* shared = (T*)scratch<(THREADS / 32 * GROUPS * sizeof(T) + 7) / 8>();
    if (lane < GROUPS) shared[warp * GROUPS + lane] = value;
    __syncthreads();
    const T* first = shared + (warp - warp / GAP % WARPS * GAP) * GROUPS + lane % GROUPS;
    value = first[0];
#pragma unroll
    for (int i = 1; i < WARPS; ++i) value = combine(value, first[i * GAP * GROUPS]);
    __syncthreads();
  } else if constexpr (COUNT > 1) {
    value = read_lane(value, lane & ~(SPAN - STRIDE));  // The lanes may differ: maximum(0, -0) is not maximum(-0, 0).
  }
  return value;
}
