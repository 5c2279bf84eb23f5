{# Wraps a kernel body for CUDA. It needs no header, and makes the WGSL of `portable/` valid C++. #}
#define let const auto
#define var auto
#define workgroupBarrier __syncthreads
#define storageBarrier __syncthreads
#define subgroupShuffleXor(value, distance) __shfl_xor_sync(~0u, value, distance)
#define vec4f(...) make_float4(__VA_ARGS__)
#define DEVICE __device__ __forceinline__
typedef float f32;
typedef float4 vec4f;
typedef int i32;
typedef unsigned u32;
typedef long long integer;
typedef signed char i8;
typedef unsigned char u8;
template <class T> using atomic = T;
template <class T> DEVICE T atomicLoad(const T* at) { return *at; }
template <class T> DEVICE void atomicStore(T* at, T value) { *at = value; }

DEVICE int as_uniform(int thread, int value) { return value; }  // see webgpu/frame.wgsl
DEVICE f32 from_bits(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 to_bits(f32 x) { return __float_as_uint(x); }

struct f16 {
  unsigned short bits;
  f16() = default;
  DEVICE explicit f16(f32 x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  DEVICE explicit operator f32() const {
    f32 x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};
struct bf16 {
  unsigned short bits;
  bf16() = default;
  DEVICE explicit bf16(f32 x) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
    bits = x != x ? 0x7fff : (to_bits(x) + 0x7fffu + ((to_bits(x) >> 16) & 1u)) >> 16;
#endif
  }
  DEVICE explicit operator f32() const { return from_bits(u32(bits) << 16); }
};

// float8e4m3fn, which saturates. Scaled by 2^-120, a float32 has its exponent and mantissa.
DEVICE f32 round_to_f8(f32 x) {
  const u32 bits = to_bits(fminf(fmaxf(x, -448.0f), 448.0f));
  return !(fabsf(x) >= 0.015625f)
      ? rintf(x * 512.0f) / 512.0f
      : from_bits((bits + 0x7ffffu + (bits >> 20 & 1u)) >> 20 << 20);
}
struct f8 {
  u8 bits;
  f8() = default;
  DEVICE explicit f8(f32 x) {
    const u32 word = to_bits(round_to_f8(x) * 0x1p-120f);
    bits = (word >> 24 & 0x80u) | (word >> 20 & 0x7fu);
  }
  DEVICE explicit operator f32() const {
    return (bits & 0x7fu) == 0x7fu
        ? from_bits(0x7fc00000u)
        : from_bits((bits & 0x80u) << 24 | (bits & 0x7fu) << 20) * 0x1p120f;
  }
};

template <class T, int WIDTH> struct __align__(sizeof(T) * WIDTH) Vector { T at[WIDTH]; };
struct __align__(64) TensorMap { unsigned char opaque[128]; };

template <class T> DEVICE vec4f quad(const T* array, int index) {
  const Vector<T, 4> four = ((const Vector<T, 4>*)array)[index];
  return vec4f(f32(four.at[0]), f32(four.at[1]), f32(four.at[2]), f32(four.at[3]));
}
DEVICE vec4f operator*(f32 a, vec4f b) { return vec4f(a * b.x, a * b.y, a * b.z, a * b.w); }
DEVICE vec4f operator*(vec4f a, vec4f b) { return vec4f(a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w); }
DEVICE void operator+=(vec4f& a, vec4f b) { a.x += b.x, a.y += b.y, a.z += b.z, a.w += b.w; }
DEVICE f32 dot(vec4f a, vec4f b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
DEVICE u32 dot4U8Packed(u32 a, u32 b) { return __dp4a(a, b, 0u); }

// The numbers in one 16-byte load.
template <class T> DEVICE void unpack(uint4 raw, f32* numbers) {
  const u32 words[4] = {raw.x, raw.y, raw.z, raw.w};
#pragma unroll
  for (int i = 0; i < 4; i++) {
    if constexpr (sizeof(T) == 4) {
      numbers[i] = from_bits(words[i]);
    } else {
      T low, high;
      low.bits = words[i], high.bits = words[i] >> 16;
      numbers[2 * i] = f32(low), numbers[2 * i + 1] = f32(high);
    }
  }
}

// 16 bytes of weights. A step reads them once, so they are the first to leave the L2 cache, and state stays there.
// The load is not declared read-only, which would let the assembler move it past wait_for_inputs.
DEVICE uint4 streamed(const uint4* from) {
  uint4 to;
#if __CUDA_ARCH__ >= 800
  asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
               "ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 { %0, %1, %2, %3}, [%4], policy; }"
               : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w) : "l"(from));
#else
  to = __ldcs(from);
#endif
  return to;
}

DEVICE f32 over_warp(f32 value, int lanes = 32) {
#pragma unroll
  for (int distance = lanes / 2; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

DEVICE f32 over_block(f32 value) {
  __shared__ f32 warps[32];
  value = over_warp(value);
  __syncthreads();
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  return over_warp(threadIdx.x % 32 < {{ warps }} ? warps[threadIdx.x % 32] : 0.0f);
}

template <class T> DEVICE T select(T otherwise, T chosen, bool condition) { return condition ? chosen : otherwise; }
template <class T> DEVICE T floor_div(T a, T b) {
  T q = a / b;
  return q - T(q * b != a && (a < 0) != (b < 0));
}
DEVICE integer floor_mod(integer a, integer b) { return a - b * floor_div(a, b); }
DEVICE bool is_nan(f32 x) { return isnan(x); }
DEVICE bool is_infinite(f32 x) { return isinf(x); }
// fmaxf and fminf drop a NaN.
#if __CUDA_ARCH__ >= 800
DEVICE f32 greater_of(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE f32 lesser_of(f32 a, f32 b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#else
DEVICE f32 greater_of(f32 a, f32 b) { return isnan(a) || isnan(b) ? a + b : fmaxf(a, b); }
DEVICE f32 lesser_of(f32 a, f32 b) { return isnan(a) || isnan(b) ? a + b : fminf(a, b); }
#endif
DEVICE f32 round_even(f32 x) { return rintf(x); }
DEVICE f32 round_to_f16(f32 x) { return f32(f16(x)); }
DEVICE f32 round_to_bf16(f32 x) { return f32(bf16(x)); }
DEVICE integer round_to_i32(integer x) { return i32(x); }
// This division has no branch, so later loads can start.
DEVICE f32 sigmoid(f32 x) { return __fdividef(1.0f, 1.0f + expf(-x)); }
DEVICE f32 softplus(f32 x) { return fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x))); }
// 1 + erf(x) to within 4e-6, in a third of the instructions. The polynomial is fitted to log2(erfc), and only falls.
DEVICE f32 one_plus_erf(f32 x) {
  const f32 a = fabsf(x);
  f32 tail = a * (-1.62777984f + a * (-0.91941905f + a * (-0.14648533f + a * (0.027667368f - a * 0.0023946385f))));
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(tail));
  return x < 0.0f ? tail : 2.0f - tail;
}
DEVICE f32 hyperbolic(f32 x) { return tanhf(x); }
DEVICE f32 power(f32 x, f32 y) { return powf(x, y); }
DEVICE f32 sine(f32 x) { return sinf(x); }
DEVICE f32 cosine(f32 x) { return cosf(x); }

// From compute capability 9.0 a kernel starts while earlier ones run. Until it has waited, it may read only what no
// kernel of the same step writes, and may write nothing.
DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

extern "C" __global__ void {{ attributes }} kernel({{ parameters }}) {
{% if not starts_next_kernel %}
  let_next_kernel_start();
{% endif %}
{% if stacked and cluster_size > 1 %}
  const int launched = blockIdx.x / {{ cluster_size }}, thread = threadIdx.x;  // a cluster's blocks serve one request
{% elif stacked %}
  const int launched = blockIdx.x, thread = threadIdx.x;
{% else %}
  const int group = blockIdx.x, thread = threadIdx.x;
{% endif %}
{% for name, type, count in shared_arrays %}
  __shared__ {{ type }} {{ name }}[{{ count }}];
{% endfor %}
{% for name, value in lengths.items() %}
  const int {{ name }} = {{ value }};
{% endfor %}
{% if stacked and cluster_size > 1 %}
  const int group = launched / num_requests * {{ cluster_size }} + blockIdx.x % {{ cluster_size }};
{% elif stacked %}
  const int group = launched / num_requests;
{% endif %}
{% for name, start in pointer_moves.items() %}
  {{ name }} += {{ start }};
{% endfor %}
{% for line in sizes %}
  {{ line }}
{% endfor %}
{% for function in functions %}
{{ function }}
{% endfor %}
{% if is_portable %}
  wait_for_inputs();
  if (group >= GROUPS) return;
{% else %}
  if (group >= GROUPS) {  // a replay may have spare blocks
    if (group == 0) wait_for_inputs();  // as the next kernel waits only for this one
    return;
  }
{% endif %}
{{ body }}
}
