/* output = input x weights (+ bias) (+ output): cuts the work to fit the caches, and shares it out. */
#include "rounding.h"
#include "tiles.h"

enum {
    BLOCK_BYTES = 1 << 18, /* of input, which stays in the L2 cache while the panels go by */
    LEAST_BLOCK_TILES = 8, /* With fewer, fetching and unpacking the panels would show. */
    MOST_BLOCK_TILES = 24,
    WHOLE_BF12 = 3 * SUPERBLOCK, /* Up to this depth, one stretch beats a long and a short one. */
    COPIED_AT_ONCE = 1024,
};

/* How one matrix meets its rows: a plain linear's whole batch, or the tokens that chose one expert. */
typedef struct {
    const Linear *linear;
    Format precision; /* of the input */
    int64_t tokens, tiles, blocks, depth, panels;
    int64_t earlier_rows, earlier_panels; /* those of other experts */
    int streams;     /* panels in a tile */
    int64_t spacing; /* between them, so that each is a long stream, which the hardware prefetches */
    int direct;      /* The only tile reads the weights where they lie. */
    int amx;         /* The tiles run on the matrix unit. */
    int tile_rows;   /* at most */
    int64_t stretch; /* inputs that the tiles go over at once */
} Plan;

static Format precision_for(const Linear *linear) {
    Format format = linear->layout->format;
#ifdef BF16_DOT
    if (linear->narrow && (format == BF16 || format == BF12)) return BF16;
#endif
    return linear->narrow && format >= INT8 ? INT8 : FP32;
}

/* Each group's sums must leave it to be scaled, which few rows or short groups do not repay. */
static int uses_amx(const Plan *plan) {
    if (plan->precision != INT8) return HAS_AMX && plan->precision == BF16;
    return HAS_AMX && plan->tokens > INTEGER_ROWS && plan->linear->layout->group > SLICE;
}

static int64_t stretch_for(const Plan *plan, Format format) {
    if (plan->direct) return plan->depth;
    if (format == BF12) return plan->depth <= WHOLE_BF12 ? plan->depth : STRETCH;
    if (is_quantized(format)) return plan->precision == INT8 ? STRETCH : SUPERBLOCK;
    return divide_up(plan->depth, divide_up(plan->depth, STRETCH) * DEPTH_UNIT) * DEPTH_UNIT;
}

INLINE int64_t input_bytes(const Plan *plan, int64_t depth) {
    if (plan->precision == INT8) return rounded_bytes(plan->linear->layout, depth);
    return depth * (plan->precision == BF16 ? 2 : 4);
}

static Plan plan_for(const Linear *linear, int64_t expert, int64_t earlier_rows, int64_t tokens) {
    Plan plan = {.linear = linear, .precision = precision_for(linear), .tokens = tokens,
                 .depth = divide_up(linear->input.width, DEPTH_UNIT) * DEPTH_UNIT, .earlier_rows = earlier_rows,
                 .panels = divide_up(linear->output.width, PANEL), .streams = panels_for(tokens)};
    Format format = linear->layout->format;
    plan.earlier_panels = expert * plan.panels;
    plan.spacing = divide_up(plan.panels, plan.streams);
    plan.amx = uses_amx(&plan);
    plan.tile_rows = plan.amx ? AMX_ROWS : plan.precision == INT8 ? INTEGER_ROWS : TILE_ROWS;
    plan.tiles = divide_up(tokens, plan.tile_rows);
    if (plan.precision == INT8) plan.direct = tokens <= DIRECT_ROWS;
    else plan.direct = plan.tiles == 1 && (is_plain(format) || plan.precision == BF16);
    plan.stretch = stretch_for(&plan, format);
    int64_t fitting = BLOCK_BYTES / (input_bytes(&plan, plan.depth) * larger(plan.tile_rows, TILE_ROWS));
    plan.blocks = divide_up(plan.tiles, smaller(larger(fitting, LEAST_BLOCK_TILES), MOST_BLOCK_TILES));
    return plan;
}

/* Even tiles: 16 rows go faster as 5 + 5 + 6 than as 6 + 6 + 4. */
INLINE int64_t first_row(const Plan *plan, int64_t tile) {
    return plan->earlier_rows + tile * plan->tokens / plan->tiles;
}

/* The inputs `from` on, of one tile's rows. */
static void copy_input(const Plan *plan, int64_t tile, int64_t from) {
    const Linear *linear = plan->linear;
    int64_t first = first_row(plan, tile), rows = first_row(plan, tile + 1) - first;
    int64_t count = smaller(COPIED_AT_ONCE, linear->input.width - from);
    char *to = linear->scratch + first * input_bytes(plan, plan->depth) + rows * input_bytes(plan, from);
    for (int row = 0; row < rows; row++) {
        int64_t source = linear->gathers ? linear->groups->order[first + row] / linear->groups->chosen : first + row;
        const float *whole = row_of(linear->input, source), *input = whole + from;
        float gathered[COPIED_AT_ONCE];
        if (linear->order) {
            for (int64_t k = 0; k < count; k++) gathered[k] = whole[linear->order[from + k]];
            input = gathered;
        }
        if (plan->precision == INT8) round_to_bytes(input, count, linear->layout, row, rows, to);
        else copy_floats(input, count, plan->precision, row, rows, to);
    }
}

/* A stretch of a few panels, as the tiles read it. */
typedef struct {
    Strip weights[STREAMS][WHOLE_BF12 / 2]; /* fp32 ones, or steps of bf16 or of codes */
    Scaling scalings[TILE_PANELS][STRETCH / SLICE];
} Unpacked;

/* Returns the weights of a tile's panel `s`. */
INLINE const char *prepare(const Plan *plan, int64_t panel, int64_t from, int64_t depth, Unpacked *unpacked, int s) {
    const Layout *layout = plan->linear->layout;
    const char *packed = stretch_at(plan->linear->panels, layout, panel, from);
    if (plan->direct || is_plain(layout->format)) return packed;
    Strip *weights = unpacked->weights[s];
    for (int64_t k = 0; k < depth; k += SUPERBLOCK, packed += layout->superblock_bytes) {
        int64_t part = smaller(SUPERBLOCK, depth - k);
        if (layout->format == BF12) expand_bf12(layout, packed, panel, from + k, part, weights + k / 2);
        else if (plan->precision == FP32) dequantize(layout, packed, part, weights + k);
        else
            unpack(layout, packed, part, plan->amx, (char *)(weights + k / STEP_CODES),
                   unpacked->scalings[s] + k / summed_depth(layout));
    }
    return (const char *)weights;
}

INLINE void multiply_tile(const Plan *plan, Tile *tile) {
    const Layout *layout = plan->linear->layout;
#ifdef BF16_DOT
    if (plan->direct && layout->format == BF12) return multiply_bf12(tile, layout);
#endif
#if HAS_AMX
    if (plan->amx && plan->precision == BF16) return multiply_amx_bf16(tile, plan->direct);
    if (plan->amx) return multiply_amx_codes(tile, layout);
#endif
    if (plan->precision != INT8) multiply_floats(tile, unpacked_format(layout->format), plan->precision, plan->direct);
    else if (plan->direct) multiply_codes(tile, layout);
    else multiply_unpacked_codes(tile, layout);
}

INLINE void write_output(const Plan *plan, const Tile *tile, int64_t first, int64_t panel) {
    const Linear *linear = plan->linear;
    for (int s = 0; s < plan->streams && panel < plan->panels; s++, panel += plan->spacing) {
        int64_t columns = linear->output.width - panel * PANEL;
        for (int row = 0; row < tile->rows; row++) UNROLLED for (int part = 0; part < PARTS; part++) {
            int64_t at = panel * PANEL + part * LANES, count = columns - part * LANES;
            float *output = row_of(linear->output, first + row) + at;
            Vector sum = tile->sums[row * plan->streams + s].part[part];
            if (linear->bias) sum += load_some(linear->bias + plan->earlier_panels * PANEL + at, count);
            if (linear->add) sum += load_some(output, count);
            store_some(output, sum, count);
        }
    }
}

/* The tiles from `first_tile` to `end_tile`, against the panels that one tile spans. */
static void multiply_block(const Plan *plan, int64_t first_tile, int64_t end_tile, int64_t panel) {
    const Layout *layout = plan->linear->layout;
    int streams = plan->streams;
    int64_t starts[MOST_BLOCK_TILES + 1], tiles = end_tile - first_tile, row_bytes = input_bytes(plan, plan->depth);
    for (int64_t t = 0; t <= tiles; t++) starts[t] = first_row(plan, first_tile + t);
    int64_t tile_sums = (plan->amx ? AMX_ROWS : divide_up(plan->tokens, plan->tiles)) * streams;
    Strip sums[MOST_BLOCK_TILES * (HAS_AMX ? AMX_ROWS : TILE_ROWS) * TILE_PANELS];
    memset(sums, 0, tiles * tile_sums * sizeof(Strip));
    Unpacked unpacked;
    Tile tile = {.scalings = unpacked.scalings[0],
                 .pace = divide_up(layout->panel_bytes, plan->depth / DEPTH_UNIT * tiles)};
    for (int64_t from = 0; from < plan->depth; from += plan->stretch) {
        tile.depth = smaller(plan->stretch, plan->depth - from);
        int last = from + tile.depth == plan->depth;
        for (int s = 0; s < streams; s++) {
            /* Past the last panel, that one's work is repeated. */
            int64_t own = plan->earlier_panels + smaller(panel + s * plan->spacing, plan->panels - 1);
            tile.panels[s] = own;
            tile.weights[s] = prepare(plan, own, from, tile.depth, &unpacked, s);
            tile.upcoming[s] = stretch_at(plan->linear->panels, layout, own + last, last ? 0 : from + tile.depth);
        }
        int64_t skipped = input_bytes(plan, from);
        for (int64_t t = 0; t < tiles; t++) {
            tile.rows = starts[t + 1] - starts[t];
            tile.input = plan->linear->scratch + starts[t] * row_bytes + tile.rows * skipped;
            tile.sums = sums + t * tile_sums;
            multiply_tile(plan, &tile);
            if (last) write_output(plan, &tile, starts[t], panel);
        }
    }
}

void run_linear(const Linear *linear, int64_t tokens, Team *team) {
    const Groups *groups = linear->groups;
    int64_t experts = groups ? groups->experts : 1, rows = tokens * (groups ? groups->chosen : 1);
    int amx = 0;
    int64_t used = 0, tiles = 0, products = 0, pieces = divide_up(linear->input.width, COPIED_AT_ONCE);
    Plan plans[smaller(experts, rows)];
    for (int64_t expert = 0; expert < experts; expert++) {
        int64_t first = groups ? groups->bounds[expert] : 0, end = groups ? groups->bounds[expert + 1] : rows;
        if (first == end) continue;
        Plan plan = plans[used++] = plan_for(linear, expert, first, end - first);
        tiles += plan.tiles, products += plan.blocks * plan.spacing, amx |= plan.amx;
    }
    const Plan *plan = plans;
    int64_t earlier = 0; /* the tasks of the plans before it */
    FOR_LIGHT_TASKS(task, team, linear->copied ? 0 : tiles * pieces, rows / tiles * plans->depth / pieces) {
        while (task - earlier >= plan->tiles * pieces) earlier += plan++->tiles * pieces;
        copy_input(plan, (task - earlier) / pieces, (task - earlier) % pieces * COPIED_AT_ONCE);
    }
    plan = plans, earlier = 0;
    if (amx) configure_amx(plans->precision);
    FOR_TASKS(task, team, products, 1, INT64_MAX) {
        for (; task - earlier >= plan->blocks * plan->spacing; plan++) earlier += plan->blocks * plan->spacing;
        int64_t block = (task - earlier) / plan->spacing;
        multiply_block(plan, block * plan->tiles / plan->blocks, (block + 1) * plan->tiles / plan->blocks,
                       (task - earlier) % plan->spacing);
    }
    if (amx) release_amx();
}
