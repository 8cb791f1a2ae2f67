// Runs every kernel of every variant that this processor has, without Python or torch.
//
// Each result is held against plain loops in double precision. All results also go into one
// checksum for each variant, which must be the same on every instruction set.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

static const variant *kernels;
static uint64_t random_state, checksum;
static int failures;
static void *allocations[128];
static int allocation_count;

static uint32_t random_bits(void) {
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(random_state >> 32);
}

// Of exactly this size, so that a sanitizer sees any overrun; and full of NaN.
static void *room(int64_t bytes) {
    return allocations[allocation_count++] = memset(malloc(bytes), 0xff, bytes);
}

static void free_all(void) {
    while (allocation_count) free(allocations[--allocation_count]);
}

static float *noise(int64_t count) {
    float *values = room(count * sizeof *values);
    for (int64_t i = 0; i < count; i++) values[i] = (float)(random_bits() >> 8) * 0x1p-23f - 1;
    return values;
}

static void expect(const char *what, float got, double wanted, double tolerance) {
    uint32_t bits;
    memcpy(&bits, &got, sizeof bits);
    checksum = (checksum ^ bits) * 0x100000001b3u;
    if (!(fabs(got - wanted) <= tolerance * (1 + fabs(wanted))) && failures++ < 10)
        printf("%s: %s gave %g, not %g\n", kernels->name, what, got, wanted);
}

static double item(item_type type, const char *items, int64_t at) {
    if (type == FLOAT32) return ((const float *)items)[at];
    const int bits = ((const uint16_t *)items)[at], width = type == FLOAT16 ? 10 : 7;
    const int exponent = (bits & 0x7fff) >> width, bias = type == FLOAT16 ? 15 : 127;
    const int mantissa = (bits & ((1 << width) - 1)) + (exponent ? 1 << width : 0);
    return (bits >> 15 ? -1 : 1) * ldexp(mantissa, (exponent ? exponent : 1) - bias - width);
}

static char *random_items(item_type type, int64_t count) {
    uint16_t *items = type == FLOAT32 ? (uint16_t *)noise(count) : room(count * 2);
    const uint32_t quarter = type == FLOAT16 ? 0x3400 : 0x3e00, mask = type == FLOAT16 ? 0x83ff : 0x80ff;
    for (int64_t i = 0; i < count && type != FLOAT32; i++)
        items[i] = (uint16_t)(quarter | (random_bits() & mask));
    return (char *)items;
}

static int integer(const matrix *m, int64_t output, int64_t k) {
    const char *bundle = bundle_at(m, output / GROUP, k);
    const int64_t pair = k % BUNDLE / 2, at = output % GROUP * 2 + k % 2;
    const int16_t *words = (const int16_t *)bundle + at;
    if (pair < 3) return words[pair * 2 * GROUP] >> 4;
    const int value = (words[0] & 15) << 8 | (words[2 * GROUP] & 15) << 4 | (words[4 * GROUP] & 15);
    return value < 2048 ? value : value - 4096;
}

// Hadamard's matrix has a minus wherever its row and column share an odd number of bits.
static int rotated_level(const matrix *m, int64_t output, int64_t k) {
    const int sizes[] = {1, 3, 5, 7, 9, 12, 15, 20};
    const int64_t count = stored_inputs(m, k - k % BLOCK), size = count & -count;
    int sum = 0;
    for (int64_t j = k - k % size; j < k - k % size + size; j++) {
        const char *byte = bundle_at(m, output / GROUP, j) + output % GROUP * 4 + j % 4;
        const int code = *byte >> (j & 4), sign = __builtin_parityll(j & k & (size - 1)) ? -1 : 1;
        sum += sign * (m->bits == 8 ? (int8_t)(byte[(j & 4) * GROUP] - BYTE_OFFSET)
                                    : (code & 8 ? -1 : 1) * sizes[code & 7]);
    }
    return sum;
}

static double weight(const matrix *m, int64_t output, int64_t k) {
    const int64_t group = output / GROUP, column = output % GROUP;
    if (!m->bits) return item(m->type, m->weights, (group * m->inputs + k) * GROUP + column);
    const int value = m->bits <= 8 ? rotated_level(m, output, k) : integer(m, output, k);
    return m->centre[k] + (double)m->spread[k] * scales_at(m, group, k)[column] * value;
}

static void quantise_into(matrix *m, quantise_job job, int threads) {
    const int64_t groups = pieces(m->outputs, GROUP);
    m->weights = room(groups * group_bundles(m) * bundle_bytes(m->bits));
    m->scales = room(groups * pieces(m->inputs, BLOCK) * GROUP * 4);
    m->centre = room(m->inputs * 4);
    m->spread = room(m->inputs * 4);
    job.out = *m;
    kernels->quantise(&job, threads);
}

// Floats of `type`, or integers of `bits` that are rounded from such floats.
static matrix random_matrix(item_type type, int bits, int64_t inputs, int64_t outputs, int threads) {
    matrix m = {type, bits, inputs, outputs, .unit = 1, .bias = noise(outputs)};
    const int64_t groups = pieces(outputs, GROUP);
    if (!bits) return m.weights = random_items(type, groups * inputs * GROUP), m;
    const bool transposed = random_bits() & 1;
    const quantise_job job = {type, random_items(type, outputs * inputs), transposed};
    quantise_into(&m, job, threads);
    for (int64_t o = 0; o < outputs; o++)
        for (int64_t k = 0; k < inputs; k++)
            expect("quantise", (float)weight(&m, o, k),
                   item(type, job.source, transposed ? k * outputs + o : o * inputs + k),
                   bits == 4 ? 0.25 : bits == 8 ? 0.025 : 1.0 / largest_weight(bits));
    return m;
}

// From one type of float to another, both as a matrix and as a flat run.
static void check_floats(item_type from, item_type to, int threads) {
    enum { INPUTS = 131, OUTPUTS = 70, COUNT = INPUTS * OUTPUTS };
    const double tolerance = to == BFLOAT16 ? 0x1p-8 : to == FLOAT16 ? 0x1p-11 : 0;
    const matrix m = {to, 0, INPUTS, OUTPUTS, room(2 * GROUP * INPUTS * item_bytes(to))};
    const quantise_job job = {from, random_items(from, COUNT), random_bits() & 1, m};
    char *flat = room(COUNT * item_bytes(to));
    kernels->quantise(&job, threads);
    kernels->convert(&(convert_job){COUNT, from, to, job.source, flat, 4}, threads);
    for (int64_t at = 0; at < COUNT; at++) {
        const double packed = job.transposed ? weight(&m, at % OUTPUTS, at / OUTPUTS) : weight(&m, at / INPUTS, at % INPUTS);
        expect("packed floats", (float)packed, item(from, job.source, at), tolerance);
        expect("convert", (float)item(to, flat, at), 4 * item(from, job.source, at), tolerance);
    }
}

static double activated(activation_kind kind, double x) {
    switch (kind) {
    case GELU_TANH: return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case GELU: return x / 2 * (1 + erf(x / sqrt(2)));
    case RELU: return x > 0 ? x : 0;
    case SILU: return x / (1 + exp(-x));
    case TANH: return tanh(x);
    default: return x;
    }
}

static void check_linear(item_type type, int bits, int64_t rows, int threads) {
    // The plain loops undo a rotation for each weight, which an emulator takes minutes over.
    const int64_t inputs = rows > 20 ? 5 : bits == 8 && rows > 1 ? 71 : 271, outputs = 67;
    linear_job job = {.rows = rows, .layer = random_matrix(type, bits, inputs, outputs, threads)};
    job.activation = rows % 6;
    job.x = noise(rows * inputs);
    job.factor = noise(rows * outputs);
    job.residual = noise(rows * outputs);
    job.out = noise(rows * outputs);
    (bits ? kernels->integers.linear : kernels->float_linear)(&job, threads);
    for (int64_t at = 0; at < rows * outputs; at++) {
        double sum = job.layer.bias[at % outputs];
        for (int64_t k = 0; k < inputs; k++)
            sum += job.x[at / outputs * inputs + k] * weight(&job.layer, at % outputs, k);
        expect("linear", job.out[at], activated(job.activation, sum) * job.factor[at] + job.residual[at],
               bits == 8 ? 0.12 : bits ? 4e-3 : 2e-5);
    }
    embed_job lookup = {2, (int32_t[]){66, 1}, job.layer, noise(2 * inputs), room(8 * inputs)};
    kernels->embed(&lookup, threads);
    for (int64_t at = 0; at < 2 * inputs; at++)
        expect("embed", lookup.out[at],
               weight(&job.layer, lookup.ids[at / inputs], at % inputs) + lookup.residual[at], 1e-6);
}

// A row's product is exact where its inputs are 0 but one, so that rounding them loses nothing.
static void check_rotated(int bits, int64_t rows, int threads) {
    enum { INPUTS = 271, OUTPUTS = 67, RANK = 3 };
    linear_job job = {.rows = rows, .layer = random_matrix(FLOAT16, bits, INPUTS, OUTPUTS, threads)};
    float *x = memset(room(rows * INPUTS * 4), 0, rows * INPUTS * 4);
    for (int64_t row = 0; row < rows; row++) x[row * INPUTS + (row * 89 + 260) % INPUTS] = 1;
    const low_rank change = {FLOAT16, 1, RANK, random_items(FLOAT16, INPUTS * PANEL),
                             random_items(FLOAT16, 2 * RANK * GROUP), (int32_t[]){0, 0}, 1};
    adapted_row *adapted = memset(room(rows * sizeof *adapted), 0, rows * sizeof *adapted);
    adapted[0] = (adapted_row){&change, room(PANEL * 4)};
    job.x = x, job.out = room(rows * OUTPUTS * 4);
    job.adapted = adapted, job.by_adapter = (int32_t[]){0}, job.changed_rows = 1;
    kernels->integers.linear(&job, threads);
    for (int64_t at = 0; at < rows * OUTPUTS; at++) {
        const int64_t row = at / OUTPUTS, o = at % OUTPUTS, k = (row * 89 + 260) % INPUTS;
        double sum = job.layer.bias[o] + weight(&job.layer, o, k);
        for (int64_t rank = 0; rank < RANK && !row; rank++)
            sum += item(FLOAT16, change.down, k * PANEL + rank) *
                   item(FLOAT16, change.up, (o / GROUP * RANK + rank) * GROUP + o % GROUP);
        expect("rotated linear", job.out[at], sum, 1e-5);
    }
}

static double pixel(const windows *w, int64_t row, int64_t column, int64_t channel) {
    const bool is_inside = row >= 0 && row < w->down.size && column >= 0 && column < w->across.size;
    return is_inside ? w->x[(row * w->across.size + column) * w->channels + channel] : 0;
}

static void check_pictures(int side, int bits, int threads) {
    enum { SIZE = 5, CHANNELS = 16, OUTPUTS = 16, VALUES = SIZE * SIZE * OUTPUTS };
    const axis along = {SIZE, 3, 1, 1, 1, 1, SIZE};
    const windows from = {1, CHANNELS, along, along, noise(SIZE * SIZE * CHANNELS)};
    const matrix direct = random_matrix(FLOAT32, bits, 9 * CHANNELS, OUTPUTS, threads);
    const double mixes[2][6][3] = {
        {{1}, {.5, .5, .5}, {.5, -.5, .5}, {0, 0, 1}},
        {{.25}, {-1. / 6, -1. / 6, -1. / 6}, {-1. / 6, 1. / 6, -1. / 6}, {1. / 24, 1. / 12, 1. / 6},
         {1. / 24, -1. / 12, 1. / 6}, {0, 0, 1}}};
    matrix mixed[MOST_PRODUCTS];
    for (int p = 0, span = side + 2; side && p < span * span; p++) {
        float *weights = memset(room(CHANNELS * GROUP * 4), 0, CHANNELS * GROUP * 4);
        for (int at = 0; at < CHANNELS * OUTPUTS * 9; at++) {
            const int tap = at % 9, o = at / 9 % OUTPUTS, c = at / 9 / OUTPUTS;
            weights[c * GROUP + o] += (float)(mixes[side / 4][p / span][tap / 3] * mixes[side / 4][p % span][tap % 3] *
                                              weight(&direct, o, tap * CHANNELS + c));
        }
        mixed[p] = (matrix){FLOAT32, 0, CHANNELS, OUTPUTS, (char *)weights, 1};
    }
    convolution_job job = {from, 0, CHANNELS, {SIZE * SIZE, NULL, direct, .out = room(VALUES * 4)}, side, mixed};
    job.multiply = bits ? kernels->integers.linear : kernels->float_linear;
    kernels->convolve(&job, threads);
    channelwise_job depthwise = {from, WEIGHTED_SUM, noise(9 * CHANNELS), direct.bias, room(VALUES * 4)};
    kernels->channelwise(&depthwise, threads);
    const combine_job gated = {1, SIZE * SIZE, CHANNELS, from.x, {direct.bias}, {0}, HARDSWISH, 0, room(VALUES * 4)};
    kernels->combine(&gated, threads);
    for (int at = 0; at < VALUES; at++) {
        const int o = at % OUTPUTS, row = at / OUTPUTS / SIZE - 1, column = at / OUTPUTS % SIZE - 1;
        double sum = direct.bias[o], own = sum;
        for (int tap = 0; tap < 9; tap++) {
            own += pixel(&from, row + tap / 3, column + tap % 3, o) * depthwise.weights[tap * CHANNELS + o];
            for (int c = 0; c < CHANNELS; c++)
                sum += pixel(&from, row + tap / 3, column + tap % 3, c) * weight(&direct, o, tap * CHANNELS + c);
        }
        const double product = from.x[at] * direct.bias[o];
        expect("convolution", job.product.out[at], sum, bits ? 4e-3 : 1e-4);
        expect("depthwise", depthwise.out[at], own, 1e-6);
        expect("combine", gated.out[at], product * (product + 3) / 6, 1e-6);
    }
}

static void check_norm(int64_t width, bool centred, int threads) {
    norm_job job = {1, width, noise(width), {centred, NULL, NULL, 1e-5f}, room(4 * width)};
    job.norm.weight = noise(width);
    job.norm.bias = noise(width);
    kernels->norm(&job, threads);
    double mean = 0, variance = 0;
    for (int64_t i = 0; i < width && centred; i++) mean += job.x[i] / (double)width;
    for (int64_t i = 0; i < width; i++) variance += pow(job.x[i] - mean, 2) / (double)width;
    for (int64_t i = 0; i < width; i++)
        expect("norm", job.out[i],
               (job.x[i] - mean) / sqrt(variance + 1e-5) * job.norm.weight[i] + job.norm.bias[i], 1e-5);
}

static double attention_tolerance(int bits) { return bits == 8 ? 2e-2 : bits ? 5e-4 : 1e-5; }

static double rotated(const store_job *job, int64_t token, int64_t head, int64_t d) {
    const int64_t dim = job->cache.head_dim, half = dim / 2, turn = token * half + d % half;
    const float *x = job->qkv + (token * (job->heads + 2) + head) * dim;
    return (double)x[d] * job->cos[turn] + (d < half ? -x[d + half] : x[d - half]) * job->sin[turn];
}

// Two query heads share one KV head. The last `fed` tokens attend, over shuffled pages.
static void check_attention(item_type type, int bits, int64_t dim, int32_t fed, int64_t window, int threads) {
    enum { TOKENS = 150, HEADS = 2, PAGES = 11 };
    const int32_t table[] = {3, 0, 5, 1, 4, 10, 7, 2, 9, 6};
    const int64_t padded = round_up(dim, PANEL), bytes = PAGES * PANEL * item_bytes(type);
    const kv_pages cache = {type, PAGES, 1, dim, 0, 1, room(bytes * dim), room(bytes * padded),
                            bits, room(PAGES * integer_page_bytes(bits, dim))};
    int32_t positions[TOKENS], slots[TOKENS];
    for (int32_t t = 0; t < TOKENS; t++) positions[t] = t, slots[t] = table[t / PANEL] * PANEL + t % PANEL;
    store_job store = {TOKENS, HEADS, noise(TOKENS * (HEADS + 2) * dim), positions, slots};
    store.cos = noise(TOKENS * dim / 2);
    store.sin = noise(TOKENS * dim / 2);
    store.cache = cache;
    store.pairs = dim / 2;
    store.queries = room(TOKENS * HEADS * dim * 4);
    kernels->store(&store, threads);
    store_job unstored = {1, HEADS, store.qkv, positions, NULL, store.cos, store.sin, .cache = cache,
                          .queries = room(HEADS * dim * 4), .pairs = dim / 2};
    kernels->store(&unstored, threads);
    for (int64_t d = 0; d < HEADS * dim; d++) expect("a query alone", unstored.queries[d], store.queries[d], 0);
    // Attention in integers is held against the keys and values as they were before rounding.
#define KEY(t, d) \
    (bits ? rotated(&store, t, HEADS, d) : item(type, cache.keys, (slots[t] / PANEL * dim + d) * PANEL + t % PANEL))
#define VALUE(t, d) (bits ? store.qkv[(t * 4 + 3) * dim + d] : item(type, cache.values, slots[t] * padded + d))
    const double rounding = type == FLOAT32 ? 1e-6 : type == FLOAT16 ? 0x1p-11 : 0x1p-8;
    for (int64_t t = 0; t < TOKENS; t++) {
        for (int64_t d = 0; d < dim; d++) {
            expect("query", store.queries[(t * HEADS + 1) * dim + d], rotated(&store, t, 1, d), 1e-6);
            if (bits) continue;
            expect("key", (float)KEY(t, d), rotated(&store, t, HEADS, d), rounding);
            expect("value", (float)VALUE(t, d), store.qkv[(t * 4 + 3) * dim + d], rounding);
        }
    }

    attention_job job = {1, HEADS, 10, store.queries + (TOKENS - fed) * HEADS * dim, (int32_t[]){0, fed},
                         (int32_t[]){TOKENS}, table, 0.5f, cache, room(fed * HEADS * dim * 4), window};
    (bits ? kernels->integers.attention : kernels->attention)(&job, threads);
    for (int64_t query = 0; query < fed * HEADS; query++) {
        double total = 0, mixed[MAX_HEAD_DIM] = {0};
        const int64_t end = TOKENS - fed + query / HEADS + 1;
        for (int64_t t = window ? end - smaller(window, end) : 0; t < end; t++) {
            double score = 0;
            for (int64_t d = 0; d < dim; d++) score += job.queries[query * dim + d] * KEY(t, d);
            total += score = exp(score * job.scale);
            for (int64_t d = 0; d < dim; d++) mixed[d] += score * VALUE(t, d);
        }
        for (int64_t d = 0; d < dim; d++)
            expect("attention", job.out[query * dim + d], mixed[d] / total, attention_tolerance(bits));
    }
}

// Two sequences of one head, from the middle of the first. With a reach, also rotated and biased.
static void check_self_attention(int bits, int64_t dim, int64_t reach, int threads) {
    enum { SPLIT = 3, TOKENS = 135, FIRST = 2 };
    self_attention_job job = {2, 1, dim, FIRST, TOKENS, noise(TOKENS * 3 * dim),
                              (int32_t[]){0, SPLIT, TOKENS}, 0.5f, reach ? reach : TOKENS};
    job.out = room((TOKENS - FIRST) * dim * 4);
    if (reach) {
        job.cos = noise((TOKENS - SPLIT) * dim / 2);
        job.sin = noise((TOKENS - SPLIT) * dim / 2);
        job.bias_reach = TOKENS - SPLIT - 1;
        job.bias = noise(2 * job.bias_reach + 1);
    }
    job.bits = bits;
    (bits ? kernels->integers.self_attention : kernels->self_attention)(&job, threads);
    for (int64_t q = FIRST, half = dim / 2; q < TOKENS; q++) {
        const int64_t start = q < SPLIT ? 0 : SPLIT;
        double total = 0, mixed[MAX_HEAD_DIM] = {0};
        for (int64_t t = start; t < (start ? TOKENS : SPLIT); t++) {
            if (t - q > job.reach || q - t > job.reach) continue;
            double score = 0;
            for (int64_t d = 0; d < dim; d++) {
                double product = job.scale;
                for (int64_t part = 0, token = q; part < 2; part++, token = t) {
                    const float *x = job.qkv + (token * 3 + part) * dim;
                    const int64_t turn = (token - start) * half + d % half;
                    product *= !reach ? x[d] : (double)x[d] * job.cos[turn] +
                                                   (d < half ? -x[d + half] : x[d - half]) * job.sin[turn];
                }
                score += product;
            }
            total += score = exp(score + (reach ? job.bias[job.bias_reach + t - q] : 0));
            for (int64_t d = 0; d < dim; d++) mixed[d] += score * job.qkv[(t * 3 + 2) * dim + d];
        }
        for (int64_t d = 0; d < dim; d++)
            expect("self-attention", job.out[(q - FIRST) * dim + d], mixed[d] / total, attention_tolerance(bits));
    }
}

// The checksum ties the drawn tokens to the variant that is tested against the reference.
static void check_sample(int64_t vocab, int threads) {
    enum { DRAWS = 12, TOP = 3 };
    int32_t rows[DRAWS], positions[DRAWS], history[DRAWS][4], bias_ids[DRAWS], tokens[DRAWS];
    int32_t top_ids[DRAWS][TOP];
    float logprobs[DRAWS], top_logprobs[DRAWS][TOP];
    sampling_floats floats[DRAWS];
    sampling_integers integers[DRAWS];
    for (int32_t i = 0; i < DRAWS; i++) {
        rows[i] = bias_ids[i] = i, positions[i] = 3;
        for (int j = 0; j < 4; j++) history[i][j] = (int32_t)(random_bits() % 9);
        floats[i] = (sampling_floats){i % 6 * 0.1f, i % 2 ? 0.8f : 1, i % 5 ? 0 : 0.2f, 1.2f, 0.1f, 0.2f};
        integers[i] = (sampling_integers){i, i % 3 * 7, TOP, 1, 1};
    }
    uint32_t *masks = memset(room(DRAWS * pieces(vocab, 32) * 4), 0x55, DRAWS * pieces(vocab, 32) * 4);
    const float *logits = noise(DRAWS * vocab);
    sample_job job = {DRAWS, vocab, vocab, 4, 1, TOP, logits, rows, positions, masks, history[0], floats,
                      integers, bias_ids, noise(DRAWS), tokens, logprobs, top_ids[0], top_logprobs[0]};
    kernels->sample(&job, threads);
    for (int64_t i = 0; i < DRAWS; i++, logits += vocab) {
        double total = 0, best = -1;
        for (int64_t id = 0; id < vocab; id++) total += exp(logits[id]), best = fmax(best, logits[id]);
        expect("an allowed token", (float)tokens[i], tokens[i] & ~1, 0);
        expect("history", (float)history[i][3], tokens[i], 0);
        expect("logprob", logprobs[i], logits[tokens[i]] - log(total), 1e-6);
        expect("top logprob", top_logprobs[i][0], best - log(total), 1e-6);
    }
}

// The draws and logprobs must be those of the whole head, which has the usual layout.
static void check_short_head(int bits, int threads) {
    enum { DRAWS = 6, INPUTS = 76, VOCAB = 300 };
    const quantise_job source = {FLOAT32, (char *)noise(VOCAB * INPUTS)};
    matrix whole = {FLOAT32, bits, INPUTS, VOCAB, .unit = 1, .bias = noise(VOCAB)}, rough = whole;
    rough.bits = 4;
    quantise_into(&whole, source, threads), quantise_into(&rough, source, threads);
    matrix by_row = whole;
    by_row.is_row_major = true, by_row.weights = room(round_up(VOCAB, GROUP) * output_words(&whole) * 4);
    for (int64_t o = 0; o < round_up(VOCAB, GROUP); o++)
        for (int64_t word = 0; word < output_words(&whole); word++)
            memcpy(word_at(&by_row, o, word), word_at(&whole, o, word), 4);

    int32_t rows[DRAWS], positions[DRAWS], history[DRAWS][2] = {{0}}, tokens[2][DRAWS];
    float logprobs[2][DRAWS];
    sampling_floats floats[DRAWS];
    sampling_integers integers[DRAWS];
    for (int32_t i = 0; i < DRAWS; i++) {
        rows[i] = i, positions[i] = 1;
        floats[i] = (sampling_floats){i * 0.3f, i > 3 ? 0.8f : 1, 0, 1.2f};
        integers[i] = (sampling_integers){i, i % 2 * 7, i % 3 ? -1 : 0, 1};
    }
    const linear_job product = {DRAWS, noise(DRAWS * INPUTS), whole, .out = room(DRAWS * VOCAB * 4)};
    kernels->integers.linear(&product, threads);
    sample_job job = {DRAWS, VOCAB, VOCAB, 2, 0, 0, product.out, rows, positions, NULL, history[0], floats,
                      integers, .tokens = tokens[0], .logprobs = logprobs[0]};
    kernels->sample(&job, threads);
    job.tokens = tokens[1], job.logprobs = logprobs[1];
    kernels->draw(&(head_job){job, product.x, by_row, rough, room(DRAWS * VOCAB * 4), room(DRAWS * VOCAB * 4),
                              kernels->integers.linear},
                  threads);
    for (int i = 0; i < DRAWS; i++) {
        expect("a token of the short head", (float)tokens[1][i], tokens[0][i], 0);
        if (integers[i].logprobs == 0) expect("its logprob", logprobs[1][i], logprobs[0][i], 0);
    }
}

// One head without a convolution, for two steps. The second replays the first one's guesses.
static void check_delta_rule(int threads) {
    enum { TOKENS = 9, FIRST = 6, SAVED = 4, KEY = 19, VALUE = 70, CHANNELS = 2 * KEY + VALUE, WIDTH = VALUE + CHANNELS + 2 };
    const float *x = noise(TOKENS * WIDTH), *taps = noise(CHANNELS), *weight = noise(VALUE), rate = 0.3f, bias = 0.5f;
    float *out = room(TOKENS * VALUE * 4);
    delta_job job = {1, 1, 1, KEY, VALUE, 1, FIRST - SAVED, x, (int32_t[]){0, FIRST},
                     &(delta_plan){NO_SLOT, 0, {{0, SAVED}, {NO_SLOT}}}, taps, &rate, &bias, {false, weight, NULL, 1e-6f},
                     room(KEY * round_up(VALUE, GROUP) * 4), room((FIRST - SAVED) * (CHANNELS + 2) * 4), out};
    kernels->delta_rule(&job, threads);
    job.x += FIRST * WIDTH, job.out += FIRST * VALUE, job.query_start = (int32_t[]){0, TOKENS - FIRST};
    job.plans = &(delta_plan){0, FIRST - SAVED, {{NO_SLOT}}};
    kernels->delta_rule(&job, threads);

    double *state = memset(room(KEY * VALUE * sizeof *state), 0, KEY * VALUE * sizeof *state);
    for (int t = 0; t < TOKENS; t++, x += WIDTH) {
        double mixed[CHANNELS], squares[3] = {1e-6, 1e-6, 0}, heads[VALUE] = {0};
        for (int c = 0; c < CHANNELS; c++) mixed[c] = x[VALUE + c] * taps[c] / (1 + exp(-x[VALUE + c] * taps[c]));
        for (int c = 0; c < 2 * KEY; c++) squares[c / KEY] += mixed[c] * mixed[c];
        for (int c = 0; c < 2 * KEY; c++) mixed[c] /= sqrt(squares[c / KEY] * (c < KEY ? KEY : 1));
        const double strength = 1 / (1 + exp(-x[WIDTH - 2])), decay = exp(-rate * log1p(exp(x[WIDTH - 1] + bias)));
        for (int v = 0; v < VALUE; v++) {
            double *column = state + v * KEY, error = mixed[2 * KEY + v];
            for (int k = 0; k < KEY; k++) error -= (column[k] *= decay) * mixed[KEY + k];
            for (int k = 0; k < KEY; k++) heads[v] += (column[k] += mixed[KEY + k] * strength * error) * mixed[k];
            squares[2] += heads[v] * heads[v] / VALUE;
        }
        for (int v = 0; v < VALUE; v++)
            expect("delta rule", out[t * VALUE + v], heads[v] / sqrt(squares[2] + 1e-6) * weight[v] * x[v] / (1 + exp(-x[v])), 1e-5);
    }
}

// Every row chooses two of three experts, so each of those gets more rows than fit in one task.
static void check_experts(int bits, int threads) {
    enum { ROWS = 160, WIDTH = 21, WIDE = 19, COUNT = 3 };
    expert experts[COUNT];
    for (int e = 0; e < COUNT; e++) {
        experts[e].gate_up = random_matrix(FLOAT32, bits, WIDTH, 2 * WIDE, threads);
        experts[e].down = random_matrix(FLOAT32, bits, WIDE, WIDTH, threads);
        experts[e].gate_up.bias = experts[e].down.bias = NULL;
    }
    const float *x = noise(ROWS * WIDTH), *router = noise(COUNT * WIDTH);
    float *shares = room(ROWS * COUNT * 4), *out = room(ROWS * WIDTH * 4);
    kernels->route(&(route_job){ROWS, WIDTH, COUNT, 2, true, x, router, shares}, threads);
    kernels->mix_experts(&(experts_job){ROWS, WIDTH, COUNT, x, x, shares, experts, SILU, out, kernels->integers.linear}, threads);
    for (int row = 0; row < ROWS; row++, x += WIDTH) {
        double odds[COUNT] = {0}, total = 0, wanted[WIDTH] = {0};
        for (int e = 0; e < COUNT; e++) {
            for (int k = 0; k < WIDTH; k++) odds[e] += (double)x[k] * router[e * WIDTH + k];
            total += odds[e] = exp(odds[e]);
        }
        const double least = fmin(fmin(odds[0], odds[1]), odds[2]);
        for (int e = 0; e < COUNT; e++) {
            const double share = odds[e] == least ? 0 : odds[e] / (total - least);
            expect("a share", shares[row * COUNT + e], share, 1e-5);
            for (int w = 0; w < WIDE && share; w++) {
                double gate = 0, up = 0;
                for (int k = 0; k < WIDTH; k++) {
                    gate += x[k] * weight(&experts[e].gate_up, w, k);
                    up += x[k] * weight(&experts[e].gate_up, WIDE + w, k);
                }
                const double gated = share * activated(SILU, gate) * up;
                for (int k = 0; k < WIDTH; k++) wanted[k] += gated * weight(&experts[e].down, k, w);
            }
        }
        for (int k = 0; k < WIDTH; k++) expect("experts", out[row * WIDTH + k], wanted[k] + x[k], bits ? 2e-2 : 1e-4);
    }
}

int main(int count, char **arguments) {
    const int threads = count > 1 ? atoi(arguments[1]) : 1;
    for (int index = 0; (kernels = runnable_variant(index)); index++) {
        random_state = checksum = 1;
        for (int turn = 0; turn < 8; turn++, free_all()) {
            const int64_t rows = turn == 7 ? 200 : turn + 1;
            for (int type = FLOAT32; type <= BFLOAT16; type++) check_linear(type, 0, rows, threads);
            check_linear(turn % 3, 8, rows, threads);
            check_linear(turn % 3, 12, rows, threads);
        }
        for (int64_t rows = 1; rows < 9; rows += 1 + (rows > 3), free_all()) check_rotated(4, rows, threads);
        check_rotated(8, 7, threads);
        for (int types = 0; types < 9; types++, free_all()) check_floats(types / 3, types % 3, threads);
        for (int side = 0; side <= 4; side += 2, free_all()) check_pictures(side, 0, threads);
        check_pictures(0, 12, threads);
        for (int64_t width = 1; width < 50; width += 3, free_all())
            check_norm(width, width % 2, threads);
        for (int turn = 0; turn < 5; turn++, free_all()) {
            const int type = turn % 3, bits = turn < 3 ? 0 : 8 * (turn - 2);
            check_attention(type, bits, 10, 35, 0, threads);
            check_attention(type, bits, 80, 2, 0, threads);
            check_attention(type, bits, 64, 1, 0, threads);
            check_attention(type, bits, 16, 40, 21, threads);
        }
        for (int bits = 0; bits <= 16; bits += 8, free_all()) {
            check_self_attention(bits, 7, 0, threads);
            check_self_attention(bits, 34, 9, threads);
        }
        check_delta_rule(threads), free_all();
        for (int bits = 0; bits <= 12; bits += 12, free_all()) check_experts(bits, threads);
        for (int bits = 8; bits <= 12; bits += 4, free_all()) check_short_head(bits, threads);
        for (int64_t vocab = 17; vocab < 3000; vocab *= 5, free_all()) check_sample(vocab, threads);
        printf("%s %016llx\n", kernels->name, (unsigned long long)checksum);
    }
    return failures != 0;
}
