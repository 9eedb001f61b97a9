"""What every cell's Triton kernels call. Nothing here uses libdevice, which Triton's interpreter lacks."""

import triton
import triton.language as tl

# Tiles


@triton.jit
def span_columns(tile, lanes, WIDTH: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr):
    if GROUPS == 1:
        columns = tile * BLOCK + lanes
        inside = columns < WIDTH
    else:
        group = tile // ((WIDTH // GROUPS + BLOCK - 1) // BLOCK)
        within = tile % ((WIDTH // GROUPS + BLOCK - 1) // BLOCK) * BLOCK + lanes
        columns = group * (WIDTH // GROUPS) + within
        inside = (within < WIDTH // GROUPS) & (group < GROUPS)
    return columns, inside


@triton.jit
def tile_columns(tile, WIDTH: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr):
    """A tile's columns, and which of them exist. No tile crosses from one group into the next."""
    return span_columns(tile, tl.arange(0, BLOCK)[None, :], WIDTH, GROUPS, BLOCK)


@triton.jit
def tiles(count, SIZE: tl.constexpr):
    return (tl.maximum(count, 0) + SIZE - 1) // SIZE


@triton.jit
def wave_rows(starts, wave, exists, origin, ragged, slots):
    """A wave's first row, counted from the block's `origin`, and its rows. Unless `ragged`, it has `slots` of them."""
    first = tl.load(starts + wave, exists & (ragged != 0), wave * slots).to(wave.dtype)
    stop = tl.load(starts + wave + 1, exists & (ragged != 0), (wave + 1) * slots).to(wave.dtype)
    return first - origin, tl.where(exists, stop - first, 0)


@triton.jit
def rows_of_waves(starts, wave, left, origin, ragged, slots, STEP: tl.constexpr, WAVES: tl.constexpr):
    """As `wave_rows` for several waves, of which the first `left` exist. The branch spares a dense call the tables."""
    firsts, counts = (), ()
    for turn in tl.static_range(WAVES):
        firsts = firsts + (wave * slots - origin + turn * STEP * slots,)
        counts = counts + (tl.where(turn < left, slots, 0),)
    if ragged != 0:
        own_firsts, own_counts = (), ()
        for turn in tl.static_range(WAVES):
            first, count = wave_rows(starts, wave + turn * STEP, turn < left, origin, 1, slots)
            own_firsts, own_counts = own_firsts + (first,), own_counts + (count,)
        firsts, counts = own_firsts, own_counts
    return firsts, counts


@triton.jit
def slot_of(row, present, dense_rows, ragged, slots):
    """The slot of a block's row, for stages outside the loop."""
    return tl.load(dense_rows + row, present & (ragged != 0), row) % slots


@triton.jit
def even_share(count, ROWS: tl.constexpr):
    """This team's part of a wave, in whole tiles."""
    share = ((count + ROWS - 1) // ROWS + tl.num_programs(1) - 1) // tl.num_programs(1) * ROWS
    begin = tl.program_id(1) * share
    return begin, tl.minimum(begin + share, count)


@triton.jit
def links(starts, row, present):
    first = tl.load(starts + row, present, 0)
    return first, tl.load(starts + row + 1, present, 0) - first


@triton.jit
def row_sum(x, inside, AXIS: tl.constexpr = 1):
    return tl.sum(tl.where(inside, x, 0), AXIS, keep_dims=True)


@triton.jit
def add_pairs(x, y, other_x, other_y):
    return x + other_x, y + other_y


@triton.jit
def two_row_sums(x, y, inside):
    return tl.reduce(tl.broadcast(tl.where(inside, x, 0), tl.where(inside, y, 0)), 1, add_pairs, keep_dims=True)


@triton.jit
def row_max(x, inside, AXIS: tl.constexpr = 1):
    """`tl.max` drops NaN, so any NaN is added back."""
    largest = tl.max(tl.where(inside & (x == x), x, float("-inf")), AXIS, keep_dims=True)
    return largest + row_sum(tl.where(x == x, 0, x), inside, AXIS)


@triton.jit
def running_sums(x, inside, AXIS: tl.constexpr, REVERSE: tl.constexpr):
    terms = tl.where(inside, x, 0)
    if terms.shape[AXIS] == 1:
        sums = terms
    elif REVERSE:  # Triton's own `reverse` has been wrong on short axes
        sums = tl.flip(tl.cumsum(tl.flip(terms, AXIS), AXIS), AXIS)
    else:
        sums = tl.cumsum(terms, AXIS)
    return sums


@triton.jit
def among(index, limit):
    """Whether `index` is in range. NaN is not."""
    return (index >= 0) & (index < limit)


@triton.jit
def add_rows(sums, values, mask):
    tl.store(sums, tl.load(sums, mask) + tl.sum(values, 0, keep_dims=True), mask)


@triton.jit
def load_parts(addresses, mask, apart, PARTS: tl.constexpr):
    """Loads a product's result, adding up the partial sums that the programs of a split-K product stored."""
    total = tl.load(addresses, mask, 0)
    for part in tl.static_range(1, PARTS):
        total += tl.load(addresses + part * apart, mask, 0)
    return total


# Products. The weights are the left operand, a row for each of the tile's columns of each gate: that side must be
# tall for a GPU's widest instructions, and a batch often is not. Spare lanes repeat a real row, which saves the
# registers of a masked load; their results are never stored. With `PARTS`, that many programs share a tile's terms.


@triton.jit
def weight_rows(
    weight, tile, WIDTH: tl.constexpr, GROUPS: tl.constexpr, GATES: tl.constexpr, PADDED_GATES: tl.constexpr,
    DEPTH: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
):
    lanes = tl.arange(0, PADDED_GATES * BLOCK)[:, None]
    columns, inside = span_columns(tile // PARTS, lanes % BLOCK, WIDTH, GROUPS, BLOCK)
    rows = tl.where(inside & (lanes // BLOCK < GATES), lanes // BLOCK * WIDTH + columns, 0)
    return weight + (tl.program_id(2).to(tl.int64) * GATES * WIDTH + rows) * DEPTH + tile % PARTS * (DEPTH // PARTS)


@triton.jit
def load_slab(rows, start, STOP: tl.constexpr, SLAB: tl.constexpr, SPLIT: tl.constexpr, wanted=None):
    """`SLAB` terms of each row. If split, they come as a batch of shorter rows, which gives each warp its own."""
    if SPLIT == 1:
        terms = tl.arange(0, SLAB)[None, :]
        addresses = rows + terms + start
    else:
        terms = tl.arange(0, SPLIT)[:, None, None] * (SLAB // SPLIT) + tl.arange(0, SLAB // SPLIT)[None, None, :]
        addresses = rows[None, :, :] + terms + start
    if wanted is not None:
        slab = tl.load(addresses, wanted, 0)
    elif STOP > 0 and STOP % SLAB == 0:
        slab = tl.load(addresses)
    else:
        slab = tl.load(addresses, terms < STOP - start, 0)
    return slab


@triton.jit
def load_slabs(
    rows, exists, FIRST: tl.constexpr, LAST: tl.constexpr, STOP: tl.constexpr, SLAB: tl.constexpr, SPLIT: tl.constexpr
):
    """Issues all the loads together. Without the branch, Triton would move each to shared memory before the next."""
    if exists:
        slabs = (load_slab(rows, FIRST * SLAB, STOP, SLAB, SPLIT),)
        for number in tl.static_range(FIRST + 1, LAST):
            slabs = slabs + (load_slab(rows, number * SLAB, STOP, SLAB, SPLIT),)
    else:
        # A load of nothing. Given plain zeros, Triton forgets which axis is contiguous and transposes number by number.
        nothing = load_slab(rows, 0, STOP, SLAB, SPLIT, tl.program_id(0) < 0)
        slabs = (nothing,)
        for _ in tl.static_range(FIRST + 1, LAST):
            slabs = slabs + (nothing,)
    return slabs


@triton.jit
def factors(x, PRECISION: tl.constexpr):
    """The operands that tensor cores get for `x`: pieces that add up to it, the largest first."""
    if PRECISION == "split":
        high = x.to(tl.bfloat16)
        rest = x - high.to(tl.float32)
        middle = rest.to(tl.bfloat16)
        pieces = (high, middle, (rest - middle.to(tl.float32)).to(tl.bfloat16))
    elif PRECISION == "tf32":  # tensor cores would truncate, which shrinks every product
        rounded = ((x.to(tl.uint32, bitcast=True) + 0x1000) & 0xFFFFE000).to(tl.float32, bitcast=True)
        pieces = (tl.where(x == x, rounded, x),)
    else:
        pieces = (x,)
    return pieces


@triton.jit
def no_sums(HEIGHT: tl.constexpr, ROWS: tl.constexpr, SPLIT: tl.constexpr, FLOAT: tl.constexpr):
    zeros = tl.zeros((HEIGHT, ROWS), FLOAT) if SPLIT == 1 else tl.zeros((SPLIT, HEIGHT, ROWS), FLOAT)
    return zeros, zeros


@triton.jit
def add_pieces(sums, left, right, PRECISION: tl.constexpr):
    """`sums` is two accumulators: the leading terms, and the small ones that restore float32's accuracy."""
    leading, small = sums
    if PRECISION == "split":
        small = tl.dot(left[2], right[0], small)
        small = tl.dot(left[1], right[1], small)
        small = tl.dot(left[0], right[2], small)
        small = tl.dot(left[1], right[0], small)
        small = tl.dot(left[0], right[1], small)
        leading = tl.dot(left[0], right[0], leading)
    else:
        leading = tl.dot(left[0], right[0], leading, input_precision=PRECISION, out_dtype=leading.dtype)
    return leading, small


@triton.jit
def total_of(sums, PRECISION: tl.constexpr):
    total, small = sums
    if PRECISION == "split":  # an infinite operand's lesser pieces are NaN
        total += tl.where(tl.abs(total) < float("inf"), small, 0)
    return total


@triton.jit
def add_product(sums, weights, values, SPLIT: tl.constexpr, PRECISION: tl.constexpr):
    values = values if PRECISION == "split" else values.to(weights[0].dtype)
    pieces = factors(tl.permute(values, (1, 0)) if SPLIT == 1 else tl.permute(values, (0, 2, 1)), PRECISION)
    return add_pieces(sums, weights, pieces, PRECISION)


@triton.jit
def product_of(sums, SPLIT: tl.constexpr, PRECISION: tl.constexpr):
    total = total_of(sums, PRECISION)
    if SPLIT == 1:
        result = tl.permute(total, (1, 0))
    else:  # in halves, which is one exchange through shared memory. `tl.sum` would shuffle every value three times
        shares = tl.permute(total, (2, 1, 0))
        for level in tl.static_range(4):
            if SPLIT >> level > 1:
                even, odd = tl.split(tl.reshape(shares, (total.shape[2], total.shape[1], SPLIT >> level + 1, 2)))
                shares = even + odd
        result = tl.reshape(shares, (shares.shape[0], shares.shape[1]))
    return result


@triton.jit
def hold(
    weight, WIDTH: tl.constexpr, GROUPS: tl.constexpr, GATES: tl.constexpr, PADDED_GATES: tl.constexpr,
    DEPTH: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, SLAB: tl.constexpr, SPLIT: tl.constexpr,
    PRECISION: tl.constexpr, SEGMENTS: tl.constexpr,
):
    """This program's one tile of the weights. Loaded before the loop, it stays in shared memory.

    With `SEGMENTS` there is a slab for each segment of the operand.
    """
    rows = weight_rows(weight, tl.program_id(0), WIDTH, GROUPS, GATES, PADDED_GATES, DEPTH, PARTS, BLOCK)
    TERMS: tl.constexpr = 0 if WIDTH == 0 else DEPTH // SEGMENTS if SEGMENTS > 0 else DEPTH // PARTS
    slabs = (factors(load_slab(rows, 0, TERMS, SLAB, SPLIT), PRECISION),)
    for segment in tl.static_range(1, SEGMENTS):
        slabs = slabs + (factors(load_slab(rows + segment * TERMS, 0, TERMS, SLAB, SPLIT), PRECISION),)
    for start in tl.static_range(SLAB, TERMS, SLAB):
        slabs = slabs + (factors(load_slab(rows, start, TERMS, SLAB, SPLIT), PRECISION),)
    return slabs


@triton.jit
def multiply(
    operand, weight, held, tile, wanted, WIDTH: tl.constexpr, GROUPS: tl.constexpr, GATES: tl.constexpr,
    PADDED_GATES: tl.constexpr, DEPTH: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, SLAB: tl.constexpr,
    SPLIT: tl.constexpr, PRECISION: tl.constexpr, AHEAD: tl.constexpr, BLOCK_DIAGONAL: tl.constexpr,
    FLOAT: tl.constexpr,
):
    """One tile of a product, with its gates side by side; zeros unless `wanted`. `operand` points to the rows."""
    TILES_PER_GROUP: tl.constexpr = (WIDTH // GROUPS + BLOCK - 1) // BLOCK
    TERMS: tl.constexpr = DEPTH // PARTS
    sums = no_sums(PADDED_GATES * BLOCK, operand.shape[0], SPLIT, FLOAT)
    operand += tile // TILES_PER_GROUP * DEPTH if BLOCK_DIAGONAL else tile % PARTS * TERMS
    exists = tile < GROUPS * TILES_PER_GROUP * PARTS
    if held is None:
        if exists & wanted:
            rows = weight_rows(weight, tile, WIDTH, GROUPS, GATES, PADDED_GATES, DEPTH, PARTS, BLOCK)
            for start in tl.range(0, TERMS, SLAB, num_stages=3):
                weights = factors(load_slab(rows, start, TERMS, SLAB, SPLIT), PRECISION)
                sums = add_product(sums, weights, load_slab(operand, start, TERMS, SLAB, SPLIT), SPLIT, PRECISION)
    elif wanted:
        for first in tl.static_range(0, len(held), AHEAD):
            slabs = load_slabs(operand, exists, first, min(len(held), first + AHEAD), TERMS, SLAB, SPLIT)
            for number in tl.static_range(len(slabs)):
                sums = add_product(sums, held[first + number], slabs[number], SPLIT, PRECISION)
    return product_of(sums, SPLIT, PRECISION)


@triton.jit
def multiply_segments(segments, held, PRECISION: tl.constexpr, FLOAT: tl.constexpr):
    """A whole product, of an operand that is in registers."""
    sums = no_sums(held[0][0].shape[0], segments[0].shape[0], 1, FLOAT)
    for number in tl.static_range(len(segments)):
        sums = add_product(sums, held[number], segments[number], 1, PRECISION)
    return product_of(sums, 1, PRECISION)


@triton.jit
def multiply_values(left, right, inside, PRECISION: tl.constexpr):
    """`[..., M, K] @ [..., K, N]`. `inside` is a row that says which of the terms exist; the others may hold NaN."""
    RANK: tl.constexpr = len(left.shape)
    DEPTH: tl.constexpr = inside.shape[1]
    left = tl.where(tl.reshape(inside, (DEPTH,)), left, 0)
    right = tl.where(tl.reshape(inside, (DEPTH, 1)), right, 0)
    HEIGHT: tl.constexpr = left.shape[RANK - 2]
    WIDTH: tl.constexpr = right.shape[RANK - 1]
    if DEPTH < 16 or HEIGHT < 8 or WIDTH < 8:  # too small for tensor cores
        product = tl.sum(tl.expand_dims(left, RANK) * tl.expand_dims(right, RANK - 2), RANK - 1)
    else:
        # Only the shape of this is used: the leading axes of both, and two of size 1.
        batch = tl.sum(tl.sum(tl.zeros_like(left), RANK - 1, True), RANK - 2, True)
        batch += tl.sum(tl.sum(tl.zeros_like(right), RANK - 1, True), RANK - 2, True)
        COUNT: tl.constexpr = batch.numel
        if COUNT == 1:  # Hopper's wide instructions take no batch
            a, b = tl.reshape(left, (HEIGHT, DEPTH)), tl.reshape(right, (DEPTH, WIDTH))
        else:
            a = tl.reshape(tl.broadcast(left, batch)[0], (COUNT, HEIGHT, DEPTH))
            b = tl.reshape(tl.broadcast(right, batch)[0], (COUNT, DEPTH, WIDTH))
        sums = no_sums(HEIGHT, WIDTH, COUNT, a.dtype)
        sums = add_pieces(sums, factors(a, PRECISION), factors(b, PRECISION), PRECISION)
        shaped = tl.broadcast(batch, tl.zeros((HEIGHT, WIDTH), a.dtype))[0]
        product = tl.reshape(total_of(sums, PRECISION), shaped.shape)
    return product


@triton.jit
def halves(x):
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


# Grid barriers. Whatever a program does between `arrive` and `wait` is hidden behind the barrier's latency.


@triton.jit
def team_counter(counters, ALL_TEAMS: tl.constexpr):
    """The address of this team's barrier counter, which has a cache line of its own."""
    return counters if ALL_TEAMS else counters + (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * 16


@triton.jit
def arrive(counter, goal, ALL_TEAMS: tl.constexpr, THROUGH_MEMORY: tl.constexpr):
    """Tells the team that this program's stores are done, and returns the counter's new goal.

    With no counter there is no grid barrier, and only the program's own warps may need to synchronise.
    """
    if counter is not None:
        tl.debug_barrier()  # this program's stores come before its release
        tl.atomic_add(counter, 1, sem="release", scope="gpu")
        goal += tl.num_programs(0) * (tl.num_programs(1) if ALL_TEAMS else 1)
    elif THROUGH_MEMORY:
        tl.debug_barrier()
    return goal


@triton.jit
def wait(counter, goal, patience, failed, alarm):
    """After `patience` polls, a program sets both flags and raises the counter past every goal, so that all finish."""
    if counter is not None:
        arrived = tl.zeros((), tl.int64)
        polls = tl.zeros((), tl.int64)
        while (arrived < goal) & (polls < patience):
            arrived = tl.atomic_add(counter, 0, sem="acquire", scope="gpu")
            polls += 1
        if arrived < goal:
            tl.atomic_max(counter, 1 << 62, sem="relaxed", scope="gpu")
            tl.store(failed, 1)
            tl.store(alarm, 1)
        tl.debug_barrier()  # this program's loads come after its acquire


# Random masks, as `noise.uniform` in the runtime defines them


@triton.jit
def mix(bits):
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


@triton.jit
def uniform(first_key, second_key, SALT: tl.constexpr, columns):
    first = mix(first_key.to(tl.uint32) + SALT * 0x85EBCA6B % (1 << 32))
    second = mix(second_key.to(tl.uint32) ^ first)
    return (mix((columns.to(tl.uint32) * 0x9E3779B1 + first) ^ second) >> 8).to(first_key.dtype) * (1 / (1 << 24))


# Pointwise functions, in float32 or float64. All pass NaN on.


@triton.jit
def divide(a, b):
    """Rounded correctly, unlike `/` in float32: the mean of equal numbers must be that number."""
    if a.dtype == tl.float32:
        top, bottom = tl.broadcast(a, b)
        quotient = tl.div_rn(top, bottom)
    else:
        quotient = a / b
    return quotient


@triton.jit
def sqrt(x):
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@triton.jit
def expm1(x):
    """Near 0, where `exp(x) - 1` cancels, the Taylor series."""
    TERMS: tl.constexpr = 7 if x.dtype == tl.float32 else 13
    series = 1 + x * (1 / TERMS)
    for done in tl.static_range(1, TERMS - 1):
        series = 1 + x * (1 / (TERMS - done)) * series
    return tl.where(tl.abs(x) < 0.35, x * series, tl.exp(x) - 1)


@triton.jit
def tanh(x):
    fall = expm1(tl.abs(x) * -2)
    size = fall / (-2 - fall)
    return tl.where(x == 0, x, tl.where(x < 0, -size, size))


@triton.jit
def log1p(x):
    """`x / (rounded - 1)` undoes the rounding of `1 + x`."""
    rounded = 1 + x
    corrected = tl.log(rounded) * tl.where(tl.abs(x) < 1, x / (rounded - 1), 1)
    return tl.where(rounded == 1, x, corrected)


@triton.jit
def softplus(x):
    return tl.where(x > 0, x, 0) + log1p(tl.exp(-tl.abs(x)))


@triton.jit
def atan(x):
    """Halving the angle twice brings its tangent under 0.2, where the series is short."""
    TERMS: tl.constexpr = 6 if x.dtype == tl.float32 else 12
    steep = tl.abs(x) > 1
    slope = tl.where(steep, 1 / tl.abs(x), tl.abs(x))
    for _ in tl.static_range(2):
        slope = slope / (1 + sqrt(1 + slope * slope))
    series = tl.zeros_like(slope)
    for done in tl.static_range(TERMS):
        series = 1 / (2 * (TERMS - done) - 1) - slope * slope * series
    angle = 4 * slope * series
    angle = tl.where(steep, 1.5707963267948966 - angle, angle)
    return tl.where(x == 0, x, tl.where(x < 0, -angle, angle))


@triton.jit
def power(base, exponent):
    size = tl.exp(exponent * tl.log(tl.abs(base)))
    size = tl.where((tl.abs(base) == 1) & (exponent == exponent), 1, size)
    whole = tl.floor(exponent) == exponent
    odd = whole & (tl.floor(exponent * 0.5) * 2 != exponent)
    signed = tl.where(odd, size * -1, tl.where(whole | (base == float("-inf")) | (base == 0), size, float("nan")))
    negative = (base < 0) | (1 / base < 0)  # -0 too
    return tl.where((exponent == 0) | (base == 1), 1, tl.where(negative, signed, size))


@triton.jit
def trunc(x):
    return tl.where(x < 0, tl.ceil(x), tl.floor(x))


@triton.jit
def round_to_even(x):
    below = tl.floor(x)
    is_odd = tl.floor(below * 0.5) * 2 != below
    return tl.where((x - below > 0.5) | ((x - below == 0.5) & is_odd), tl.ceil(x), below)


@triton.jit
def less_multiple(rest, step):
    """`rest` less the largest multiple of `step` in it, exactly: each half of `step` gives an exact product."""
    times = tl.floor(rest / step)
    high = ((step.to(tl.int64, bitcast=True) >> 27) << 27).to(tl.float64, bitcast=True)
    left = (rest - times * high) - times * (step - high)
    return tl.where((rest >= step) & (times < 16777216), tl.where(left < 0, left + step, left), rest)


@triton.jit
def fmod(a, b):
    """Triton's `%` rounds the product of the quotient and the divisor. This takes 20 bits of the quotient at a time."""
    top, bottom = tl.broadcast(a, b)
    is_valid = (tl.abs(top) < float("inf")) & (tl.abs(bottom) > 0)
    divisor = tl.where(is_valid, tl.abs(bottom), 1).to(tl.float64)
    rest = less_multiple(tl.where(is_valid, tl.abs(top), 0).to(tl.float64), divisor)
    while tl.max((rest >= divisor).to(tl.int32)) > 0:
        bits = tl.where(rest >= divisor, (tl.log(rest) - tl.log(divisor)) * 1.4426950408889634 - 20, 0)
        third = ((tl.ceil(tl.maximum(bits, 0) / 3).to(tl.int64) + 1023) << 52).to(tl.float64, bitcast=True)
        rest = less_multiple(rest, divisor * third * third * third)
    signed = tl.where(top < 0, rest.to(a.dtype) * -1, tl.where(top == 0, top, rest.to(a.dtype)))
    return tl.where(is_valid, signed, float("nan"))


@triton.jit
def remainder(a, b):
    rest = fmod(a, b)
    return tl.where((rest != 0) & ((b < 0) != (rest < 0)), rest + b, rest)


@triton.jit
def floor_divide(a, b):
    rest = fmod(a, b)
    near = divide(a - rest, b) - ((rest != 0) & ((b < 0) != (rest < 0))).to(a.dtype)
    whole = tl.floor(near) + (near - tl.floor(near) > 0.5).to(a.dtype)
    return tl.where(b == 0, divide(a, b), tl.where(near == 0, divide(a, b) * 0, whole))
