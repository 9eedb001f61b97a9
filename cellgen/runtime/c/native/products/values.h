// A product of two values, inside a fused phase. Unlike a weight, an operand serves once, so only the right side is
// packed, a panel at a time, and never in bfloat16.
#pragma once
#include "tile.h"

#define VALUE_ROWS 6
#define VALUE_VECTORS (REGISTERS == 32 ? 4 : 2)
#define VALUE_PANEL (VALUE_VECTORS * LANES)
#define VALUE_DEPTH (16384 / (VALUE_PANEL * (int64_t)sizeof(real)))  // a panel stays in the first-level cache

// Columns `first` to `first + count` of `depth` rows, with zeros up to whole vectors.
static void pack_panel(vec *panel, Matrix right, int64_t depth, int64_t first, int64_t count) {
    for (int64_t j = 0; j < count; j += LANES, panel++) {
        const real *from = right.data + (first + j) * right.across;
        const int lanes = (int)least(count - j, LANES);
        int64_t k = 0;
        if (right.across == 1 && lanes == LANES)
            for (; k < depth; k++) panel[k * VALUE_VECTORS] = load(from + k * right.down, LANES);
        else if (right.down == 1 && lanes == LANES)
            for (; k + LANES <= depth; k += LANES) {
                vec square[LANES];
                UNROLL for (int i = 0; i < LANES; i++) square[i] = load(from + i * right.across + k, LANES);
                transpose(square);
                UNROLL for (int i = 0; i < LANES; i++) panel[(k + i) * VALUE_VECTORS] = square[i];
            }
        for (; k < depth; k++)
            panel[k * VALUE_VECTORS] = right.across == 1 ? load(from + k * right.down, lanes)
                                                         : load_apart(from + k * right.down, right.across, lanes);
    }
}

typedef struct {
    Matrix result, left;
    const vec *panel;
    int64_t depth;
    int adds;
} ValueTile;

INLINE void multiply_value_tile(const int rows, const int vectors, const ValueTile *tile) {
    vec sums[VALUE_ROWS][VALUE_VECTORS];
    const real *left[VALUE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) {
        left[r] = tile->left.data + r * tile->left.down;
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = splat(0);
    }
    const vec *panel = tile->panel, *end = panel + tile->depth * VALUE_VECTORS;
    const int64_t step = tile->left.across;
    _Pragma("GCC unroll 2") for (int64_t k = 0; panel < end; panel += VALUE_VECTORS, k += step) {
        UNROLL for (int r = 0; r < rows; r++) {
            const vec factor = splat(left[r][k]);
            UNROLL for (int v = 0; v < vectors; v++) sums[r][v] += factor * panel[v];
        }
    }
    real *to = (real *)tile->result.data;
    const int64_t down = tile->result.down, adds = tile->adds;
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int v = 0; v < vectors; v++) put(to + r * down + v * LANES, sums[r][v], LANES, adds);
    }
}

#define EACH_VALUE_TILE_OF(f, v) f(1, v) f(2, v) f(3, v) f(4, v) f(5, v) f(6, v)
#if VALUE_VECTORS == 4
#define EACH_VALUE_TILE(f) \
    EACH_VALUE_TILE_OF(f, 1) EACH_VALUE_TILE_OF(f, 2) EACH_VALUE_TILE_OF(f, 3) EACH_VALUE_TILE_OF(f, 4)
#else
#define EACH_VALUE_TILE(f) EACH_VALUE_TILE_OF(f, 1) EACH_VALUE_TILE_OF(f, 2)
#endif
#define DEFINE_VALUE_TILE(rows, vectors) \
    static void value_tile_##rows##_##vectors(const ValueTile *tile) { multiply_value_tile(rows, vectors, tile); }
#define NAME_VALUE_TILE(rows, vectors) value_tile_##rows##_##vectors,
EACH_VALUE_TILE(DEFINE_VALUE_TILE)
static void (*const VALUE_TILES[])(const ValueTile *) = {EACH_VALUE_TILE(NAME_VALUE_TILE)};

static void multiply_value_tiles(const ValueProduct *p, Subnormals subnormals) {
    const unsigned control = begin_flushing(subnormals);
    vec panel[VALUE_DEPTH * VALUE_VECTORS];
    // Tiles are about equally tall, since one of a row or two would wait for its own additions.
    const int64_t tiles = parts_of(p->height, VALUE_ROWS), short_rows = p->height / tiles, taller = p->height % tiles;
    for (int64_t k = 0; k < p->depth; k += VALUE_DEPTH)
        for (int64_t j = 0; j < p->width; j += VALUE_PANEL) {
            const int64_t columns = least(p->width - j, VALUE_PANEL);
            ValueTile tile = {p->result, p->left, panel, least(p->depth - k, VALUE_DEPTH), k > 0};
            const Matrix right = {p->right.data + k * p->right.down, p->right.down, p->right.across};
            pack_panel(panel, right, tile.depth, j, columns);
            tile.result.data += j, tile.left.data += k * p->left.across;
            for (int64_t t = 0; t < tiles; t++) {
                const int64_t rows = short_rows + (t < taller);
                VALUE_TILES[(parts_of(columns, LANES) - 1) * VALUE_ROWS + rows - 1](&tile);
                tile.result.data += rows * p->result.down, tile.left.data += rows * p->left.down;
            }
        }
    end_flushing(control);
}
