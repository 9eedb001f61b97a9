// How generated code describes a program to the driver, and what the driver gives its fused phases.
#pragma once
#include "subnormals.h"
#include "sums.h"

#define EXPORT __attribute__((visibility("default")))
#define FLOOR_DIVIDE(a, b) (((a) - ((a) % (b) + (b)) % (b)) / (b))
#define PADDED(width) (((width) + 15) / 16 * 16)  // whole vectors on any machine

// `Buffer.storage` of cellgen/ir/buffers.py. A carry appears twice: as a wave reads it and as a wave writes it.
typedef enum {
    WEIGHT,
    WEIGHT_GRAD,
    INPUT,
    INPUT_GRAD,
    OUTPUT,
    OUTPUT_GRAD,
    SAVED,
    BLOCK,
    WAVE,
    CARRY_IN,
    CARRY_OUT
} Role;

typedef struct {
    Role role;
    int on_edges, by_slot, by_sequence;  // its `Per`, unless that is a step or the call
    // Among the weights, inputs, outputs, saved values or states. A temporary has -1, or the input's gradient that it
    // is only for, among the buffers.
    int index;
    int64_t width, height;  // only a matrix has a height
} Buffer;

INLINE int is_read(const Buffer *buffer) { return buffer->role == INPUT || buffer->role == OUTPUT_GRAD; }
INLINE int is_callers_by_step(const Buffer *buffer) {
    return buffer->role >= INPUT && buffer->role <= OUTPUT_GRAD && !buffer->by_sequence;
}

// Where a buffer's rows are for one thread, now. An absent buffer has stride 0 and a dummy row, of zeros if read.
typedef struct {
    real *data;
    int64_t stride, origin;
    const int64_t *rows;  // the caller's row of each row in running order, if they differ
} View;

INLINE real *row_of(const View *view, int64_t row) {
    return view->data + ((view->rows ? view->rows[row] : row) - view->origin) * view->stride;
}

INLINE void fetch(const real *at) { __builtin_prefetch(at, 0, 2); }  // into the second-level cache
#define STREAM_AHEAD (4096 / sizeof(real))

// How many of a length's positions a sequence has. Nothing is read out of bounds, whatever the number is.
INLINE int64_t own_count(const real *count, int64_t capacity) {
    return *count >= capacity ? capacity : *count > 0 ? (int64_t)*count : 0;
}

typedef struct {
    const real *data;
    int64_t down, across;  // strides
} Matrix;

// `result = left @ right`. The result is in scratch memory, whose rows are whole vectors.
typedef struct {
    Matrix result, left, right;
    int64_t height, depth, width;
} ValueProduct;

typedef struct {
    const View *views;  // by buffer
    LongSum *sums;      // by buffer, for the gradients of weights
    real *scratch;
    const int64_t *lengths, *child_starts, *children, *parent_starts, *parent_edges;
    void (*multiply_tiles)(const ValueProduct *product, Subnormals subnormals);
    Subnormals subnormals;
    int64_t first_tile, last_tile;  // of a split phase: those that this thread runs
} Frame;

// The sizes are constants here, so a small product compiles to a few instructions.
INLINE void multiply_values(const Frame *frame, const ValueProduct p) {
    if (p.height * p.depth * PADDED(p.width) > 1024) return frame->multiply_tiles(&p, frame->subnormals);
    for (int64_t j = 0; j < p.width; j += LANES)
        for (int64_t i = 0; i < p.height; i++) {
            const int count = lanes_at(j, p.width);
            vec sum = splat(0);
            for (int64_t k = 0; k < p.depth; k++) {
                const real *from = p.right.data + k * p.right.down + j * p.right.across;
                sum += p.left.data[i * p.left.down + k * p.left.across] *
                       (p.right.across == 1 ? load(from, count) : load_apart(from, p.right.across, count));
            }
            store((real *)p.result.data + i * p.result.down + j, sum, LANES);
        }
}

typedef enum { ROWS, PRODUCT, WEIGHT_GRADIENT } PhaseKind;

typedef enum { LEFT_NUMBERS, LEFT_ONE, LEFT_ONE_HOT } Left;  // as in cellgen/ir/ops.py

typedef struct {
    int buffer, own;  // `own` is -1, or the buffer that says how many of the columns a sequence has
    int64_t offset, width;
} Columns;

typedef struct {
    PhaseKind kind;
    void (*run)(const Frame *frame, int64_t first, int64_t last);
    int64_t scratch, tiles;  // `tiles` is 0 unless it is split
    int result, weight;
    Columns operand, gradient;
    Left left;
    int64_t groups;
    int transposed, skip_leaves;
    int keeps_states;   // each tile reads and writes only its own part of the states
    int barrier;        // the team must finish it before the next phase starts
    const int *serves;  // the optional buffers that it is for, ending in -1; null if it is always needed
} Phase;

// A whole narrow program, for some steps of `count` sequences from `slot` on.
typedef void (*Across)(const Frame *frame, int64_t slot, int count, int64_t steps);

typedef struct Program {
    int backward;
    const struct Program *replay;  // the forward program, or a form of it that only saves
    Subnormals subnormals;          // in products
    const int64_t *lengths;
    int weights, inputs, states, outputs;  // the tensors of a call
    int buffer_count, saved_count;
    const Buffer *buffers, *saved;
    int loop_start, loop_end, phase_count;
    const Phase *phases;
    Across across;  // instead of phases
} Program;
