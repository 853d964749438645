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

/* The sequences of a step, packed one after another. */
typedef struct {
    int64_t tokens, sequences;
    const int64_t *starts;       /* [sequences + 1] each sequence's first row */
    const int64_t *positions;    /* [tokens] */
    const int64_t *reaches;      /* [tokens] the last position that each sees; never decreasing */
    const int64_t *slots;        /* [tokens] block * BLOCK_TOKENS + place in the block */
    const int64_t *block_tables; /* [sequences][table_width] */
    int64_t table_width;
} Batch;

typedef struct {
    Matrix input, output;
    const char *panels;
    const Layout *layout;
    const float *bias;    /* or NULL */
    const int64_t *order; /* the column of the input that each row of a panel meets, or NULL */
    char *scratch;        /* room for the padded input in fp32 */
    int64_t narrow;       /* the input may be rounded to int8 or bf16, to suit the weights */
    int64_t add;          /* add to the output instead of replacing it */
} Linear;

typedef struct {
    Matrix input, output;
    const float *weight;
    int64_t size; /* each run of this many columns is normalized by itself */
    double epsilon;
} RmsNorm;

typedef struct {
    Matrix heads;    /* rotated in place */
    Matrix cos, sin; /* half a head wide */
} Rotary;

typedef struct {
    Matrix gate, up, output;
} GatedSilu;

typedef struct {
    Matrix input, output; /* output += scale * input */
    double scale;
} Add;

typedef struct {
    Matrix queries, keys, values, output;
    uint16_t *key_cache;   /* fp16 [blocks][kv_heads][key size][BLOCK_TOKENS] */
    uint16_t *value_cache; /* fp16 [blocks][kv_heads][ceil(value size / PANEL)][BLOCK_TOKENS][PANEL] */
    const float *sinks;    /* one logit per query head, or NULL */
    int64_t kv_heads;
    int64_t window; /* 0: unlimited */
    double scale;
    double soft_cap; /* 0: none */
} Attention;

/* How to choose one token. */
typedef struct {
    int64_t row;
    double temperature; /* 0: greedy */
    int64_t top_k;
    double top_p, min_p;
    double share;  /* in (0, 1]: where the draw falls in the cumulative distribution */
    int64_t token; /* the result, or -1 if none is possible */
} Choice;

typedef enum { LINEAR, RMS_NORM, ROTARY, GATED_SILU, ADD, ATTENTION } Kind;

typedef struct {
    int64_t kind;
    const void *arguments;
} Operation;

void run_linear(const Linear *linear, int64_t tokens, Team *team);
void run_rms_norm(const RmsNorm *norm, int64_t tokens, Team *team);
void run_rotary(const Rotary *rotary, int64_t tokens, Team *team);
void run_gated_silu(const GatedSilu *gated, int64_t tokens, Team *team);
void run_add(const Add *add, int64_t tokens, Team *team);
void run_attention(const Attention *attention, const Batch *batch, Team *team);

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline float *row_of(Matrix matrix, int64_t row) { return matrix.data + row * matrix.stride; }
