// Runs a narrow program: a vector's worth of sequences at a time, through a block of steps.
//
// The program's function wants each column's lanes side by side. Where the caller's rows are not so already, they pass
// through scratch memory. Saved rows are kept that way, group of sequences after group.
#pragma once
#include "gradients.h"

// Steps of the same `count` sequences, from `slot` on.
typedef struct {
    int64_t slot, first_wave, last_wave;
    int count, together;  // `together`: the caller's rows are neighbours at every step
    int64_t saved_row;
} Stretch;

INLINE int64_t callers_row(const Call *call, const Team *team, int64_t slot, int64_t wave) {
    if (team->rows[0]) return team->rows[0][team->starts[0][wave] + slot];
    const int64_t step = is_reversed(call, team) ? team->counts[slot] - 1 - wave : wave;
    return step * step_pitch(call) + team->sequences[slot] * sequence_pitch(call);
}

// Transposes up to `most_columns` columns of some rows into the lanes of those columns, or back unless `inward`.
INLINE void transpose_rows(real *const *rows, int64_t offset, real *lanes, int count, int columns,
                           const int most_columns, const int inward) {
    vec square[LANES];
    UNROLL for (int i = 0; i < LANES; i++) {
        if (inward) square[i] = load(rows[i] + offset, columns);
        else square[i] = i < most_columns ? load(lanes + least(i, columns - 1) * count, count) : splat(0);
    }
    transpose(square);
    UNROLL for (int i = 0; i < LANES; i++) {
        if (inward && i < most_columns && i < columns) store(lanes + i * count, square[i], count);
        if (!inward && i < count) store(rows[i] + offset, square[i], columns);
    }
}

// The same for a vector's worth of whole rows that lie end to end, which takes a few shuffles.
INLINE void transpose_packed(real *restrict rows, real *restrict lanes, const int width, const int inward) {
    _Pragma("GCC unroll 1") for (int i = 0; i < LANES; i++) {
        UNROLL for (int j = 0; j < width; j++) {
            if (inward) lanes[j * LANES + i] = rows[i * width + j];
            else rows[i * width + j] = lanes[j * LANES + i];
        }
    }
}

// Whether each sequence's steps lie end to end. They are then staged as one long row, so in the order of time.
INLINE int is_one_row(const Call *call, const Team *team, const View *view, int64_t width) {
    return call->batch_first && !team->rows[0] && view->stride == width;
}

INLINE void stage_rows(const Run *run, const Team *team, const Stretch *s, const View *view, int64_t width,
                       real *staged, const int inward) {
    const int reversed = is_reversed(run->call, team);
    const int64_t pace = (reversed ? -1 : 1) * step_pitch(run->call) * view->stride;
    int64_t first = s->first_wave, last = s->last_wave;
    if (is_one_row(run->call, team, view, width))
        width *= last - first, first = reversed ? last - 1 : first, last = first + 1;
    const int is_solid = s->together && s->count == LANES && view->stride == width;
    real *rows[LANES];
    for (int64_t wave = first, offset = 0; wave < last; wave++, staged += width * s->count) {
        if (wave > first && !team->rows[0]) offset += pace;
        else
            for (int i = 0; i < LANES; i++)
                rows[i] =
                    view->data + callers_row(run->call, team, s->slot + least(i, s->count - 1), wave) * view->stride;
        for (int64_t j = 0; j < least(width, 8); j++) fetch(rows[0] + offset + width * LANES + j * LINE);
        if (is_solid && width == 2) transpose_packed(rows[0] + offset, staged, 2, inward);
        else if (is_solid && width == 3) transpose_packed(rows[0] + offset, staged, 3, inward);
        else if (is_solid && width == 4) transpose_packed(rows[0] + offset, staged, 4, inward);
        else if (width <= least(4, LANES)) transpose_rows(rows, offset, staged, s->count, (int)width, 4, inward);
        else
            for (int64_t j = 0; j < width; j += LANES)
                transpose_rows(rows, offset + j, staged + j * s->count, s->count, lanes_at(j, width), LANES, inward);
    }
}

static int lies_together(const Call *call, const Team *team, const Stretch *s) {
    if (team->rows[0]) return 0;
    const int64_t first = callers_row(call, team, s->slot, s->first_wave);
    for (int i = 1; i < s->count; i++)
        if (callers_row(call, team, s->slot + i, s->first_wave) != first + i) return 0;
    return 1;
}

static void run_stretch(const Run *run, const Worker *worker, const Stretch *s) {
    const Program *program = run->program;
    const Call *call = run->call;
    const Team *team = worker->team;
    const int64_t steps = s->last_wave - s->first_wave;
    View views[program->buffer_count];
    real *staged[program->buffer_count], *spare = worker->scratch;
    for (int b = 0; b < program->buffer_count; b++) {
        const Buffer *buffer = &program->buffers[b];
        View *view = &views[b];
        *view = worker->views[b], staged[b] = 0;
        if (buffer->role >= CARRY_IN)  // a wave reads the copy that the one before it wrote
            view->origin =
                -team->slots * (((buffer->role == CARRY_OUT) != program->backward ? s->last_wave : s->first_wave) % 2);
        if (!view->stride || !(buffer->role == SAVED || is_callers_by_step(buffer))) continue;
        if (buffer->role == SAVED) {
            real *record = saved_rows(run, team, 0);
            view->data = record + s->saved_row * view->stride + (view->data - record) * s->count;
            view->stride *= s->count;
        } else if (s->together && (s->count == 1 || view->stride == 1)) {
            view->data += callers_row(call, team, s->slot, s->first_wave) * view->stride;
            view->stride *= is_reversed(call, team) ? -step_pitch(call) : step_pitch(call);
        } else {
            if (is_read(buffer)) stage_rows(run, team, s, view, buffer->width, spare, 1);
            else staged[b] = spare;
            const int64_t stride = buffer->width * s->count;
            const int falls = is_reversed(call, team) && is_one_row(call, team, view, buffer->width);
            *view = (View){spare + falls * (steps - 1) * stride, falls ? -stride : stride, 0, 0};
            spare += steps * stride;
        }
        if (program->backward) view->data += (steps - 1) * view->stride, view->stride = -view->stride;
    }
    program->across(&(Frame){.views = views, .sums = worker->sums}, s->slot, s->count, steps);
    for (int b = 0; b < program->buffer_count; b++)
        if (staged[b]) stage_rows(run, team, s, &worker->views[b], program->buffers[b].width, staged[b], 0);
    count_work(worker->watch, steps * s->count * run->plan.row_work);
}

// Sequences are longest first, so a group's lanes end from the last to the first. Returns the group's rows.
static int64_t run_group(const Run *run, const Worker *worker, int64_t slot, int64_t first, int64_t last,
                         int64_t saved) {
    const int64_t *counts = worker->team->counts + slot;
    const int size = (int)least(worker->team->slots - slot, LANES);
    int64_t rows = 0;
    for (int i = 0; i < size; i++) {
        const int count = run->program->backward ? i + 1 : size - i;
        Stretch s = {slot, most(first, count < size ? counts[count] : 0), least(last, counts[count - 1]), count, 0,
                     saved};
        rows += counts[i];
        if (s.first_wave >= s.last_wave) continue;
        for (int lane = 0; lane < size; lane++) s.saved_row += least(counts[lane], s.first_wave);
        s.together = lies_together(run->call, worker->team, &s);
        run_stretch(run, worker, &s);
    }
    return rows;
}

static void run_narrow(const Run *run, const Worker *worker) {
    const Team *team = worker->team;
    const int backward = run->program->backward;
    const int64_t block = steps_at_once(run, team);
    for (int64_t done = 0; done < team->waves && !is_stopped(worker->watch); done += block) {
        const int64_t first = backward ? most(team->waves - done - block, 0) : done;
        const int64_t last = backward ? team->waves - done : done + block;
        for (int64_t slot = 0, saved = 0; slot < team->slots && team->counts[slot] > first; slot += LANES)
            saved += run_group(run, worker, slot, first, last, saved);
        if (backward) update_sequence_sums(run, worker, SETTLE);
    }
    if (backward) update_sequence_sums(run, worker, FINISH);
}
