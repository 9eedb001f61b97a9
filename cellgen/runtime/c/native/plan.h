// Shares a call's rows among teams of threads, and puts each team's rows in running order.
//
// A team takes one direction and some of the sequences through all their steps, and never waits for another team.
// Within a team, products are split by columns and fused phases by rows.
#pragma once
#include <stdlib.h>

#include "products/products.h"
#include "threads.h"

#define CACHED_WEIGHT_BYTES (640 * 1024)                 // what stays in a core's second-level cache through a step
#define ROWS_THAT_HIDE_STREAMING (AMX_TILES ? 128 : 16)  // with fewer, a product waits for weights that are not cached
#define COPIED_WEIGHT_BYTES (32 << 20)  // each team has its own weights and gradients; this bounds them all
#define WIDEST_WAVE 256                 // of a forest, in nodes
#define WORK_PER_THREAD 150000          // multiply-adds in a call that pay for waking a thread
#define WORK_PER_BARRIER 30000          // and in a wave that pay for waiting on one
#ifndef WORK_PER_FEATURE                // the fuzzer raises it, so that tiny cells use threads
#define WORK_PER_FEATURE 16             // what a loaded or stored feature costs, in multiply-adds
#endif

// Written by runtime/c/backend.py. `tensors` has, for each direction, the weights, inputs, initial states, outputs
// and final states, and for a backward call their gradients after that.
typedef struct {
    int64_t threads, forked, on_main_thread;
    char *workspace;
    int64_t workspace_bytes, directions, first_reversed, rows, edges;
    char *saved;
    int64_t blocks;        // if more than 1, only the states between so many blocks of steps are saved
    int64_t steps, batch;  // a forest has a step per wave
    int64_t batch_first;   // the caller's rows are in the order of [batch, steps]
    const int64_t *lengths;
    const uint8_t *mask;
    const int64_t *batch_sizes;
    const uint8_t *from_zero;  // by sequence: it ignores its initial states
    const int64_t *node_starts, *edge_starts, *node_rows, *edge_rows, *child_starts, *children, *parent_starts,
        *parent_edges;
    real *tensors[];
} Call;

// How many of the caller's rows lie between two steps of a sequence, and between two sequences. Unless they are packed.
INLINE int64_t step_pitch(const Call *call) { return call->batch_first ? 1 : call->batch; }
INLINE int64_t sequence_pitch(const Call *call) { return call->batch_first ? call->steps : 1; }

INLINE int has_edges(const Call *call) { return call->node_starts != 0; }

typedef struct {
    int64_t direction, shard;
    int64_t waves, slots, leaves, first_saved_row;
    const int64_t *starts[2];     // of each wave's nodes and edges
    const int64_t *rows[2];       // the caller's, likewise
    const int64_t *sequence_of;   // each row
    int64_t *sequences, *counts;  // by slot: which sequence, and how many of its steps run
    int64_t widest[2], block[2];
    real **storage;  // by buffer, what the team's threads share
    real *replayed;  // the saved rows of the block that is being replayed
    Barrier *barrier;
} Team;

INLINE int is_reversed(const Call *call, const Team *team) { return team->direction || call->first_reversed; }

typedef struct {
    int64_t shards;    // teams per direction
    int64_t size;      // threads per team
    int streamed;      // a thread's part of the loop's weights does not stay in cache
    int64_t row_work;  // multiply-adds
    Team *teams;
} Plan;

static int64_t weights_between(const Program *program, int first, int last) {
    int64_t total = 0;
    for (const Phase *phase = program->phases + first; phase < program->phases + last; phase++)
        if (phase->kind == PRODUCT)
            total += program->buffers[phase->weight].width * program->buffers[phase->weight].height;
    return total;
}

// `shards` is 0 unless forward has chosen it, and laid out what it saved by it.
static Plan choose_teams(const Program *program, const Call *call, int64_t shards, int64_t threads) {
    const int64_t loop_weights = weights_between(program, program->loop_start, program->loop_end);
    const int64_t weights = weights_between(program, 0, program->phase_count);
    int64_t row_work = weights, matrices = 1;  // an embedding's is in no product
    for (const Buffer *buffer = program->buffers; buffer < program->buffers + program->buffer_count; buffer++)
        row_work += WORK_PER_FEATURE * buffer->width,
            matrices += (buffer->role == WEIGHT) * buffer->height * buffer->width;
    if (program->across) row_work = parts_of(row_work, LANES / 2);
    const int64_t useful = most(call->rows * row_work / WORK_PER_THREAD, 1);
    const int64_t each = least(most(threads / call->directions, 1), useful), wave = call->rows / most(call->steps, 1);
    if (program->across)
        return (Plan){shards ? shards : most(least(each, parts_of(call->batch, LANES)), 1), 1, 0, row_work, 0};
    if (!shards) {
        const int cached = loop_weights * FACTOR_BYTES <= CACHED_WEIGHT_BYTES;
        const int64_t copies = COPIED_WEIGHT_BYTES / (call->directions * matrices * (int64_t)sizeof(real));
        shards = least(least(each, copies), cached ? call->batch : wave / ROWS_THAT_HIDE_STREAMING);
        shards = has_edges(call) ? 1 : most(shards, 1);
        while (!cached && each % shards) shards--;
    }
    const int64_t size = most(least(each / shards, most(wave, 1) * row_work / shards / WORK_PER_BARRIER), 1);
    return (Plan){shards, size, loop_weights * FACTOR_BYTES / size > CACHED_WEIGHT_BYTES, row_work, 0};
}

INLINE int step_runs(const Call *call, int64_t step, int64_t sequence) {
    if (call->mask) return call->mask[step * call->batch + sequence];
    if (call->batch_sizes) return sequence < call->batch_sizes[step];
    return !call->lengths || step < call->lengths[sequence];
}

static int64_t steps_that_run(const Call *call, int64_t sequence) {
    if (!call->mask && !call->batch_sizes) return call->lengths ? call->lengths[sequence] : call->steps;
    int64_t count = 0;
    for (int64_t step = 0; step < call->steps; step++) count += step_runs(call, step, sequence) != 0;
    return count;
}

// Wave k holds the k-th running step of each sequence. `memory` has room for the result, whose end is returned.
static int64_t *order_rows(const Call *call, Team *team, const int64_t *step_rows, int64_t *memory) {
    int64_t *starts = memory, *rows = starts + team->waves + 1;
    starts[0] = 0;
    for (int64_t wave = 0, alive = team->slots; wave < team->waves; wave++) {
        while (team->counts[alive - 1] <= wave) alive--;
        starts[wave + 1] = starts[wave] + alive;
    }
    int64_t *sequence_of = rows + starts[team->waves];
    for (int64_t slot = 0; slot < team->slots; slot++)
        for (int64_t i = 0, wave = 0; wave < team->counts[slot]; i++) {
            const int64_t step = is_reversed(call, team) ? call->steps - 1 - i : i, sequence = team->sequences[slot];
            if (!step_runs(call, step, sequence)) continue;
            const int64_t row = starts[wave++] + slot;
            rows[row] = step_rows[step] + sequence * sequence_pitch(call), sequence_of[row] = sequence;
        }
    team->starts[0] = starts, team->rows[0] = rows, team->sequence_of = sequence_of;
    return sequence_of + starts[team->waves];
}

// Sequences are dealt to shards longest first, so that a wave fills the first slots and the shards get about the same
// work. Those of a dense batch or a narrow program stay with their neighbours. A narrow program gets no lists of rows
// where it can work them out.
static void order_sequences(const Program *program, const Call *call, Plan *plan, int64_t *memory) {
    const int64_t steps = call->steps, batch = call->batch, shards = plan->shards;
    const int has_gaps = call->mask || call->batch_sizes, dense = !has_gaps && !call->lengths;
    const int listed = has_gaps || !program->across;
    const int64_t share = most(parts_of(batch, shards), 1), even = dense && batch % shards == 0 ? share : 1;
    const int64_t batch_unit = !program->across ? even : dense ? whole_vectors(share) : LANES;
    int64_t *counts = memory, *sorted = counts + batch, *places = sorted + batch, *step_rows = places + steps + 2;
    memory = step_rows + steps;
    for (int64_t b = 0; b < batch; b++) counts[b] = steps_that_run(call, b), sorted[b] = b;
    if (!dense) {
        memset(places, 0, (steps + 2) * sizeof *places);
        for (int64_t b = 0; b < batch; b++) places[steps - counts[b] + 1]++;
        for (int64_t i = 1; i <= steps; i++) places[i] += places[i - 1];
        for (int64_t b = 0; b < batch; b++) sorted[places[steps - counts[b]]++] = b;
    }
    for (int64_t t = 0, row = 0; listed && t < steps; t++)
        step_rows[t] = row, row += call->batch_sizes ? call->batch_sizes[t] : step_pitch(call);

    int64_t saved_row = 0;
    for (Team *team = plan->teams; team < plan->teams + call->directions * shards; team++) {
        team->sequence_of = team->sequences = memory, team->first_saved_row = saved_row;
        for (int64_t first = team->shard * batch_unit; first < batch; first += shards * batch_unit)
            for (int64_t i = first; i < least(first + batch_unit, batch); i++)
                team->sequences[team->slots++] = sorted[i];
        team->counts = memory + team->slots, memory += 2 * team->slots;
        for (int64_t slot = 0; slot < team->slots; slot++)
            saved_row += team->counts[slot] = counts[team->sequences[slot]];
        team->waves = team->slots ? team->counts[0] : 0;
        if (listed) memory = order_rows(call, team, step_rows, memory);
    }
}

INLINE int64_t most_parts(const Call *call) { return call->steps + call->rows / WIDEST_WAVE + 1; }

// The nodes of a wave are independent, so a wide one is run in parts whose buffers stay in cache.
static void order_forest(const Call *call, Team *team, int64_t *memory) {
    int64_t *nodes = memory, *edges = memory + most_parts(call), waves = 0;
    for (int64_t wave = 0; wave < call->steps; wave++) {
        const int64_t first = call->node_starts[wave], count = call->node_starts[wave + 1] - first;
        const int64_t parts = parts_of(count, WIDEST_WAVE);
        for (int64_t part = 0; part < parts; part++) nodes[waves++] = first + count * part / parts;
    }
    nodes[waves] = call->rows;
    for (int64_t wave = 0; wave <= waves; wave++) edges[wave] = call->child_starts[nodes[wave]];
    *team = (Team){.waves = waves,
                   .leaves = call->steps ? call->node_starts[1] : 0,
                   .starts = {nodes, edges},
                   .rows = {call->node_rows, call->edge_rows}};
}

// Fills in the teams, in one allocation that the caller frees. Returns 0 if there is no memory for it.
static int make_teams(const Program *program, const Call *call, Plan *plan) {
    const int64_t count = call->directions * plan->shards;
    const int64_t indices = (2 + count) * (call->steps + 2) + 6 * call->batch + 2 * call->directions * call->rows;
    plan->teams = malloc(count * sizeof(Team) + (has_edges(call) ? 2 * most_parts(call) : indices) * sizeof(int64_t));
    if (!plan->teams) return 0;
    for (int64_t i = 0; i < count; i++)
        plan->teams[i] = (Team){.direction = i / plan->shards, .shard = i % plan->shards};
    if (has_edges(call)) order_forest(call, plan->teams, (int64_t *)(plan->teams + count));
    else order_sequences(program, call, plan, (int64_t *)(plan->teams + count));
    if (program->across) return 1;
    const int64_t all_weights = weights_between(program, 0, program->phase_count) * FACTOR_BYTES;
    const int64_t block_rows = all_weights / plan->size > CACHED_WEIGHT_BYTES ? GRADIENT_DEPTH : GRADIENT_DEPTH / 4;
    for (Team *team = plan->teams; team < plan->teams + count; team++)
        for (int edges = 0; edges <= has_edges(call); edges++) {
            const int64_t *starts = team->starts[edges];
            for (int64_t wave = 0; wave < team->waves; wave++)
                team->widest[edges] = most(team->widest[edges], starts[wave + 1] - starts[wave]);
            team->block[edges] = least(most(team->widest[edges], block_rows), starts[team->waves]);
        }
    return 1;
}
