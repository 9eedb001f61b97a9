// Functions on vectors. Each passes NaN on and is right at the infinities; tests/backends/c/test_c_maths.py bounds
// their errors.
#pragma once
#include "vector.h"

#define FRACTION_BITS BY_TYPE(23, 52)
#define EXPONENT_BIAS BY_TYPE(127, 1023)
#define ROUNDER ((real)BY_TYPE(0x1.8p23, 0x1.8p52))  // adding it leaves a rounded integer in the low bits
// ln 2 in two parts; the first is short enough that its product with an exponent is exact.
#define LN2_HIGH ((real)BY_TYPE(0x1.62e4p-1, 0x1.62e42fee00000p-1))
#define LN2_LOW ((real)BY_TYPE(1.4286068203094172e-6, 1.9082149292705877e-10))
#define PI 3.14159265358979323846

#define LANE_BY_LANE(name, function)                                         \
    static __attribute__((noinline, unused)) vec name(vec x) {               \
        for (int i = 0; i < LANES; i++) x[i] = (real)function((double)x[i]); \
        return x;                                                            \
    }

INLINE vec vec_sqrt(vec x) {
#if VECTOR_BYTES > 16  // the compilers' builtins differ, and <immintrin.h> doubles the build time
    __asm__("vsqrtp" BY_TYPE("s", "d") " %1, %0" : "=v"(x) : "v"(x));
#else
    UNROLL for (int i = 0; i < LANES; i++) x[i] = BY_TYPE(__builtin_sqrtf, __builtin_sqrt)(x[i]);
#endif
    return x;
}

INLINE vec clamped(vec x, real low, real high) { return smaller(splat(high), larger(splat(low), x)); }

INLINE vec with_sign_of(vec source, vec x) { return (vec)((ivec)x ^ ((ivec)source & (ivec)splat(-0.0))); }

// Halves go to the even neighbour.
INLINE vec vec_round(vec x) {
    const real whole = BY_TYPE(0x1p23, 0x1p52);  // from here on no number has a fraction
    vec size = vec_abs(x);
    return with_sign_of(x, choose(size < whole, (size + whole) - whole, size));
}

INLINE vec vec_floor(vec x) { return vec_round(x) - truth(vec_round(x) > x); }
INLINE vec vec_ceil(vec x) { return -vec_floor(-x); }
INLINE vec vec_trunc(vec x) { return with_sign_of(x, vec_floor(vec_abs(x))); }

static __attribute__((noinline, unused)) vec far_fmod(vec a, vec b) {
    for (int i = 0; i < LANES; i++) a[i] = (real)__builtin_fmod(a[i], b[i]);
    return a;
}

// A fused multiply-add gives the exact remainder, as long as the quotient is at most 1 off.
INLINE vec vec_fmod(vec a, vec b) {
    const vec top = vec_abs(a), bottom = vec_abs(b), times = vec_round(top / bottom);
    const ivec is_far = (ivec)(times >= (real)BY_TYPE(0x1p22, 0x1p51)) & (ivec)(bottom != 0);
    lane_int any_far = 0;
    vec rest;
    UNROLL for (int i = 0; i < LANES; i++) any_far |= is_far[i];
    if (__builtin_expect(any_far != 0, 0)) return far_fmod(a, b);
    UNROLL for (int i = 0; i < LANES; i++) rest[i] = BY_TYPE(__builtin_fmaf, __builtin_fma)(-times[i], bottom[i], top[i]);
    return with_sign_of(a, choose(top < bottom, top, choose(rest < 0, rest + bottom, rest)));
}

// These two round the quotient down, in the steps that torch takes.
INLINE vec vec_remainder(vec a, vec b) {
    const vec rest = vec_fmod(a, b);
    return choose((rest != 0) & ((b < 0) != (rest < 0)), rest + b, rest);
}

INLINE vec vec_floor_divide(vec a, vec b) {
    const vec rest = vec_fmod(a, b), near = (a - rest) / b - truth((rest != 0) & ((b < 0) != (rest < 0)));
    const vec whole = vec_floor(near) + truth(near - vec_floor(near) > (real)0.5);
    return choose(b == 0, a / b, choose(near == 0, with_sign_of(a / b, splat(0)), whole));
}

INLINE vec vec_to_float32(vec x) {
    typedef float floats __attribute__((vector_size(LANES * sizeof(float))));
    return __builtin_convertvector(__builtin_convertvector(x, floats), vec);
}

// The nearest number of a format with so many bits of fraction and this range, by way of float32 as in torch.
INLINE vec shortened(vec x, int fraction_bits, real smallest_normal, real largest) {
    const int dropped = FRACTION_BITS - fraction_bits;
    const lane_bits unit = (lane_bits)1 << dropped;
    const real shift = smallest_normal * (real)unit;  // its last bit is worth the smallest subnormal number
    vec size = vec_abs(vec_to_float32(x));
    vec normal = (vec)(((uvec)size + (unit / 2 - 1) + (((uvec)size >> dropped) & 1)) & ~(unit - 1));
    size = choose(size >= smallest_normal, normal, (size + shift) - shift);
    return with_sign_of(x, choose(size > largest, splat(INF), size));
}

INLINE vec vec_to_float16(vec x) { return shortened(x, 10, 0x1p-14, 65504); }
INLINE vec vec_to_bfloat16(vec x) { return shortened(x, 7, 0x1p-126, 0x1.fep127); }

// The sum of `coefficients[i] * x^i`.
INLINE vec polynomial(vec x, const double *coefficients, int count) {
    vec total = splat((real)coefficients[count - 1]);
    UNROLL for (int i = count - 2; i >= 0; i--) total = total * x + (real)coefficients[i];
    return total;
}

static const double INVERSE_FACTORIALS[] = {// from 1 / 2!
                                            1. / 2,       1. / 6,        1. / 24,        1. / 120,
                                            1. / 720,     1. / 5040,     1. / 40320,     1. / 362880,
                                            1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800};
static const double INVERSE_ODDS[] = {
    // from 1 / 3
    1. / 3, 1. / 5, 1. / 7, 1. / 9, 1. / 11, 1. / 13, 1. / 15, 1. / 17, 1. / 19, 1. / 21};

// exp(x) = 2^n * (1 + result), with n in the low bits of `*power`.
INLINE vec exp_fraction(vec x, uvec *power) {
    vec shifted = x * (real)1.4426950408889634 + ROUNDER, n = shifted - ROUNDER;
    vec rest = (x - n * LN2_HIGH) - n * LN2_LOW;
    *power = (uvec)shifted;
    // Terms are taken in pairs, which halves the chain of operations that wait for one another.
    const double *pair = INVERSE_FACTORIALS + BY_TYPE(4, 10);
    vec square = rest * rest, total = polynomial(rest, pair, 2);
    UNROLL for (int i = 0; i < BY_TYPE(2, 5); i++) total = total * square + polynomial(rest, pair -= 2, 2);
    return rest + square * total;
}

INLINE vec two_to(uvec power) { return (vec)((power + EXPONENT_BIAS) << FRACTION_BITS); }

INLINE vec vec_exp(vec x) {
    uvec power;
#if VECTOR_BYTES == 32  // the same bits in two thirds of the instructions, where every result is a normal number
    const vec is_normal = (vec)(vec_abs(x) < BY_TYPE(86, 707));
    if (__builtin_expect(__builtin_ia32_movmskps256((float __attribute__((vector_size(32))))is_normal) == 255, 1)) {
        const vec mantissa = exp_fraction(x, &power) + 1;
        return (vec)((uvec)mantissa + (power << FRACTION_BITS));
    }
#endif
    vec fraction = exp_fraction(clamped(x, BY_TYPE(-104, -746), BY_TYPE(89, 710)), &power);
    uvec half = (uvec)((ivec)(power - (uvec)splat(ROUNDER)) >> 1);  // two factors reach both ends of the range
    // Underflowing all the way to 0 is as slow as a subnormal result, and masked scores do it at every step.
    return (fraction + 1) * two_to(half) * choose(x < BY_TYPE(-104, -746), splat(0), two_to(power - half));
}

INLINE vec moderate_expm1(vec x) {  // for |x| <= 40
    uvec power;
    vec fraction = exp_fraction(x, &power), scale = two_to(power);
    return fraction * scale + (scale - 1);
}

// For a function that has the sign of its argument: a sum has turned -0 into 0.
INLINE vec signed_like(vec x, vec result) { return (vec)((ivec)result | ((ivec)x & (ivec)splat(-0.0))); }

INLINE vec vec_expm1(vec x) { return signed_like(x, choose(x > 40, vec_exp(x), moderate_expm1(clamped(x, -40, 40)))); }

INLINE vec vec_tanh(vec x) {
    vec grown = moderate_expm1(clamped(x + x, -40, 40));
    return signed_like(x, grown / (grown + 2));
}

INLINE vec vec_sigmoid(vec x) {
    uvec power;  // halved, the sum is still finite where the result is subnormal; at the upper bound it is infinite
    vec fraction = exp_fraction(clamped(-x, -80, BY_TYPE(89.4f, 710.4)), &power);
    return (real)0.5 / ((fraction + 1) * two_to(power - 1) + (real)0.5);
}

// A positive x is 2^n * result, with the result between sqrt(1/2) and sqrt(2).
INLINE vec log_fraction(vec x, vec *n) {
    ivec subnormal = (ivec)(x < SMALLEST_NORMAL);
    uvec bits = (uvec)choose(subnormal, x * (real)0x1p60, x);
    uvec power = (uvec)((ivec)(bits - (uvec)splat((real)0.70710678118654752)) >> FRACTION_BITS);
    *n = (vec)(power + (uvec)splat(ROUNDER)) - ROUNDER - choose(subnormal, splat(60), splat(0));
    return (vec)(bits - (power << FRACTION_BITS));
}

INLINE vec vec_log(vec x) {
    vec n, m = log_fraction(x, &n);
    vec s = (m - 1) / (m + 1), square = s * s;  // log(m) = 2 atanh(s)
    vec log_m = (m - 1) - s * ((m - 1) - 2 * square * polynomial(square, INVERSE_ODDS, BY_TYPE(4, 10)));
    vec special = choose(x == 0, splat(-INF), choose(x < 0, splat(NOT_A_NUMBER), x));
    return choose((x > 0) & (x < INF), n * LN2_HIGH + (log_m + n * LN2_LOW), special);
}

INLINE vec vec_log1p(vec x) {
    vec sum = x + 1, lost = (x - (sum - 1)) / sum;  // what rounding took from the sum, to first order
    return signed_like(x, vec_log(sum) + choose(lost == lost, lost, splat(0)));
}

INLINE vec vec_softplus(vec x) { return choose(x < 0, splat(0), x) + vec_log1p(vec_exp(-vec_abs(x))); }

#ifdef DOUBLE
LANE_BY_LANE(vec_erf, __builtin_erf)
LANE_BY_LANE(vec_atan, __builtin_atan)
LANE_BY_LANE(vec_sin, __builtin_sin)
LANE_BY_LANE(vec_cos, __builtin_cos)
#else
INLINE vec vec_erf(vec x) {
    // Its Taylor series near 0, and formula 7.1.26 of Abramowitz and Stegun elsewhere.
    static const double series[] = {1, -1. / 3, 1. / 10, -1. / 42, 1. / 216, -1. / 1320, 1. / 9360, -1. / 75600};
    static const double tail[] = {0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429};
    vec size = vec_abs(x), square = x * x;
    vec far = 1 - polynomial(1 / (1 + 0.3275911f * size), tail, 6) * vec_exp(-square);
    return choose(size < 0.8f, x * 1.1283791671f * polynomial(square, series, 8), with_sign_of(x, far));
}

INLINE vec vec_atan(vec x) {
    // Turning by an eighth or a quarter of a circle brings the argument within tan(pi / 8) of 0.
    vec size = vec_abs(x);
    ivec far = (ivec)(size > 2.41421356f), middle = (ivec)(size > 0.41421356f);
    vec top = choose(far, splat(-1), choose(middle, size - 1, size));
    vec t = top / choose(far, size, choose(middle, size + 1, splat(1))), square = t * t;
    vec turned = choose(far, splat((real)(PI / 2)), choose(middle, splat((real)(PI / 4)), splat(0)));
    return with_sign_of(x, turned + (t - t * square * polynomial(-square, INVERSE_ODDS, 8)));
}

LANE_BY_LANE(far_sin, __builtin_sin)
LANE_BY_LANE(far_cos, __builtin_cos)

// sin(x + quarters * pi / 2). The parts of pi / 2 are short enough for exact products while |x| < 1000.
INLINE vec turned_sin(vec x, lane_bits quarters) {
    static const double odd[] = {-1. / 6, 1. / 120, -1. / 5040, 1. / 362880};
    static const double even[] = {1, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800};
    if (!(max_of_lanes(vec_abs(x))[0] < 1000)) return quarters ? far_cos(x) : far_sin(x);
    vec shifted = x * (real)(2 / PI) + ROUNDER, n = shifted - ROUNDER;
    vec rest = ((x - n * 0x1.922p0f) + n * 0x1.2afp-18f) - n * (real)(PI / 2 - 0x1.922p0 + 0x1.2afp-18);
    vec square = rest * rest;
    uvec quadrant = (uvec)shifted + quarters;
    vec size =
        choose((quadrant & 1) != 0, polynomial(square, even, 6), rest + rest * square * polynomial(square, odd, 4));
    return with_sign_of((vec)(quadrant << 30), size);
}

INLINE vec vec_sin(vec x) { return turned_sin(x, 0); }
INLINE vec vec_cos(vec x) { return turned_sin(x, 1); }
#endif

// The first half of the digits, so that a product of two is exact.
INLINE vec head_of(vec x) { return (vec)((uvec)x >> BY_TYPE(12, 27) << BY_TYPE(12, 27)); }

// As for `vec_log`, but in two parts that have more digits between them, since an exponent magnifies the error.
INLINE vec long_log(vec x, vec *rest) {
    vec n, m = log_fraction(x, &n);
    vec inverse = 1 / (m + 1), s = (m - 1) * inverse, square = s * s;
    vec s_head = head_of(s), sum_head = head_of(m + 1);
    vec s_rest = (((m - 1) - s_head * sum_head) - s_head * (m - (sum_head - 1))) * inverse;
    vec small = 2 * (s_rest + s * square * polynomial(square, INVERSE_ODDS, BY_TYPE(5, 10))) + n * LN2_LOW;
    vec head = head_of(n * LN2_HIGH + 2 * s_head + small);
    *rest = ((n * LN2_HIGH - head) + 2 * s_head) + small;
    return head;
}

INLINE ivec is_whole(vec x) {
    const real all_whole = BY_TYPE(0x1p23, 0x1p52);
    return (ivec)(vec_abs(x) >= all_whole) | (ivec)((vec_abs(x) + all_whole) - all_whole == vec_abs(x));
}

INLINE vec vec_pow(vec x, vec y) {
    vec size = vec_abs(x), log_rest, log_head = long_log(size, &log_rest), y_head = head_of(y);
    vec large = y_head * log_head, small = (y - y_head) * log_head + y * log_rest, power = large + small;
    vec result = vec_exp(power);
    result += choose(result < INF, result * (small - (power - large)), splat(0));
    // Far out, and from a base of 0 or infinity, only the side matters.
    ivec ordinary = (ivec)(size > 0) & (ivec)(size < INF) & (ivec)(vec_abs(large) < 1000);
    vec far = choose((x != x) | (y != y), x + y, choose((size > 1) == (y > 0), splat(INF), splat(0)));
    result = choose((y == 0) | (x == 1) | ((size == 1) & (y == y)), splat(1), choose(ordinary, result, far));
    ivec whole = is_whole(y), odd = whole & ~is_whole(y * (real)0.5);
    return choose(~whole & (ivec)(x < 0) & (ivec)(size < INF), splat(NOT_A_NUMBER),
                  with_sign_of((vec)((ivec)x & odd), result));
}

// The hash of runtime/noise.py.
typedef uint32_t hash_vec __attribute__((vector_size(LANES * 4)));
typedef int32_t signed_hash_vec __attribute__((vector_size(LANES * 4)));

#define MIX(bits) (bits ^= bits >> 16, bits *= 0x7FEB352Du, bits ^= bits >> 15, bits *= 0x846CA68Bu, bits ^= bits >> 16)

// The lanes are the columns from `column` on, `step` apart.
INLINE vec noise(vec first_key, vec second_key, uint32_t salt, int64_t column, uint32_t step) {
    hash_vec first = (hash_vec) __builtin_convertvector(first_key, signed_hash_vec) + salt * 0x85EBCA6Bu;
    MIX(first);
    hash_vec second = (hash_vec) __builtin_convertvector(second_key, signed_hash_vec) ^ first;
    MIX(second);
    hash_vec bits = (((hash_vec){EACH_LANE(LANE_ITSELF)} * step + (uint32_t)column) * 0x9E3779B1u + first) ^ second;
    MIX(bits);
    return __builtin_convertvector((signed_hash_vec)(bits >> 8), vec) * (real)0x1p-24;
}
