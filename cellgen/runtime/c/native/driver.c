// Runs a whole generated program, forward or backward, in one call. It is built once per machine and dtype.
#include "narrow.h"
#include "products/in_place.h"
#include "products/values.h"

enum { DONE = 0, OUT_OF_MEMORY = -1, MISSING_WEIGHT = -2, NOT_WHAT_WAS_SAVED = -3 };

INLINE int is_present(const View *view) { return view->stride != 0; }

// The weight of one group, from the thread's first column on.
static const real *matrix_of(const Worker *worker, const Phase *phase, const Share *share, int64_t group) {
    const real *block = worker->views[phase->weight].data + group * share->depth * share->group_width;
    return block + share->first * (phase->transposed ? 1 : share->depth);
}

static void pack_weight(const Run *run, const Worker *worker, const Phase *phase, real *packed) {
    for (int64_t group = 0; group < phase->groups; group++) {
        const Share share = share_of(run, phase, worker->rank, group);
        const int64_t columns = share.last - share.first;
        if (columns <= 0) continue;
        const View matrix = {(real *)matrix_of(worker, phase, &share, group), share.group_width, 0, 0};
        if (phase->transposed) pack_rows(packed, &matrix, 0, share.depth, columns);
        else pack_columns(packed, matrix.data, share.depth, columns);
        packed += packed_depth(share.depth) * whole_vectors(columns);
    }
}

typedef struct {
    int64_t first[2], last[2];  // nodes and edges
    int64_t first_wave, last_wave;
    int streamed;
    uintptr_t soon, soon_end;  // saved rows that the next fused phase will touch
} Span;

static void run_product(const Run *run, const Worker *worker, int p, int64_t first, int64_t last, Span *span) {
    const Phase *phase = &run->program->phases[p];
    const real *packed = worker->packed[p];
    const int64_t leaves = phase->skip_leaves ? least(worker->team->leaves, last) : 0;
    for (int64_t group = 0; group < phase->groups; group++) {
        const Share share = share_of(run, phase, worker->rank, group);
        if (share.last <= share.first) continue;
        const Product product = {
            .left = moved(worker->views[phase->operand.buffer], phase->operand.offset + group * share.depth),
            .result = moved(worker->views[phase->result], group * share.group_width + share.first),
            .first = most(first, leaves),
            .last = last,
            .depth = share.depth,
            .columns = share.last - share.first,
        };
        for (int64_t row = first; row < leaves; row++)
            memset(row_of(&product.result, row), 0, product.columns * sizeof(real));
        if (product.first >= product.last) continue;
        if (packed) {
            multiply_packed(&product, packed, span->streamed, &span->soon, span->soon_end, worker->scratch);
            packed += packed_depth(share.depth) * whole_vectors(product.columns);
        } else
            multiply_in_place(&product, matrix_of(worker, phase, &share, group),
                              phase->transposed ? share.group_width : share.depth, phase->transposed);
    }
}

// Whether each thread takes the same tiles of the states through all waves, and so never waits for another.
INLINE int runs_apart(const Run *run) {
    const Phase *loop = &run->program->phases[run->program->loop_start];
    return run->program->loop_end == run->program->loop_start + 1 && loop->keeps_states &&
           loop->tiles % run->plan.size == 0;
}

// Runs a phase in pieces of a few hundred rows, so that even the widest wave can be stopped.
static void run_phase(const Run *run, const Worker *worker, int p, Frame *frame, Span *span) {
    const Phase *phase = &run->program->phases[p];
    const int edges = phase->kind != ROWS && run->program->buffers[phase->operand.buffer].on_edges;
    const int by_sequence = phase->kind == WEIGHT_GRADIENT && run->program->buffers[phase->result].by_sequence;
    int64_t first = span->first[edges], last = span->last[edges];
    if (phase->kind == ROWS) {
        const int64_t rows = last - first, size = run->plan.size;
        frame->first_tile = 0, frame->last_tile = phase->tiles;
        // Threads that share the tiles all repeat what the tiles have in common, so that must be clearly more even.
        const int is_evener = 5 * parts_of(phase->tiles, size) * rows < 4 * parts_of(rows, size) * phase->tiles;
        if (is_evener || (p == run->program->loop_start && runs_apart(run))) {
            frame->first_tile = phase->tiles * worker->rank / size;
            frame->last_tile = phase->tiles * (worker->rank + 1) / size;
            if (frame->first_tile == frame->last_tile) return;
        } else last = first + rows * (worker->rank + 1) / size, first += rows * worker->rank / size;
    }
    const int64_t piece = last - first <= GRADIENT_DEPTH || by_sequence
                              ? last - first
                              : even_block(last - first, GRADIENT_DEPTH, TILE_ROWS);
    for (int64_t end; first < last && !is_stopped(worker->watch); first = end) {
        end = least(first + piece, last);
        if (phase->kind == ROWS) phase->run(frame, first, end);
        else {
            const unsigned control = begin_flushing(run->program->subnormals);
            if (phase->kind == PRODUCT) run_product(run, worker, p, first, end, span);
            else if (by_sequence) run_by_sequence(run, worker, phase, span->first_wave, span->last_wave);
            else run_weight_gradient(run, worker, phase, first, end);
            end_flushing(control);
        }
        count_work(worker->watch, (end - first) * run->plan.row_work);
    }
}

static void run_phases(const Run *run, const Worker *worker, int first, int last, Span *span) {
    const Call *call = run->call;
    Frame frame = {
        worker->views,  worker->sums,        worker->scratch,    run->program->lengths, call->child_starts,
        call->children, call->parent_starts, call->parent_edges, multiply_value_tiles,  run->program->subnormals};
    int ran = 0;
    for (int p = first; p < last; p++) {
        if (worker->runs[p]) run_phase(run, worker, p, &frame, span), ran = 1;
        if (run->program->phases[p].barrier && ran && !(p == run->program->loop_start && runs_apart(run)))
            wait_for_all(worker->team->barrier, run->plan.size, worker->watch), ran = 0;
    }
}

static Span span_of(const Run *run, const Team *team, int64_t first_wave, int64_t last_wave) {
    Span span = {.first_wave = first_wave, .last_wave = last_wave, .streamed = 1};
    for (int edges = 0; edges <= has_edges(run->call); edges++)
        span.first[edges] = team->starts[edges][first_wave], span.last[edges] = team->starts[edges][last_wave];
    return span;
}

static void run_wave(const Run *run, const Worker *worker, int64_t wave) {
    const Program *program = run->program;
    const Team *team = worker->team;
    Span span = span_of(run, team, wave, wave + 1);
    span.streamed = run->plan.streamed;
    for (int b = 0; b < program->buffer_count; b++) {
        const Buffer *buffer = &program->buffers[b];
        if (buffer->role == WAVE) worker->views[b].origin = span.first[buffer->on_edges];
        if ((buffer->role == CARRY_IN || buffer->role == CARRY_OUT) && buffer->by_slot) {
            const int64_t copy = (wave + (buffer->role == CARRY_OUT) + program->backward) % 2;
            worker->views[b].origin = span.first[0] - copy * team->slots;
        }
    }
    const int64_t next = wave - program->backward;  // a backward wave ends with its products
    if (run->call->saved && run->call->blocks == 1 && next >= 0) {
        const int64_t first = team->starts[0][next], rows = team->starts[0][next + 1] - first;
        const int64_t record = run->saved_width[0];
        span.soon = (uintptr_t)(saved_rows(run, team, 0) + (first + rows * worker->rank / run->plan.size) * record);
        span.soon_end =
            span.soon + least(parts_of(rows, run->plan.size) * record * sizeof(real), CACHED_WEIGHT_BYTES / 2);
    }
    run_phases(run, worker, program->loop_start, program->loop_end, &span);
}

static int fits_in_block(const Run *run, const Team *team, int64_t first_wave, int64_t last_wave) {
    const Span span = span_of(run, team, first_wave, last_wave);
    return span.last[0] - span.first[0] <= team->block[0] && span.last[1] - span.first[1] <= team->block[1];
}

// Runs the waves from `start` to `stop`, or backward, in blocks that the temporaries have room for.
static void run_waves(const Run *run, const Worker *worker, int64_t start, int64_t stop, int64_t *unsettled) {
    const Program *program = run->program;
    const Team *team = worker->team;
    const int backward = program->backward;
    while (start < stop && !is_stopped(worker->watch)) {
        int64_t first = backward ? stop - 1 : start, last = first + 1;
        while (last - first < stop - start && fits_in_block(run, team, first - backward, last + !backward))
            first -= backward, last += !backward;
        Span span = span_of(run, team, first, last);
        for (int b = 0; b < program->buffer_count; b++)
            if (program->buffers[b].role == BLOCK) worker->views[b].origin = span.first[program->buffers[b].on_edges];
        run_phases(run, worker, 0, program->loop_start, &span);
        for (int64_t i = 0; i < last - first; i++) run_wave(run, worker, backward ? last - 1 - i : first + i);
        if (runs_apart(run)) wait_for_all(team->barrier, run->plan.size, worker->watch);
        run_phases(run, worker, program->loop_end, program->phase_count, &span);
        backward ? (stop = first) : (start = last);
        if (!backward || (*unsettled += last - first) < RUN_TERMS) continue;
        if (update_sequence_sums(run, worker, SETTLE)) wait_for_all(team->barrier, run->plan.size, worker->watch);
        *unsettled = 0;
    }
}

// A state's gradient may have several carries, which are listed together; the first stands for the state.
static int is_first_carry(const Program *program, int b) {
    return b < 2 || program->buffers[b - 2].index != program->buffers[b].index;
}

// Both copies of a carry start alike, so a sequence finds its value whichever wave it joins at.
static void fill_carries(const Run *run, const Worker *worker) {
    const uint8_t *from_zero = run->call->from_zero;
    const Program *program = run->program;
    const Team *team = worker->team;
    for (int b = 0; b < program->buffer_count && program->buffers[b].role >= CARRY_IN; b += 2) {
        const int64_t width = program->buffers[b].width;
        const TensorKind kind = program->backward ? FINAL_STATES : INITIAL_STATES;
        const real *given = tensor_of(run, team->direction, kind, program->backward, program->buffers[b].index);
        for (int64_t row = worker->rank; row < 2 * team->slots; row += run->plan.size) {
            const int64_t sequence = team->sequences[row % team->slots];
            const int is_given = given && is_first_carry(program, b) && !(from_zero && from_zero[sequence]);
            const real *from = is_given ? given + sequence * width : worker->zeros;
            memcpy(team->storage[b] + row * row_stride(width), from, width * sizeof(real));
        }
    }
}

static void empty_carries(const Run *run, const Worker *worker) {
    const Program *program = run->program;
    const Team *team = worker->team;
    for (int b = 0; b < program->buffer_count && program->buffers[b].role >= CARRY_IN; b += 2) {
        const int64_t width = program->buffers[b].width;
        const TensorKind kind = program->backward ? INITIAL_STATES : FINAL_STATES;
        real *wanted = tensor_of(run, team->direction, kind, program->backward, program->buffers[b].index);
        for (int64_t slot = worker->rank; wanted && slot < team->slots; slot += run->plan.size) {
            const int64_t copy = program->backward ? 0 : team->counts[slot] % 2;
            const real *from = team->storage[b] + (copy * team->slots + slot) * row_stride(width);
            real *to = wanted + team->sequences[slot] * width;
            if (is_first_carry(program, b)) memcpy(to, from, width * sizeof(real));
            else
                for (int64_t j = 0; j < width; j++) to[j] += from[j];
        }
    }
}

static int64_t first_wave_of(const Run *run, const Team *team, int64_t block) {
    return least(run->call->steps * block / run->call->blocks, team->waves);
}

// Saves or restores the states that a block starts from. Each thread copies some columns, and then waits for the rest.
static void move_checkpoint(const Run *run, const Worker *worker, int64_t block, int restores) {
    const Program *program = run->program;
    const Call *call = run->call;
    const Team *team = worker->team;
    const int64_t wave = first_wave_of(run, team, block), size = run->plan.size;
    real *kept = (real *)(call->saved + SAVED_HEADER_BYTES);
    for (int b = 0; b < program->buffer_count && program->buffers[b].role >= CARRY_IN; b += 2) {
        const int64_t width = program->buffers[b].width, first = width * worker->rank / size;
        const int64_t bytes = (width * (worker->rank + 1) / size - first) * sizeof(real);
        real *rows = kept + ((block - 1) * call->directions + team->direction) * call->batch * width + first;
        for (int64_t slot = 0; slot < team->slots && team->counts[slot] > wave; slot++) {
            real *state = team->storage[b] + slot * row_stride(width) + first;
            real *row = rows + team->sequences[slot] * width;
            const int64_t apart = team->slots * row_stride(width);
            // A step that writes only at an index needs the rest of the state in both copies.
            if (restores) memcpy(state, row, bytes), memcpy(state + apart, row, bytes);
            else memcpy(row, state + wave % 2 * apart, bytes);
        }
        kept += (call->blocks - 1) * call->directions * call->batch * width;
    }
    wait_for_all(team->barrier, size, worker->watch);
}

static void start_saved_rows_at(const Run *run, const Worker *worker, int64_t wave) {
    for (int b = 0; b < run->program->buffer_count; b++)
        if (run->program->buffers[b].role == SAVED) worker->views[b].origin = worker->team->starts[0][wave];
}

// With several blocks, forward saves only the states between them. Backward takes the last block first: `again` runs
// it forward with saving, and then `worker` runs it backward.
static void run_blocks(const Run *run, const Worker *worker, const Worker *again) {
    const Team *team = worker->team;
    const int64_t blocks = run->call->blocks, backward = run->program->backward;
    for (int64_t done = 0, unsettled = 0; done < blocks && !is_stopped(worker->watch); done++) {
        const int64_t block = backward ? blocks - 1 - done : done, start = first_wave_of(run, team, block);
        const int64_t stop = block == blocks - 1 ? team->waves : first_wave_of(run, team, block + 1);
        if (start == stop) continue;
        if (again) {
            if (block) move_checkpoint(run->replay, again, block, 1);
            else fill_carries(run->replay, again), wait_for_all(team->barrier, run->plan.size, worker->watch);
            start_saved_rows_at(run->replay, again, start), start_saved_rows_at(run, worker, start);
            run_waves(run->replay, again, start, stop, &unsettled);
        } else if (block) move_checkpoint(run, worker, block, 0);
        run_waves(run, worker, start, stop, &unsettled);
    }
    if (backward) update_sequence_sums(run, worker, FINISH);
}

static void zero_skipped_rows(const Run *run, const Worker *worker, const View *view, int64_t width) {
    const Call *call = run->call;
    const Team *team = worker->team;
    for (int64_t slot = worker->rank; !call->batch_sizes && slot < team->slots; slot += run->plan.size) {
        real *first = view->data + team->sequences[slot] * sequence_pitch(call) * view->stride;
        for (int64_t step = 0; team->counts[slot] < call->steps && step < call->steps; step++)
            if (!step_runs(call, step, team->sequences[slot]))
                memset(first + step * step_pitch(call) * view->stride, 0, width * sizeof(real));
    }
}

static void start_worker(const Run *run, const Worker *worker) {
    const Program *program = run->program;
    for (int b = 0; b < program->buffer_count; b++) {
        const Buffer *buffer = &program->buffers[b];
        View *view = &worker->views[b];
        worker->started[b] = 0;
        if (!view->data) *view = (View){is_read(buffer) ? worker->zeros : worker->discard, 0, 0, 0};
        else if (buffer->role == WEIGHT_GRAD && !buffer->height) memset(view->data, 0, buffer->width * sizeof(real));
        else if (is_callers_by_step(buffer) && !is_read(buffer)) zero_skipped_rows(run, worker, view, buffer->width);
    }
    if (program->backward) update_sequence_sums(run, worker, OPEN);
    for (int p = 0; p < program->phase_count; p++) {
        const Phase *phase = &program->phases[p];
        worker->runs[p] = !phase->serves;
        for (const int *b = phase->serves; b && *b >= 0; b++) worker->runs[p] |= is_present(&worker->views[*b]);
        if (worker->runs[p] && worker->packed[p]) pack_weight(run, worker, phase, worker->packed[p]);
    }
}

static void work(void *shared, int64_t thread, int64_t threads) {
    const Run *run = shared;
    Watch watch = {run->stopped, thread == 0 && run->call->on_main_thread ? run->thread_state : 0, 0, 0, 0};
    for (int64_t w = thread; w < run->call->directions * run->plan.shards * run->plan.size; w += threads) {
        Worker *worker = &run->workers[w];
        Worker *again = run->replay ? &run->replay->workers[w] : 0;
        worker->watch = &watch;
        start_worker(run, worker);
        if (again) again->watch = &watch, start_worker(run->replay, again);
        if (run->program->states) fill_carries(run, worker);
        wait_for_all(worker->team->barrier, run->plan.size, &watch);
        run->program->across ? run_narrow(run, worker) : run_blocks(run, worker, again);
        if (run->program->states) empty_carries(run, worker);
        for (int b = 0; b < run->program->buffer_count; b++) finish_sum(&worker->sums[b]);
    }
    wait_for_all(run->everyone, threads, &watch);  // forward too, since signals are only seen from inside the call
    if (run->program->backward && !is_stopped(&watch)) gather_weight_gradients(run, thread, threads);
}

static int64_t run_on(Run *run, int64_t available) {
    const Program *program = run->program;
    const Call *call = run->call;
    SavedHeader *header = (SavedHeader *)call->saved;
    run->plan = choose_teams(program, call, program->backward ? header->shards : 0, available);
    if (header && !program->backward) *header = (SavedHeader){run->plan.shards, seal_of(run, run->plan.shards)};
    if (!make_teams(program, call, &run->plan)) return OUT_OF_MEMORY;
    Run replay = *run;
    Team teams[program->backward && call->blocks > 1 ? call->directions * run->plan.shards : 1];
    replay.program = program->replay, replay.replay = 0, replay.plan.teams = teams;
    run->replay = program->backward && call->blocks > 1 ? &replay : 0;
    int64_t status = lay_out(run, 0, 0), started = 1;
    if (status <= call->workspace_bytes) {
        ASAN_POISON_MEMORY_REGION(call->workspace, status);
        lay_out(run, call->workspace, 0);
        prepare_results(run);
        const int64_t threads = least(available, call->directions * run->plan.shards * run->plan.size);
        if (threads > 1) started = run_together(work, run, threads, call->forked ? 0 : available);
        else work(run, 0, 1);
        ASAN_UNPOISON_MEMORY_REGION(call->workspace, status);
        status = DONE;
    }
    free(run->plan.teams);
    return started ? status : run_on(run, 1);
}

// Returns 0 when done, a negative error, or the bytes of workspace that it needs and was not given. It is called with
// Python's lock held, and returns with an exception set if a signal's handler raised one.
EXPORT int64_t run_program(const Program *program, const Call *call) {
    int stopped __attribute__((aligned(64))) = 0;
    Run run = {.program = program,
               .call = call,
               .has_gradients = program->backward,
               .stopped = &stopped,
               .saved_width = {saved_offset(program, 0, -1), saved_offset(program, 1, -1)}};
    for (int64_t direction = 0; direction < call->directions; direction++)
        for (int w = 0; w < program->weights; w++)
            if (!tensor_of(&run, direction, WEIGHTS, 0, w)) return MISSING_WEIGHT;
    const SavedHeader *header = (const SavedHeader *)call->saved;
    if (program->backward && !(header && header->seal == seal_of(&run, header->shards))) return NOT_WHAT_WAS_SAVED;
    run.thread_state = python.unlock();
    const int64_t status = run_on(&run, call->threads);
    python.lock(run.thread_state);
    return status;
}

EXPORT void meet_python(void *(*unlock)(void), void (*lock)(void *), int (*run_handlers)(void)) {
    python.unlock = unlock, python.lock = lock, python.run_handlers = run_handlers;
}

EXPORT int can_replay(const Program *program) { return !program->across; }

EXPORT int64_t saved_row_bytes(const Program *program, int on_edges) {
    return saved_offset(program, on_edges, -1) * (int64_t)sizeof(real);
}
