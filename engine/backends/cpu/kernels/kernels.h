/* The operations that a model is made of. binding.py mirrors these structs.
 *
 * Activations are fp32 between operations. Every thread of a team calls each operation, which
 * shares out its own work and returns when all of it is done. */
#pragma once

#include <stdint.h>

#include "team.h"

enum {
    PANEL = 16,        /* output columns in a panel of weights */
    BLOCK_TOKENS = 16, /* tokens in a block of the KV cache, whose keys make one panel */
    DEPTH_UNIT = 32,   /* Weights are padded to a multiple of this many inputs. */
    SUPERBLOCK = 256,  /* inputs of a quantized panel whose scales lie together */
    MAX_HEAD_SIZE = 512,
    LOW_RANK_SEGMENT = 512, /* inputs that one task of an adapter sums */
};

typedef enum { ABSENT, BF16, FP16, FP32, BF12, FP8, INT8, INT6, INT5, INT4, TABLE4 } Format;

/* How a matrix is packed. panels.h has the details. */
typedef struct {
    int64_t format;           /* of the weights, or of their codes */
    int64_t group;            /* inputs that share a scale: a power of two from 16 to SUPERBLOCK */
    int64_t fine, coarse;     /* the formats of a group's scale, and of a superblock's factor on it */
    int64_t has_offsets;      /* in the same formats */
    int64_t superblock_bytes; /* of a whole one */
    int64_t panel_bytes;
    uint8_t table[16]; /* the INT8 code that each of TABLE4's stands for, or BF12's high byte */
    /* For BF12: where each panel's list begins in this same array, and then the lists. An entry is a
     * place among the panel's bytes in BF16, times 256, plus the byte there. INT32_MAX ends a list. */
    const int32_t *exceptions;
} Layout;

/* One row per token. */
typedef struct {
    float *data;
    int64_t width, stride;
} Matrix;

/* Where a step's tokens and their contexts lie in one pool of the KV cache. */
typedef struct {
    const int64_t *slots;  /* [tokens] block * BLOCK_TOKENS + place in the block */
    const int64_t *tables; /* [sequences][table_width] */
} Paging;

/* The sequences of a step, packed one after another. */
typedef struct {
    int64_t tokens, sequences;
    const int64_t *starts;    /* [sequences + 1] each sequence's first row */
    const int64_t *states;    /* [sequences] the slot of its recurrent state */
    const int64_t *positions; /* [tokens] */
    const int64_t *reaches;   /* [tokens] the last position that each sees; never decreasing */
    Paging whole, windowed;
    int64_t table_width;
} Batch;

/* The tokens' choices of experts, sorted by expert. Choice c is token c / chosen's. */
typedef struct {
    int64_t experts, chosen;
    int32_t *bounds; /* [experts + 1] No two layers may share it: a thread that lags still counts tasks by it. */
    int32_t *order;  /* the choice at each sorted place */
    int32_t *places; /* the place of each choice */
    float *shares;   /* of each choice */
} Groups;

typedef struct {
    Matrix input, output;
    const char *panels;
    const Layout *layout;
    const float *bias;    /* or NULL */
    const int64_t *order; /* the column of the input that each row of a panel meets, or NULL */
    char *scratch;        /* room for the padded input in fp32, and 1 KiB that AMX reads past it */
    int64_t narrow;       /* the input may be rounded to int8 or bf16, to suit the weights */
    int64_t add;          /* add to the output instead of replacing it */
    const Groups *groups; /* If not NULL, experts' panels follow each other, and rows are sorted choices. */
    int64_t gathers;      /* but the input has a row for each token */
    int64_t copied;       /* the scratch holds this input already */
} Linear;

typedef struct {
    Matrix input, output;
    const float *weight;
    int64_t size; /* each run of this many columns is normalized by itself */
    double epsilon;
} RmsNorm;

typedef struct {
    Matrix heads;    /* rotated in place */
    Matrix cos, sin; /* half as wide as the part of a head that turns */
    int64_t head_size;
} Rotary;

typedef enum { IDENTITY, SILU, GELU, SIGMOID, RELU2, CLAMPED_SILU } Function;

/* output = function(input) * factor. An input of one column serves for all. */
typedef struct {
    Matrix input, factor, output; /* The factor may have no data. */
    int64_t function;
    double steepness, limit; /* of CLAMPED_SILU */
    int64_t rows_per_token;
} Activation;

typedef struct {
    Matrix input, output; /* output += scale * input */
    double scale;
} Add;

typedef struct {
    Matrix queries, keys, values, output; /* Keys and values have no data if the cache has them. */
    uint16_t *key_cache;   /* fp16 [blocks][kv_heads][key size][BLOCK_TOKENS] */
    uint16_t *value_cache; /* fp16 [blocks][kv_heads][ceil(value size / PANEL)][BLOCK_TOKENS][PANEL] */
    const float *sinks;    /* one logit per query head, or NULL */
    int64_t kv_heads;
    int64_t window; /* 0: unlimited */
    double scale;
    double soft_cap; /* 0: none */
    int64_t causal;  /* even where the batch's tokens reach further */
} Attention;

typedef struct {
    Matrix logits;
    const Groups *groups; /* the result */
    const float *bias;    /* on the scores, for the choice alone, or NULL */
    const float *scales;  /* on each expert's share */
    int64_t sigmoid;      /* or else softmax */
    int64_t normalize;    /* a token's shares, so that they sum to 1 */
} Route;

/* Sums each token's results, by their shares. */
typedef struct {
    Matrix results, output;
    const Groups *groups;
    int64_t add;
} Combine;

/* Of each channel, over its last inputs. */
typedef struct {
    Matrix input, output;
    const float *weights; /* [taps][channels], the latest last */
    const float *bias;    /* or NULL */
    float *states;        /* [slots][taps - 1][channels] */
    int64_t taps, silu;
} Convolution;

/* Mamba-2, or the gated delta net if there are rates. base.py has the formulas. */
typedef struct {
    Matrix queries, keys, values, steps, rates, output;
    const float *decays, *step_bias; /* [heads] */
    const float *skip;               /* [heads], or NULL */
    float *states;                   /* [slots][heads][ceil(value size / PANEL)][key size][PANEL] */
    int64_t key_size;
    double least_step, most_step;
} Recurrence;

/* One adapter's part in one projection. */
typedef struct {
    const char *shrink; /* [ceil(rank / PANEL)][inputs][PANEL] */
    const char *expand; /* [ceil(outputs / PANEL)][rank][PANEL] */
    int64_t rank;       /* 0: it has none */
} LowRank;

/* Adds each token's adapter to some projections of one input. */
typedef struct {
    Matrix input;
    const Matrix *outputs;
    const LowRank *matrices; /* [adapters][projections] */
    const int64_t *adapters; /* [tokens] -1: none */
    float *scratch;          /* [tokens][projections][segments][most_rank] */
    int64_t projections, most_rank; /* a multiple of PANEL */
    int64_t format;                 /* FP16 or FP32 */
} Adapt;

/* How to choose one token. */
typedef struct {
    int64_t row;
    double temperature; /* 0: greedy */
    int64_t top_k;
    double top_p, min_p;
    double share;  /* in (0, 1]: where the draw falls in the cumulative distribution */
    int64_t token; /* the result, or -1 if none is possible */
} Choice;

typedef enum {
    LINEAR, RMS_NORM, ROTARY, ACTIVATION, ADD, ATTENTION, ROUTE, COMBINE, CONVOLUTION, RECURRENCE, ADAPT
} Kind;

typedef struct {
    int64_t kind;
    const void *arguments;
} Operation;

void run_linear(const Linear *linear, int64_t tokens, Team *team);
void run_rms_norm(const RmsNorm *norm, int64_t tokens, Team *team);
void run_rotary(const Rotary *rotary, int64_t tokens, Team *team);
void run_activation(const Activation *activation, int64_t tokens, Team *team);
void run_add(const Add *add, int64_t tokens, Team *team);
void run_attention(const Attention *attention, const Batch *batch, Team *team);
void run_route(const Route *route, int64_t tokens, Team *team);
void run_combine(const Combine *combine, int64_t tokens, Team *team);
void run_convolution(const Convolution *convolution, const Batch *batch, Team *team);
void run_recurrence(const Recurrence *recurrence, const Batch *batch, Team *team);
void run_adapt(const Adapt *adapt, int64_t tokens, Team *team);

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline float *row_of(Matrix matrix, int64_t row) { return matrix.data + row * matrix.stride; }
