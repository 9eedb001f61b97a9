// Finds each buffer a place: in the caller's tensors, among the saved rows, or in the call's workspace.
#pragma once
#include <sys/mman.h>

#include "plan.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define GUARD_BYTES 128
#else
#define GUARD_BYTES 0
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, size) ((void)0)
#endif

#define SAVED_HEADER_BYTES 64
#define STAGED_BYTES (64 * 1024)
#define MATRIX_RUN_ROWS 4096  // a matrix's gradient adds a block of rows at a time, so its runs can be longer

// What backward must know about forward.
typedef struct {
    int64_t shards;
    uint64_t seal;  // tells it from other memory
} __attribute__((packed)) SavedHeader;

typedef enum { WEIGHTS, INPUTS, INITIAL_STATES, OUTPUTS, FINAL_STATES } TensorKind;

typedef struct {
    Team *team;
    int64_t rank;
    View *views;
    real **packed;  // by phase: this thread's columns of the weight, unless there are too few rows to pack it
    char *runs;     // by phase
    char *started;  // by buffer: a matrix's gradient holds a sum
    LongSum *sums;  // by buffer: this thread's part of a weight's gradient
    real *zeros, *discard, *scratch;
    Watch *watch;
} Worker;

typedef struct Run {
    const Program *program;
    const Call *call;
    int has_gradients;   // among the call's tensors
    struct Run *replay;  // of a backward run: the forward one that it makes again, block by block
    Plan plan;
    int64_t saved_width[2];  // of a node and of an edge
    Worker *workers;
    Barrier *everyone;
    void *thread_state;  // Python's, of the caller
    int *stopped;
} Run;

static real *tensor_of(const Run *run, int64_t direction, TensorKind kind, int gradient, int index) {
    const Program *p = run->program;
    const int states = p->states, counts[] = {p->weights, p->inputs, states, p->outputs, states};
    const int all = p->weights + p->inputs + 2 * states + p->outputs;
    for (TensorKind before = WEIGHTS; before < kind; before++) index += counts[before];
    return run->call->tensors[(direction * (1 + run->has_gradients) + gradient) * all + index];
}

// A large new tensor is fresh from the system, and faulting it in by huge pages takes a fraction of the time.
static void ask_for_huge_pages(const real *data, int64_t count) {
#ifdef MADV_HUGEPAGE
    const uintptr_t page = 1 << 21, first = ((uintptr_t)data + page - 1) & -page,
                    last = (uintptr_t)(data + count) & -page;
    if (first < last) madvise((void *)first, last - first, MADV_HUGEPAGE);
#endif
}

static void prepare_results(const Run *run) {
    const Call *call = run->call;
    for (const Buffer *buffer = run->program->buffers; buffer < run->program->buffers + run->program->buffer_count;
         buffer++) {
        const Role role = buffer->role;
        if ((role != OUTPUT && role != INPUT_GRAD && role != WEIGHT_GRAD) || buffer->by_sequence) continue;
        const int64_t rows = role == WEIGHT_GRAD ? buffer->height : buffer->on_edges ? call->edges : call->rows;
        const TensorKind kind = role == OUTPUT ? OUTPUTS : role == INPUT_GRAD ? INPUTS : WEIGHTS;
        for (int64_t direction = 0; direction < (role == OUTPUT ? 1 : call->directions); direction++) {
            const real *data = tensor_of(run, direction, kind, role != OUTPUT, buffer->index);
            if (data) ask_for_huge_pages(data, rows * buffer->width * (role == OUTPUT ? call->directions : 1));
        }
    }
}

// What a row saves lies together, wide values first so that they start on cache lines. `index` -1 gives the total.
static int64_t saved_offset(const Program *program, int on_edges, int index) {
    const int64_t line = program->across ? 1 : LINE;
    int64_t offset = 0;
    for (int wide = 1; wide >= 0; wide--)
        for (int i = 0; i < program->saved_count; i++) {
            const Buffer *saved = &program->saved[i];
            if (saved->on_edges != on_edges || (saved->width >= line) != wide) continue;
            if (i == index) return offset;
            offset += wide ? parts_of(saved->width, line) * line : saved->width;
        }
    return parts_of(offset, line) * line;
}

static uint64_t seal_of(const Run *run, int64_t shards) {
    const int64_t facts[] = {shards, run->call->rows, run->call->edges, run->saved_width[0], run->saved_width[1]};
    uint64_t seal = 1;
    for (size_t i = 0; i < sizeof facts / sizeof *facts; i++) seal = (seal + facts[i]) * 0x9E3779B97F4A7C15u;
    return seal;
}

// Null if this run has none.
static real *saved_rows(const Run *run, const Team *team, int on_edges) {
    if (!run->call->saved || run->call->blocks > 1) return team->replayed;
    const int64_t rows_before = on_edges ? run->call->rows : team->first_saved_row;
    return (real *)(run->call->saved + SAVED_HEADER_BYTES) + rows_before * run->saved_width[0];
}

// An odd number of cache lines, so that the rows of a tile fall in different cache sets.
static int64_t row_stride(int64_t width) { return width < LINE ? most(width, 1) : (parts_of(width, LINE) | 1) * LINE; }

// A thread's share of a product's result: whole vectors, counted through the groups.
typedef struct {
    int64_t depth, group_width, first, last;  // `first` and `last` are columns within the group
} Share;

static Share share_of(const Run *run, const Phase *phase, int64_t rank, int64_t group) {
    const int64_t width = run->program->buffers[phase->result].width / phase->groups;
    const int64_t vectors = parts_of(width, LANES), all = vectors * phase->groups, size = run->plan.size;
    const int64_t first = all * rank / size - group * vectors, last = all * (rank + 1) / size - group * vectors;
    return (Share){phase->operand.width / phase->groups, width, most(first, 0) * LANES, least(last * LANES, width)};
}

// The first row of a thread's share of a matrix's gradient: whole tiles.
static int64_t top_of_share(const Run *run, const Buffer *matrix, int64_t rank) {
    return least(parts_of(matrix->height, TILE_ROWS) * rank / run->plan.size * TILE_ROWS, matrix->height);
}

typedef struct {
    char *base;  // null while only measuring
    int64_t used;
} Arena;

static void *take(Arena *arena, int64_t bytes) {
    char *start = arena->base ? arena->base + arena->used : 0;
    arena->used += parts_of(bytes, 128) * 128 + GUARD_BYTES;
    if (start) ASAN_UNPOISON_MEMORY_REGION(start, bytes);
    return start;
}

static real *take_reals(Arena *arena, int64_t count) { return take(arena, count * (int64_t)sizeof(real)); }

static real *team_storage(const Run *run, const Team *team, const Buffer *buffer, Arena *arena) {
    const int64_t stride = row_stride(buffer->width), edges = buffer->on_edges;
    switch (buffer->role) {
    case BLOCK: {
        const Buffer *result = buffer->index < 0 ? 0 : &run->program->buffers[buffer->index];
        if (result && !tensor_of(run, team->direction, INPUTS, 1, result->index)) return 0;
        return take_reals(arena, team->block[edges] * stride);
    }
    case WAVE: return take_reals(arena, team->widest[edges] * stride);
    case CARRY_IN:
        return take_reals(arena, (buffer->by_slot ? 2 * team->slots : team->starts[edges][team->waves]) * stride);
    case INPUT_GRAD: {  // the totals of long sums
        const int is_long = buffer->by_sequence && team->waves > RUN_TERMS;
        return is_long && tensor_of(run, team->direction, INPUTS, 1, buffer->index)
                   ? take_reals(arena, team->slots * buffer->width)
                   : 0;
    }
    case WEIGHT_GRAD: {
        real *gradient = tensor_of(run, team->direction, WEIGHTS, 1, buffer->index);
        return gradient && buffer->height && team->shard ? take_reals(arena, buffer->height * buffer->width) : gradient;
    }
    default: return 0;
    }
}

// A view with null data is of an absent buffer.
static View view_of(const Run *run, const Team *team, int b, real *own) {
    const Buffer *buffer = &run->program->buffers[b];
    const int64_t *rows = buffer->by_sequence ? team->sequence_of : team->rows[buffer->on_edges];
    const int64_t width = buffer->width, direction = team->direction;
    switch (buffer->role) {
    case WEIGHT: return (View){tensor_of(run, direction, WEIGHTS, 0, buffer->index), width, 0, 0};
    case WEIGHT_GRAD: return (View){buffer->height ? team->storage[b] : own, width, 0, 0};
    case INPUT:
    case INPUT_GRAD:
        return (View){tensor_of(run, direction, INPUTS, buffer->role == INPUT_GRAD, buffer->index), width, 0, rows};
    case OUTPUT:
    case OUTPUT_GRAD: {
        real *all = tensor_of(run, direction, OUTPUTS, buffer->role == OUTPUT_GRAD, buffer->index);
        return (View){all ? all + direction * width : 0, run->call->directions * width, 0, rows};
    }
    case SAVED: {
        real *first = saved_rows(run, team, buffer->on_edges);
        if (!first) return (View){0};
        first += saved_offset(run->program, buffer->on_edges, buffer->index);
        return (View){first, run->saved_width[buffer->on_edges], 0, 0};
    }
    default: return (View){team->storage[b - (buffer->role == CARRY_OUT)], row_stride(width), 0, 0};
    }
}

static LongSum gradient_sum(const Run *run, const Team *team, int64_t rank, int b, Arena *arena) {
    const Buffer *buffer = &run->program->buffers[b];
    if (!buffer->height) {
        real *recent = take_reals(arena, buffer->width);
        return (LongSum){recent, take_reals(arena, buffer->width), buffer->width, 0, 0};
    }
    if (!tensor_of(run, team->direction, WEIGHTS, 1, buffer->index)) return (LongSum){0};
    const int64_t top = top_of_share(run, buffer, rank) * buffer->width;
    const int64_t count = top_of_share(run, buffer, rank + 1) * buffer->width - top;
    int64_t terms = 0;
    for (const Phase *phase = run->program->phases; phase < run->program->phases + run->program->phase_count; phase++)
        if (phase->kind == WEIGHT_GRADIENT && phase->result == b)
            terms += team->starts[run->program->buffers[phase->gradient.buffer].on_edges][team->waves];
    real *total = terms >= MATRIX_RUN_ROWS ? take_reals(arena, count) : 0;
    return (LongSum){arena->base ? team->storage[b] + top : 0, total, count, 0, 0};
}

// Of a narrow program: the numbers of the caller's that one step of a vector's worth of sequences reads and writes.
static int64_t numbers_by_step(const Run *run, const Team *team) {
    int64_t width = 1;
    for (int b = 0; b < run->program->buffer_count; b++)
        if (is_callers_by_step(&run->program->buffers[b]) && view_of(run, team, b, 0).data)
            width += run->program->buffers[b].width;
    return width * most(least(team->slots, LANES), 1);
}

// So many steps' rows stay in cache on their way through scratch, and so many terms do not drift in one sum.
static int64_t steps_at_once(const Run *run, const Team *team) {
    return least(most(STAGED_BYTES / (numbers_by_step(run, team) * (int64_t)sizeof(real)), 4), 256);
}

// A matrix that holds each column as a row is slow to pack, and quick to read in place.
INLINE int is_worth_packing(const Phase *phase, int64_t rows) {
    return phase->kind == PRODUCT && rows >= (phase->transposed ? 4 : 24);
}

static Worker make_worker(const Run *run, Team *team, int64_t rank, Arena *arena) {
    const Program *program = run->program;
    const int64_t rows = program->across ? 0 : team->starts[0][team->waves];
    Worker worker = {.team = team, .rank = rank};
    worker.views = take(arena, program->buffer_count * (int64_t)sizeof(View));
    worker.packed = take(arena, program->phase_count * (int64_t)sizeof(real *));
    worker.runs = take(arena, program->phase_count);
    worker.started = take(arena, program->buffer_count);
    worker.sums = take(arena, program->buffer_count * (int64_t)sizeof(LongSum));
    int64_t widest = 1, scratch = program->across ? steps_at_once(run, team) * numbers_by_step(run, team) : 0;
    for (int b = 0; b < program->buffer_count; b++) {
        const Buffer *buffer = &program->buffers[b];
        const LongSum sum = buffer->role == WEIGHT_GRAD ? gradient_sum(run, team, rank, b, arena) : (LongSum){0};
        widest = most(widest, buffer->width * (program->across ? LANES : 1));
        if (arena->base) worker.views[b] = view_of(run, team, b, sum.recent), worker.sums[b] = sum;
    }
    for (int p = 0; p < program->phase_count; p++) {
        const Phase *phase = &program->phases[p];
        int64_t packed = 0;
        for (int64_t group = 0; is_worth_packing(phase, rows) && group < phase->groups; group++) {
            const Share share = share_of(run, phase, rank, group);
            packed += packed_depth(share.depth) * whole_vectors(most(share.last - share.first, 0));
        }
        real *place = packed ? take_reals(arena, packed) : 0;
        if (arena->base) worker.packed[p] = place;
        const int64_t operand = GRADIENT_DEPTH * whole_vectors(least(phase->operand.width, GRADIENT_COLUMNS));
        scratch = most(scratch, phase->kind == WEIGHT_GRADIENT ? operand : packed ? PRODUCT_SCRATCH : phase->scratch);
    }
    worker.zeros = take_reals(arena, widest), worker.discard = take_reals(arena, widest);
    worker.scratch = take_reals(arena, scratch);
    if (arena->base) memset(worker.zeros, 0, widest * sizeof(real));
    return worker;
}

// Lays out the workspace at `base` from byte `used` on, or with null only measures it. Returns where it ends.
static int64_t lay_out(Run *run, char *base, int64_t used) {
    const Program *program = run->program;
    const int64_t teams = run->call->directions * run->plan.shards, size = run->plan.size;
    Arena arena = {base, used};
    run->workers = take(&arena, teams * size * (int64_t)sizeof(Worker));
    run->everyone = take(&arena, (1 + teams) * (int64_t)sizeof(Barrier));
    if (base) memset(run->everyone, 0, (1 + teams) * sizeof(Barrier));
    for (int64_t t = 0; t < teams; t++) {
        Team *team = &run->plan.teams[t];
        team->storage = take(&arena, program->buffer_count * (int64_t)sizeof(real *));
        team->barrier = base ? run->everyone + 1 + t : 0;
        if (run->replay) {
            const int64_t rows = team->slots * parts_of(run->call->steps, run->call->blocks);
            team->replayed = take_reals(&arena, rows * run->saved_width[0]);
            run->replay->plan.teams[t] = *team;
        }
        for (int b = 0; b < program->buffer_count; b++) {
            real *storage = team_storage(run, team, &program->buffers[b], &arena);
            if (base) team->storage[b] = storage;
        }
        for (int64_t rank = 0; rank < size; rank++) {
            const Worker worker = make_worker(run, team, rank, &arena);
            if (base) run->workers[t * size + rank] = worker;
        }
    }
    return run->replay ? lay_out(run->replay, base, arena.used) : arena.used;
}
