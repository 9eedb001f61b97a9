// Vectors of the machine's width, in the extensions that gcc and clang share. Define DOUBLE for float64.
#pragma once
#include <stdint.h>

#ifdef __OPTIMIZE__
#define INLINE static inline __attribute__((always_inline))
#else  // inlining would take most of the time of an unoptimised build
#define INLINE static inline
#endif
#define UNROLL _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else  // NEON, SSE2, or whatever the compiler makes of it
#define VECTOR_BYTES 16
#endif

#ifdef DOUBLE
typedef double real;
typedef long long lane_int;
typedef unsigned long long lane_bits;
#define LANES (VECTOR_BYTES / 8)
#define BY_TYPE(for_float, for_double) for_double
#else
typedef float real;
typedef int lane_int;
typedef unsigned lane_bits;
#define LANES (VECTOR_BYTES / 4)
#define BY_TYPE(for_float, for_double) for_float
#endif

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef lane_int ivec __attribute__((vector_size(VECTOR_BYTES)));
typedef lane_bits uvec __attribute__((vector_size(VECTOR_BYTES)));
typedef real unaligned_vec __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real)), may_alias));

#if LANES == 16
#define EACH_LANE(f) \
    f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif LANES == 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#elif LANES == 4
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#else
#define EACH_LANE(f) f(0), f(1)
#endif

#ifdef __clang__
#define SHUFFLE(a, b, source) __builtin_shufflevector(a, b, EACH_LANE(source))
#else
#define SHUFFLE(a, b, source) __builtin_shuffle(a, b, (ivec){EACH_LANE(source)})
#endif
#define LANE_ITSELF(i) (i)
#define LANE_ZIP_LOW(i) ((i) / 2 + (i) % 2 * LANES)
#define LANE_ZIP_HIGH(i) (LANE_ZIP_LOW(i) + LANES / 2)
#define LANE_ACROSS_1(i) ((i) ^ 1)
#define LANE_ACROSS_2(i) (((i) ^ 2) % LANES)
#define LANE_ACROSS_4(i) (((i) ^ 4) % LANES)
#define LANE_ACROSS_8(i) (((i) ^ 8) % LANES)
#define LANE_NUMBERS ((ivec){EACH_LANE(LANE_ITSELF)})

#define INF ((real)__builtin_inf())
#define SMALLEST_NORMAL ((real)BY_TYPE(0x1p-126, 0x1p-1022))
#define NOT_A_NUMBER ((real)__builtin_nan(""))

INLINE vec splat(real x) { return x - (vec){0}; }  // subtracting 0 keeps the sign of a zero

// A product that no flag lets the compiler fuse into a sum, as it cannot see through the empty statement.
INLINE vec rounded(vec product) {
#if defined(__x86_64__)
    __asm__("" : "+v"(product));
#elif defined(__aarch64__)
    __asm__("" : "+w"(product));
#else
    __asm__("" : "+m"(product));
#endif
    return product;
}

#define choose(condition, a, b) choose_lanes((ivec)(condition), a, b)
INLINE vec choose_lanes(ivec condition, vec a, vec b) { return (vec)((condition & (ivec)a) | (~condition & (ivec)b)); }
#define truth(condition) choose(condition, splat(1), splat(0))
// `x != 0`, on the bits, so that the compiler can see through a `truth`.
#define is_set(x) (((ivec)(x) & ~(ivec)splat(-0.0)) != 0)

INLINE vec vec_abs(vec x) { return (vec)((ivec)x & ~(ivec)splat(-0.0)); }

// These give `b` if either is NaN.
#if VECTOR_BYTES > 16
#define EXTREME(name, instruction, beats)                                               \
    INLINE vec name(vec a, vec b) {                                                     \
        __asm__(instruction BY_TYPE("s", "d") " %2, %1, %0" : "=v"(a) : "v"(a), "v"(b)); \
        return a;                                                                       \
    }
#else
#define EXTREME(name, instruction, beats) \
    INLINE vec name(vec a, vec b) { return choose(a beats b, a, b); }
#endif
EXTREME(larger, "vmaxp", >)
EXTREME(smaller, "vminp", <)

// A lane with all bits set is NaN.
INLINE vec vec_maximum(vec a, vec b) { return (vec)((ivec)larger(a, b) | (ivec)(a != a)); }
INLINE vec vec_minimum(vec a, vec b) { return (vec)((ivec)smaller(a, b) | (ivec)(a != a)); }

// How many of `width` columns the vector at `column` holds. It is a constant when LANES divides the width.
INLINE int lanes_at(int64_t column, int64_t width) {
    return width % LANES == 0 || width - column >= LANES ? LANES : (int)(width - column);
}

// Lanes from `count` on are replaced by `fill`.
INLINE vec first_lanes(vec x, int count, real fill) {
    if (__builtin_constant_p(count) && count == LANES) return x;
    return choose(LANE_NUMBERS < (lane_int)count, x, splat(fill));
}

// Loads and stores touch the first `count` lanes only; a load leaves the others 0.
INLINE vec load(const real *from, int count) {
    if (__builtin_constant_p(count) && count == 1) return (vec){*from};
#if VECTOR_BYTES == 64
    if (__builtin_constant_p(count) && count == LANES) return *(const unaligned_vec *)from;
    return BY_TYPE(__builtin_ia32_loadups512_mask, __builtin_ia32_loadupd512_mask)(from, splat(0), (1u << count) - 1);
#else
    if (__builtin_expect(count == LANES, 1)) return *(const unaligned_vec *)from;
#if VECTOR_BYTES == 32
    ivec wanted = (ivec)(LANE_NUMBERS < (lane_int)count);
    return BY_TYPE(__builtin_ia32_maskloadps256, __builtin_ia32_maskloadpd256)((const void *)from, wanted);
#else
#define LANE_LOADED(i) ((i) < count ? from[i] : 0)
    return (vec){EACH_LANE(LANE_LOADED)};
#endif
#endif
}

INLINE void store(real *to, vec x, int count) {
    if (__builtin_constant_p(count) && count == 1) {
        *to = x[0];
        return;
    }
#if VECTOR_BYTES == 64
    if (__builtin_constant_p(count) && count == LANES) *(unaligned_vec *)to = x;
    else BY_TYPE(__builtin_ia32_storeups512_mask, __builtin_ia32_storeupd512_mask)(to, x, (1u << count) - 1);
#else
    if (__builtin_expect(count == LANES, 1)) {
        *(unaligned_vec *)to = x;
        return;
    }
#if VECTOR_BYTES == 32
    ivec wanted = (ivec)(LANE_NUMBERS < (lane_int)count);
    BY_TYPE(__builtin_ia32_maskstoreps256, __builtin_ia32_maskstorepd256)((void *)to, wanted, x);
#else
    UNROLL for (int i = 0; i < LANES - 1; i++) if (i < count) to[i] = x[i];
#endif
#endif
}

INLINE void add_to(real *to, vec x, int count) { store(to, load(to, count) + x, count); }

INLINE vec load_apart(const real *from, int64_t stride, int count) {
#define LANE_EVEN(i) (2 * (i) + (2 * (i) >= LANES))
    if (__builtin_constant_p(stride * count) && stride == 2 && count == LANES)  // as for the parts of complex numbers
        return SHUFFLE(load(from, LANES), load(from + LANES - 1, LANES), LANE_EVEN);
#define LANE_APART(i) ((i) < count ? from[(i)*stride] : 0)
    return (vec){EACH_LANE(LANE_APART)};
}

INLINE void store_apart(real *to, int64_t stride, vec x, int count) {
    for (int i = 0; i < count; i++) to[i * stride] = x[i];
}

// Stores or adds `a[0], b[0], a[1], b[1]` and so on.
INLINE void store_pairs(real *to, vec a, vec b, int count, int adds) {
    const vec low = SHUFFLE(a, b, LANE_ZIP_LOW), high = SHUFFLE(a, b, LANE_ZIP_HIGH);
    const int first = 2 * count < LANES ? 2 * count : LANES, rest = 2 * count - first;
    store(to, adds ? load(to, first) + low : low, first);
    if (rest) store(to + LANES, adds ? load(to + LANES, rest) + high : high, rest);
}

// Each lane is loaded `index * step` further on, or is 0 unless `0 <= index < limit`. With `alike`, all have one index.
INLINE vec gather(const real *from, vec index, int64_t step, int64_t limit, int64_t stride, int count, int alike) {
#define IS_INSIDE(i) (index[i] >= 0 && index[i] < limit)
    vec result = {0};
    if (alike && IS_INSIDE(0)) {
        from += (int64_t)index[0] * step;
        result = stride == 1 ? load(from, count) : stride ? load_apart(from, stride, count) : splat(*from);
    }
    for (int i = 0; !alike && i < count; i++)
        if (IS_INSIDE(i)) result[i] = from[(int64_t)index[i] * step + i * stride];
    return result;
}

// Its opposite, lane after lane, so that equal indices add up or else the last wins.
INLINE void scatter(real *to, vec index, int64_t step, int64_t limit, int64_t stride, int count, int alike, vec x,
                    int adds) {
    if (alike && stride == 1) {
        if (!IS_INSIDE(0)) return;
        to += (int64_t)index[0] * step;
        return store(to, adds ? load(to, count) + x : x, count);
    }
    for (int i = 0; i < count; i++)
        if (IS_INSIDE(i)) {
            real *at = to + (int64_t)index[i] * step + i * stride;
            *at = adds ? *at + x[i] : x[i];
        }
}

INLINE vec iota(int64_t first) { return (vec){EACH_LANE(LANE_ITSELF)} + (real)first; }

INLINE void transpose(vec square[LANES]) {
    vec zipped[LANES];
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = SHUFFLE(square[i], square[i + LANES / 2], LANE_ZIP_LOW);
            zipped[2 * i + 1] = SHUFFLE(square[i], square[i + LANES / 2], LANE_ZIP_HIGH);
        }
        UNROLL for (int i = 0; i < LANES; i++) square[i] = zipped[i];
    }
}

// The result is in every lane.
#define ACROSS_LANES(x, combine)                                 \
    if (LANES > 8) x = combine(x, SHUFFLE(x, x, LANE_ACROSS_8)); \
    if (LANES > 4) x = combine(x, SHUFFLE(x, x, LANE_ACROSS_4)); \
    if (LANES > 2) x = combine(x, SHUFFLE(x, x, LANE_ACROSS_2)); \
    return combine(x, SHUFFLE(x, x, LANE_ACROSS_1))
INLINE vec vec_add(vec a, vec b) { return a + b; }
INLINE vec sum_of_lanes(vec x) { ACROSS_LANES(x, vec_add); }
INLINE vec max_of_lanes(vec x) { ACROSS_LANES(x, vec_maximum); }
