// The CPU kernels as plain C, free of Python. Callers have checked every shape and index.
//
// A result's bits depend only on its own row's inputs: not on the other rows, the number of
// threads or the instruction set. That needs -ffp-contract=off, so that the only fused
// multiply-adds are those that the source spells out.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    PANEL = 16,  // columns that one tile pass takes as a unit, and the tokens in a KV page
    GROUP = 64,  // columns of a packed matrix that lie together
    BLOCK = 256,  // inputs of an integer matrix that share a scale
    BUNDLE = 8,   // inputs of an integer matrix whose bits are packed together
    SPAN = 32,     // inputs whose 4-bit products fit in 16 bits; rotated matrices are padded to it
    QUAD = 4,      // bytes in a word
#if defined(__x86_64__)
    BYTE_OFFSET = 128,  // added to stored bytes, because x86 multiplies unsigned by signed ones
#else
    BYTE_OFFSET = 0,
#endif
    MAX_HEAD_DIM = 512,
    MOST_EXPERTS = 512,
    NO_TOKEN = -1,
    MOST_PRODUCTS = 36,  // in one of Winograd's convolutions
};

typedef enum { FLOAT32, FLOAT16, BFLOAT16 } item_type;
typedef enum {
    IDENTITY, GELU_TANH, GELU, RELU, SILU, TANH, SIGMOID,
    // Only `combine` has these.
    RELU6, LEAKY_RELU, HARDSIGMOID, HARDSWISH, STEP, STEP_INCLUSIVE,
} activation_kind;

static inline size_t item_bytes(item_type type) { return type == FLOAT32 ? 4 : 2; }
static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t pieces(int64_t count, int64_t size) { return (count + size - 1) / size; }
static inline int64_t round_up(int64_t count, int64_t size) { return pieces(count, size) * size; }

// Its weights are floats of `type`, or else integers of `bits`.
typedef struct {
    item_type type;
    int bits;
    int64_t inputs, outputs;
    char *weights;      // floats [groups, inputs, GROUP], or bytes [groups, bundles, bits * GROUP]
    float unit;         // what the stored weights are multiples of: a power of two, 1 for integers
    const float *bias;  // [outputs], or NULL
    // For integers, as quantise.h explains them.
    float *scales;           // [groups, pieces(inputs, BLOCK), GROUP]
    float *centre, *spread;  // [inputs]
    bool is_row_major;       // whether the words of each group are transposed, to [GROUP, words]
} matrix;

static inline int64_t bundle_bytes(int bits) { return bits * GROUP; }
static inline int largest_weight(int bits) { return (1 << (bits - 1)) - 1; }

static inline bool is_rotated(const matrix *m) { return m->bits <= 8; }

// How many of a block's inputs are stored, with the padding after the matrix's last.
static inline int64_t stored_inputs(const matrix *m, int64_t first) {
    return round_up(smaller(BLOCK, m->inputs - first), is_rotated(m) ? SPAN : BUNDLE);
}

static inline int64_t group_bundles(const matrix *m) {
    return round_up(m->inputs, is_rotated(m) ? SPAN : BUNDLE) / BUNDLE;
}

static inline char *bundle_at(const matrix *m, int64_t group, int64_t input) {
    return m->weights + (group * group_bundles(m) + input / BUNDLE) * bundle_bytes(m->bits);
}

static inline int64_t output_words(const matrix *m) { return group_bundles(m) * m->bits / QUAD; }

static inline char *word_at(const matrix *m, int64_t output, int64_t word) {
    const int64_t column = output % GROUP, words = output_words(m);
    return m->weights + (m->is_row_major ? output * words + word : (output - column) * words + word * GROUP + column) * QUAD;
}

static inline float *scales_at(const matrix *m, int64_t group, int64_t input) {
    return m->scales + (group * pieces(m->inputs, BLOCK) + input / BLOCK) * GROUP;
}

// Fills a matrix: its weights, and for integers its scales, centre and spread.
typedef struct {
    item_type type;
    const char *source;  // [outputs, inputs], or [inputs, outputs] if it is transposed
    bool transposed;
    matrix out;
    const float *input_sizes;  // [inputs], or NULL
} quantise_job;

// out = source * factor, in another float type. They may be the same memory if the types are as wide.
typedef struct {
    int64_t count;
    item_type from, to;
    const char *source;
    char *out;
    float factor;
} convert_job;

// What an adapter adds to a matrix: down * up * unit.
typedef struct {
    item_type type;
    int64_t panels, reach;       // the rank in panels, and how many ranks reach one group
    const char *down;            // [panels, inputs, PANEL]
    const char *up;              // [groups, reach, GROUP]
    const int32_t *first_ranks;  // [groups]
    float unit;
} low_rank;

typedef struct {
    const low_rank *change;  // or NULL
    float *narrow;           // [panels * PANEL], room for the row times `down`
} adapted_row;

// out = activation(x * (layer + change) + bias) * factor + residual
typedef struct {
    int64_t rows;
    const float *x;  // [rows, inputs]
    matrix layer;
    activation_kind activation;
    const float *factor, *residual;  // [rows, outputs], or NULL
    float *out;                      // [rows, outputs]
    const adapted_row *adapted;      // [rows], or NULL
    const int32_t *by_adapter;       // [changed_rows], those that have a change, like with like
    int64_t changed_rows;
    // A matrix in two formats takes two jobs. The bias and each row then hold the other's outputs.
    int64_t outputs_before, outputs_after;  // the first is whole groups
    bool rectifies;                         // a last ReLU, after the residual
    const int32_t *picks;  // [layer.outputs], the only outputs wanted of a row-major matrix; or NULL
} linear_job;

// Gives each row's `chosen` best experts their shares of a softmax, and the others 0.
typedef struct {
    int64_t rows, width, experts, chosen;
    bool renormalises;    // whether the softmax is over the chosen alone
    const float *x;       // [rows, width]
    const float *router;  // [experts, width]
    float *shares;        // [rows, experts]
} route_job;

// down(activation(gate) * up), where the outputs of `gate_up` are the gate and then the up.
typedef struct {
    matrix gate_up, down;
} expert;

// out = the sum of share * expert(x) + residual
typedef struct {
    int64_t rows, width, count;
    const float *x, *residual;  // [rows, width]; the residual may be NULL
    const float *shares;        // [rows, count]
    const expert *experts;      // [count]; one without any share is not read
    activation_kind activation;
    float *out;  // [rows, width]
    bool (*multiply_integers)(const linear_job *, int threads);
} experts_job;

// How a window moves along one axis of a picture. `outputs` is how many places it takes.
typedef struct {
    int64_t size, kernel, stride, dilation, before, after, outputs;
} axis;

typedef struct {
    int64_t pictures, channels;
    axis down, across;
    const float *x;  // [pictures, down.size, across.size, channels]
} windows;

// A product whose rows are the windows, each as [height, width, channels].
typedef struct {
    windows from;
    int64_t first_channel, channels;  // those that it reads
    linear_job product;               // all but its `x`
    int side;                         // of Winograd's squares: 2 or 4, or 0 for none
    const matrix *winograd;           // [side + 2, side + 2], in place of the product's
    bool (*multiply)(const linear_job *, int threads);
} convolution_job;

typedef enum { WEIGHTED_SUM, LARGEST, MEAN, MEAN_WITH_PADDING } reduction;

// Each channel of each window on its own: pooling, or a depthwise convolution.
typedef struct {
    windows from;
    reduction reduce;
    const float *weights, *bias;  // [height, width, channels] and [channels], for a weighted sum
    float *out;                   // [pictures, down.outputs, across.outputs, channels]
} channelwise_job;

// A stride is 0 along an axis over which the values are repeated.
typedef struct {
    const float *values;  // or NULL
    int64_t item_stride, place_stride;
} operand;

// out = activation(x * factor + addend)
typedef struct {
    int64_t items, places, channels;
    const float *x;  // [items, places, channels]
    operand factor, addend;
    activation_kind activation;
    float slope;  // of a leaky ReLU
    float *out;
} combine_job;

typedef struct {
    int64_t rows;
    const int32_t *ids;  // [rows], each below table.outputs
    matrix table;
    const float *residual;  // [rows, inputs], or NULL
    float *out;             // [rows, inputs]
} embed_job;

typedef struct {
    bool centred;                // layer norm, as opposed to RMS norm
    const float *weight, *bias;  // [width]; the bias may be NULL
    float epsilon;
} norm_params;

typedef struct {
    int64_t rows, width;
    const float *x;  // [rows, width]
    norm_params norm;
    float *out;  // [rows, width]
} norm_job;

// out = x * factor + residual
typedef struct {
    int64_t rows, width;
    const float *x, *residual;  // [rows, width]; the residual may be NULL
    float factor, *out;
} scale_job;

// Floats of `type`, or else integers of `bits`. Keys of floats lie with the tokens innermost, so
// that a page is a panel for the query-key product. integer_pages.h describes the integers.
typedef struct {
    item_type type;
    int64_t pages, page_heads, head_dim;  // a page holds the heads of every layer
    int64_t first_head, kv_heads;         // those of this layer
    char *keys;    // [pages, page_heads, head_dim, PANEL]
    char *values;  // [pages, page_heads, PANEL, round_up(head_dim, PANEL)]
    int bits;
    char *integers;  // [pages, page_heads, integer_page_bytes]
} kv_pages;

typedef struct {
    float keys[PANEL];
    // A value's scale multiplies its weight, so it is added to the exponent of that. The softmax's
    // total has to leave it out again.
    float value_exponents[PANEL], value_inverses[PANEL];
} token_scales;

static inline int64_t head_place(const kv_pages *cache, int64_t page, int64_t head) {
    return page * cache->page_heads + cache->first_head + head;
}

static inline int64_t integer_page_bytes(int bits, int64_t head_dim) {
    return 2 * PANEL * round_up(head_dim, PANEL) * bits / 8 + sizeof(token_scales);
}

static inline char *integer_page(const kv_pages *cache, int64_t page, int64_t head) {
    return cache->integers + head_place(cache, page, head) * integer_page_bytes(cache->bits, cache->head_dim);
}

typedef struct {
    int64_t tokens, heads;
    const float *qkv;                  // [tokens, heads + 2 * kv_heads, head_dim]
    const int32_t *positions, *slots;  // [tokens]; without slots, qkv holds only queries
    const float *cos, *sin;            // [positions, pairs], or NULL
    norm_params query_norm, key_norm;  // skipped where the weight is NULL
    kv_pages cache;
    float *queries;  // [tokens, heads, head_dim]
    int64_t pairs;
    norm_params value_norm;
} store_job;

typedef struct {
    int64_t sequences, heads, table_width;
    const float *queries;        // [tokens, heads, head_dim]
    const int32_t *query_start;  // [sequences + 1]
    const int32_t *kv_len;       // [sequences]
    const int32_t *block_table;  // [sequences, table_width]
    float scale;
    kv_pages cache;
    float *out;      // [tokens, heads, head_dim]
    int64_t window;  // the most tokens that a query sees, or 0
} attention_job;

// Attention within whole sequences, in both directions, for the rows from `first` to `end`.
typedef struct {
    int64_t sequences, heads, head_dim, first, end;
    const float *qkv;       // [tokens, 3, heads, head_dim]
    const int32_t *starts;  // [sequences + 1]
    float scale;
    int64_t reach;           // how many tokens to each side a query sees
    const float *cos, *sin;  // [longest, head_dim / 2], or NULL
    const float *bias;       // [heads, 2 * bias_reach + 1], by the key's distance; or NULL
    int64_t bias_reach;
    float *out;  // [end - first, heads, head_dim]
    int bits;    // of the integers that it multiplies, or 0 for floats
} self_attention_job;

enum { NO_SLOT = -1, MOST_SAVES = 8 };

// A row of `Batch.recurrence`.
typedef struct {
    int32_t source, replayed;
    struct {
        int32_t slot, after;
    } saves[MOST_SAVES];
} delta_plan;

typedef struct {
    int64_t sequences, key_heads, value_heads, key_dim, value_dim, taps, kept_rows;
    const float *x;                        // [tokens, value_heads * value_dim + delta_inputs]
    const int32_t *query_start;            // [sequences + 1]
    const delta_plan *plans;               // [sequences], or NULL
    const float *tap_weights;              // [taps, delta_channels]
    const float *decay_rate, *decay_bias;  // [value_heads]
    norm_params norm;
    float *matrices;  // [slots, value_heads, key_dim * round_up(value_dim, GROUP)]
    float *inputs;    // [slots, key_heads, kept_rows, delta_inputs / key_heads]
    float *out;       // [tokens, value_heads, value_dim]
} delta_job;

static inline int64_t delta_channels(const delta_job *job) {
    return 2 * job->key_heads * job->key_dim + job->value_heads * job->value_dim;
}

static inline int64_t delta_inputs(const delta_job *job) { return delta_channels(job) + 2 * job->value_heads; }

// One row each of the tables in sampling_state.py.
typedef struct {
    float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
} sampling_floats;
typedef struct {
    int64_t seed, top_k, logprobs, prompt_length, bias_count;
} sampling_integers;

typedef struct {
    int64_t draws, vocab, drawable, history_width, bias_width, top_width;
    const float *logits;              // [draws, vocab]
    const int32_t *rows, *positions;  // [draws]
    const uint32_t *masks;            // [draws, pieces(drawable, 32)], or NULL
    int32_t *history;                 // [state rows, history_width]
    const sampling_floats *floats;      // [state rows]
    const sampling_integers *integers;    // [state rows]
    const int32_t *bias_ids;          // [state rows, bias_width]
    const float *bias_values;         // [state rows, bias_width]
    int32_t *tokens;                  // [draws]
    float *logprobs;                  // [draws]
    int32_t *top_ids;                 // [draws, top_width]
    float *top_logprobs;              // [draws, top_width]
} sample_job;

// The same, from the inputs of the model's head in place of its logits.
typedef struct {
    sample_job sampling;
    const float *x;                      // [draws, inputs]
    matrix exact, rough;                 // the first is row-major
    float *whole_logits, *rough_logits;  // room for [draws, vocab] each
    bool (*multiply)(const linear_job *, int threads);
    float cap;                           // unless it is 0, a logit is cap * tanh(its product)
} head_job;

typedef struct {
    bool (*linear)(const linear_job *, int threads);
    bool (*attention)(const attention_job *, int threads);
    bool (*self_attention)(const self_attention_job *, int threads);
} integer_kernels;

// The kernels compiled for one instruction set. Each returns false if it ran out of memory.
typedef struct {
    const char *name;
    bool (*quantise)(const quantise_job *, int threads);
    bool (*float_linear)(const linear_job *, int threads);
    integer_kernels integers;
    bool (*embed)(const embed_job *, int threads);
    bool (*norm)(const norm_job *, int threads);
    bool (*scale)(const scale_job *, int threads);
    bool (*store)(const store_job *, int threads);
    bool (*attention)(const attention_job *, int threads);
    bool (*self_attention)(const self_attention_job *, int threads);
    bool (*delta_rule)(const delta_job *, int threads);
    bool (*sample)(const sample_job *, int threads);
    bool (*draw)(const head_job *, int threads);
    bool (*convolve)(const convolution_job *, int threads);
    bool (*channelwise)(const channelwise_job *, int threads);
    bool (*combine)(const combine_job *, int threads);
    bool (*route)(const route_job *, int threads);
    bool (*mix_experts)(const experts_job *, int threads);
    bool (*convert)(const convert_job *, int threads);
} variant;

// The variants that this processor can run, fastest first; NULL past the last.
const variant *runnable_variant(int index);
