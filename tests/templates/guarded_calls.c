/* Calls every function with each buffer against an unreadable page: first its end, then its start. Weights,
 * activations and scratch thus take any alignment. A stray access ends the program. Arguments: type ids. */
#define _GNU_SOURCE
#include <math.h>
#include <stdbool.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "rowloom.h"

#define EXPECT(condition) \
    if (!(condition)) exit((printf("line %d fails\n", __LINE__), 1))
#define OK(call) EXPECT((call) == ROWLOOM_OK)

enum { GUARD = 1 << 16, THREADS = 3 };

static bool at_end;
static size_t mapped_sizes[64], mapped;
static char *mappings[64];

static void *guarded(size_t size) {
    size_t room = (size + GUARD - 1) / GUARD * GUARD;
    mapped_sizes[mapped] = room + 2 * GUARD;
    char *start = mmap(NULL, room + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    EXPECT(start != MAP_FAILED && !(room && mprotect(start + GUARD, room, PROT_READ | PROT_WRITE)));
    mappings[mapped++] = start;
    return start + GUARD + (at_end ? room - size : 0);
}

static void release(void) {
    while (mapped) mapped--, munmap(mappings[mapped], mapped_sizes[mapped]);
}

/* At the end, one more byte makes it odd. */
static void *unaligned(size_t size) { return guarded(size + 1); }

static float *floats(size_t count) {
    float *values = guarded(count * sizeof(float));
    for (size_t i = 0; i < count; i++) values[i] = rand() % 201 / 100.0f - 1;
    return values;
}

/* No such byte is the top of an infinite or huge scale. */
static void *fill(void *data, size_t size) {
    for (size_t i = 0; i < size; i++) ((char *)data)[i] = 0x20 + rand() % 0x1c;
    return data;
}

/* Runs every function on two experts' matrices, or on one without a stride, and returns the product with the last. */
static float *use(rowloom_weights w, size_t expert_stride, int64_t tokens) {
    size_t x_row = w.cols * sizeof(float), y_row = w.rows * sizeof(float);
    size_t scratch_size = rowloom_scratch_size(w.type, w.cols, tokens), size = rowloom_activations_size(w.type, w.cols, tokens);
    srand(1);
    float *x = floats(tokens * w.cols), *y = floats(tokens * w.rows), *again = floats(tokens * w.rows);
    float *routed = floats(tokens * w.rows), *all = floats(w.rows * w.cols), *two = floats(2 * w.cols);
    void *scratch = unaligned(scratch_size), *activations = unaligned(size);
    int32_t *experts = guarded(tokens * sizeof(int32_t)), *rows = guarded(2 * sizeof(int32_t));
    for (int64_t i = 0; i < tokens; i++) experts[i] = expert_stride > 0;
    rows[0] = w.rows - 1;
    rowloom_routing routing = {expert_stride ? 2 : 1, expert_stride, 1, experts, sizeof(int32_t), 0, y_row};
    rowloom_weights last = w;
    last.data = (const char *)w.data + expert_stride;
    for (int32_t i = 0; i < THREADS; i++) {
        OK(rowloom_quantize_activations(w.type, x, x_row, w.cols, tokens, activations, size, i, THREADS));
        OK(rowloom_matmul(&last, x, x_row, tokens, y, y_row, scratch, scratch_size, i, THREADS));
        OK(rowloom_matmul(&w, x, x_row, tokens, again, y_row, scratch, scratch_size, i, THREADS));
        OK(rowloom_expert_matmul(&w, &routing, x, x_row, tokens, routed, y_row, scratch, scratch_size, i, THREADS));
        OK(rowloom_dequantize(&last, all, x_row, i, THREADS));
        OK(rowloom_get_rows(&last, rows, 2, two, x_row, i, THREADS));
    }
    for (int32_t i = 0; i < THREADS; i++)
        OK(rowloom_matmul_quantized(&last, activations, size, tokens, again, y_row, scratch, scratch_size, i, THREADS));
    EXPECT(!memcmp(y, again, tokens * y_row));
    /* An expert's tokens may stream although they are many, and then have the bits of a token alone. */
    const bool same_kernel = !memcmp(y, routed, tokens * y_row);
    for (int64_t i = 0; !same_kernel && i < tokens; i++) {
        OK(rowloom_matmul(&last, x + i * w.cols, x_row, 1, again, y_row, scratch, scratch_size, 0, 1));
        EXPECT(!memcmp(again, routed + i * w.rows, y_row));
    }
    EXPECT(!memcmp(two, all + (w.rows - 1) * w.cols, x_row) && !memcmp(two + w.cols, all, x_row));
    for (int64_t i = 0; i < tokens * w.rows; i++) EXPECT(isfinite(y[i]));
    return y;
}

static void check_shape(int32_t type, int64_t rows, int64_t cols, int64_t tokens) {
    size_t size = rows * rowloom_row_size(type, cols);
    char *data = fill(guarded(2 * size), 2 * size), *odd = memcpy((char *)guarded(2 * size + 2) + 1, data, 2 * size);
    rowloom_weights w = {type, data, rows, cols}, shifted = {type, odd, rows, cols};
    EXPECT(!memcmp(use(w, size, tokens), use(shifted, size, tokens), tokens * rows * sizeof(float)));
    rowloom_weights other = {rowloom_fastest_layout(type, rows, cols), guarded(size), rows, cols};
    if (other.type != type) {
        char *back = guarded(size);
        shifted.data = odd + size;
        for (int32_t i = 0; i < THREADS; i++) OK(rowloom_repack(&shifted, other.type, (void *)other.data, 0, i, THREADS));
        w.data = data + size * at_end;
        OK(rowloom_repack(&w, other.type, (void *)other.data, 0, 0, 1));
        OK(rowloom_repack(&other, type, back, 0, 0, 1));
        EXPECT(!memcmp(back, w.data, size));
    }
    release();
}

/* Groups of rows so far apart that offsets pass 2^32, even within a tile. Pages between them stay untouched. */
static void check_far_rows(int32_t type, int64_t cols, int64_t tokens) {
    enum { ROWS = 32 };
    int32_t interleave = rowloom_type(type)->interleave;
    size_t row = rowloom_row_size(type, cols), group = interleave * row, stride = (size_t)5 << 26;
    size_t span = (ROWS - interleave) * stride + group;
    char *dense = fill(guarded(ROWS * row), ROWS * row), *far = guarded(span);
    for (int64_t i = 0; i < ROWS; i += interleave) memcpy(far + i * stride, dense + i * row, group);
    rowloom_weights w = {type, dense, ROWS, cols}, apart = {type, far, ROWS, cols, stride};
    EXPECT(!memcmp(use(w, 0, tokens), use(apart, 0, tokens), tokens * ROWS * sizeof(float)));
    rowloom_weights other = {rowloom_fastest_layout(type, ROWS, cols), guarded(ROWS * stride), ROWS, cols, stride};
    if (other.type != type) {
        char *back = guarded(ROWS * row);
        OK(rowloom_repack(&apart, other.type, (void *)other.data, stride, 0, 1));
        OK(rowloom_repack(&other, type, back, 0, 0, 1));
        EXPECT(!memcmp(back, dense, ROWS * row));
    }
    release();
}

/* A dense matrix of over 4 GiB, and tokens spread as far. Only the last of many threads runs, on the last rows. */
static void check_huge(int32_t type, int64_t cols, int64_t tokens) {
    enum { LAST = 16, SHARES = 1 << 30 };
    size_t row = rowloom_row_size(type, cols), far = (size_t)9 << 29, apart = far / (tokens - 1) / 4 * 4, x_row = cols * sizeof(float);
    size_t scratch_size = rowloom_scratch_size(type, cols, tokens);
    int64_t rows = far / row / 768 * 768; /* a multiple of every tile */
    char *data = guarded(rows * row), *scratch = guarded(scratch_size);
    rowloom_weights huge = {type, data, rows, cols}, last = {type, fill(data + (rows - LAST) * row, LAST * row), LAST, cols};
    float *x = floats(tokens * cols), *expected = floats(tokens * LAST), *two = floats(2 * cols);
    char *far_x = guarded((tokens - 1) * apart + x_row), *far_y = guarded((tokens - 1) * apart + rows * sizeof(float));
    for (int64_t i = 0; i < tokens; i++) memcpy(far_x + i * apart, x + i * cols, x_row);
    OK(rowloom_matmul(&last, x, x_row, tokens, expected, LAST * sizeof(float), scratch, scratch_size, 0, 1));
    OK(rowloom_matmul(&huge, (float *)far_x, apart, tokens, (float *)far_y, apart, scratch, scratch_size, SHARES - 1, SHARES));
    for (int64_t i = 0; i < tokens; i++) EXPECT(((float *)(far_y + i * apart))[rows - 1] == expected[(i + 1) * LAST - 1]);
    OK(rowloom_get_rows(&huge, &(int32_t){rows - 1}, 1, two, 0, 0, 1));
    OK(rowloom_get_rows(&last, &(int32_t){LAST - 1}, 1, two + cols, 0, 0, 1));
    EXPECT(!memcmp(two, two + cols, x_row));
    release();
}

static void check_vectors(int64_t n) {
    float *x = floats(n), *weight = floats(n), *y = floats(n), *result = floats(1);
    uint16_t *halves = guarded(n * sizeof(uint16_t));
    OK(rowloom_exp(x, y, n));
    OK(rowloom_silu(x, y, n));
    OK(rowloom_softmax(x, y, n));
    OK(rowloom_rms_norm(x, weight, 1e-5f, y, n));
    OK(rowloom_f32_to_bf16(x, halves, n));
    OK(rowloom_dot_f32(x, weight, n, result));
    OK(rowloom_dot_bf16(halves, halves, n, result));
    release();
}

/* `head_bytes` is of `size` elements of the type. */
static void check_attention(int32_t type, int32_t size, size_t head_bytes, int64_t tokens, int64_t positions) {
    enum { HEADS = 4, KV_HEADS = 2 };
    size_t cache_size = positions * KV_HEADS * head_bytes;
    rowloom_strides rows = {HEADS * size * sizeof(float), size * sizeof(float)};
    rowloom_cache cache = {type, size, fill(guarded(cache_size), cache_size), {KV_HEADS * head_bytes, head_bytes}};
    int32_t *cells = guarded(positions * sizeof(int32_t));
    for (int32_t i = 0; i < positions; i++) cells[i] = (i + 1) % positions;
    rowloom_attention_job job = {
        .sequences = 1, .tokens = tokens, .positions = positions, .heads = HEADS, .kv_heads = KV_HEADS, .scale = 1,
        .q = floats(tokens * HEADS * size), .q_strides = rows, .k = cache, .v = cache,
        .y = floats(tokens * HEADS * size), .y_strides = rows, .sinks = floats(HEADS),
        .mask = fill(guarded(2 * tokens * positions), 2 * tokens * positions), .mask_strides = {2 * positions},
        .cells = tokens % 2 ? cells : NULL, .cell_count = positions,
    };
    size_t scratch_size = rowloom_attention_scratch_size(&job);
    void *scratch = unaligned(scratch_size);
    for (int32_t i = 0; i < THREADS; i++) OK(rowloom_attention(&job, scratch, scratch_size, i, THREADS));
    for (int64_t i = 0; i < tokens * HEADS * size; i++) EXPECT(isfinite(job.y[i]));
    release();
}

int main(int count, char **arguments) {
    setbuf(stdout, NULL);
    for (int side = 0; side < 2; side++) {
        at_end = !side;
        for (int64_t n = 0; n < 140; n++) check_vectors(n);
        for (int64_t tokens = 1; tokens < 20; tokens += 9) {
            check_attention(0, 5, 20, tokens, 1);
            check_attention(1, 70, 140, tokens, 259);
            check_attention(30, 17, 34, tokens, 33);
            check_attention(8, 96, 102, tokens, 17);
            check_attention(2, 32, 18, tokens, 70);
        }
        for (int i = 1; i < count; i++) {
            int32_t type = atoi(arguments[i]);
            const rowloom_type_info *info = rowloom_type(type);
            EXPECT(info);
            puts(info->name);
            int64_t group = info->interleave, block = info->block_columns, cols = block * (block < 32 ? 37 : 3);
            check_shape(type, group, block, 1);
            check_shape(type, 16, cols, 3);
            check_shape(type, group * (group > 1 ? 5 : 69), cols, 1);
            check_shape(type, group * 3, cols, 7);
            check_shape(type, group * (group > 1 ? 5 : 21), cols, 35);
            check_shape(type, group, cols, 53);
            check_far_rows(type, cols, side ? 1 : 35);
            check_huge(type, 1024, side ? 2 : 7);
        }
    }
    puts("done");
}
