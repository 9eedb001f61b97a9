// Long sums. One running sum drifts by percents over a million terms, so terms are added in short runs, and each
// run joins a total without rounding: what the total cannot hold starts the next run.
#pragma once
#include "vector.h"

#define RUN_TERMS 64

INLINE void settle_lanes(vec *recent, vec *total) {
    const vec sum = *total + *recent, taken = sum - *total, lost = (*total - (sum - taken)) + (*recent - taken);
    *total = sum, *recent = choose(lost == lost, lost, splat(0));  // an infinite sum would make it NaN
}

// For a sum in registers, after the vector at `column` of a row. In a narrow row it compiles to nothing.
INLINE void settle_columns(vec *recent, vec *total, int64_t column, int64_t width) {
    if (width > RUN_TERMS * LANES && (column + LANES) % (RUN_TERMS * LANES) == 0) settle_lanes(recent, total);
}

INLINE vec sum_of_columns(vec recent, vec total, int64_t width) {
    return sum_of_lanes(width > RUN_TERMS * LANES ? total + recent : recent);
}

// Lanes whose number has `bit` clear get the sum of two lanes of the first vector, and the others of the second.
#define LANE_OWN(i) ((i) + ((i) & BIT ? LANES : 0))
#define LANE_OTHER(i) ((((i) ^ BIT) + ((i) & BIT ? LANES : 0)) % (2 * LANES))
#define FOLD_PAIRS(sums, bit)                                                                        \
    if (LANES > (bit)) {                                                                             \
        enum { BIT = (bit) % LANES };                                                                \
        UNROLL for (int i = 0; i < BIT; i++) sums[i] =                                               \
            SHUFFLE(sums[i], sums[i + BIT], LANE_OWN) + SHUFFLE(sums[i], sums[i + BIT], LANE_OTHER); \
    }

// Lane i of the result is the sum of the lanes of `sums[i]`.
INLINE vec sum_of_each(vec sums[LANES]) {
    FOLD_PAIRS(sums, 8) FOLD_PAIRS(sums, 4) FOLD_PAIRS(sums, 2) FOLD_PAIRS(sums, 1);
    return sums[0];
}

// As `sum_of_columns`, for row `i` of `count` whose sums go side by side in `to`. Folding many at once takes a third
// of the shuffles, so rows wait in `held`.
INLINE void sum_rows(real *to, vec held[LANES], int64_t i, int64_t count, vec recent, vec total, int64_t width) {
    const int64_t place = i & (LANES - 1);
    const vec sum = held[place] = width > RUN_TERMS * LANES ? total + recent : recent;
    if (count - (i - place) < LANES / 2) to[i] = sum_of_lanes(sum)[0];
    else if (place == LANES - 1 || i == count - 1) {
        vec sums[LANES];
        UNROLL for (int r = 0; r < LANES; r++) sums[r] = held[r <= place ? r : 0];
        store(to + i - place, sum_of_each(sums), LANES);
    }
}

// A short row's loop is unrolled, so that sums and maxima down its columns stay in registers.
#define VECTORS_IF_SHORT(width, most) ((width) <= (most) * LANES && (width) > 0 ? ((width) + LANES - 1) / LANES : 1)

typedef enum { BY_SUM, BY_MAX } Reduction;

INLINE vec combined(Reduction how, vec a, vec b) { return how == BY_SUM ? a + b : vec_maximum(b, a); }

INLINE void hold(Reduction how, vec *held, int vectors) {
    UNROLL for (int v = 0; v < vectors; v++) held[v] = splat(how == BY_SUM ? 0 : -INF);
}

INLINE void reduce_down(Reduction how, real *kept, vec *held, int vectors, int64_t column, int64_t width, vec term) {
    if (width <= vectors * LANES) held[column / LANES] = combined(how, held[column / LANES], term);
    else store(kept + column, combined(how, load(kept + column, LANES), term), LANES);
}

INLINE void release(Reduction how, real *kept, vec *held, int vectors, int64_t width) {
    if (width > vectors * LANES) return;
    UNROLL for (int v = 0; v < vectors; v++)
        store(kept + v * LANES, combined(how, load(kept + v * LANES, LANES), held[v]), LANES);
    hold(how, held, vectors);
}

// Cumulative sums of a row. They are added in double, as torch's are.
INLINE void running_sums(real *to, const real *from, int64_t stride, int64_t count, int reverse) {
    double total = 0;
    for (int64_t done = 0; done < count; done++) {
        const int64_t j = reverse ? count - 1 - done : done;
        to[j] = (real)(total += from[j * stride]);
    }
}

// A sum in memory. Terms are added to `recent`; a sum that stays short never touches `total`.
typedef struct {
    real *recent, *total;
    int64_t width, terms;
    int settled;  // `total` holds something
} LongSum;

static __attribute__((noinline, cold, unused)) void settle(LongSum *sum) {
    for (int64_t j = 0; j < sum->width; j += LANES) {
        const int count = lanes_at(j, sum->width);
        vec recent = load(sum->recent + j, count), total = sum->settled ? load(sum->total + j, count) : splat(0);
        settle_lanes(&recent, &total);
        store(sum->recent + j, recent, count), store(sum->total + j, total, count);
    }
    sum->terms = 0, sum->settled = 1;
}

INLINE void count_term(LongSum *sum) {
    if (++sum->terms == RUN_TERMS) settle(sum);
}

// Leaves the whole sum in `recent`.
INLINE void finish_sum(const LongSum *sum) {
    for (int64_t j = 0; sum->settled && j < sum->width; j += LANES)
        add_to(sum->recent + j, load(sum->total + j, lanes_at(j, sum->width)), lanes_at(j, sum->width));
}
