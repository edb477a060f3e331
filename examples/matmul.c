/* Multiply a Q8_0 matrix by two tokens, on two threads. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include <rowloom.h>

enum { Q8_0 = 8, ROWS = 64, COLS = 32, TOKENS = 2, THREADS = 2 };

/* A row is one block here: a float16 scale, and 32 bytes. */
static struct {
    uint16_t scale;
    int8_t codes[32];
} stored[ROWS], repacked[ROWS];

static rowloom_weights weights = {Q8_0, stored, ROWS, COLS, 0};
static float x[TOKENS][COLS], y[TOKENS][ROWS];

static void check(rowloom_status status) {
    if (status == ROWLOOM_OK) return;
    fprintf(stderr, "rowloom: %s\n", rowloom_status_message(status));
    exit(1);
}

static void *multiply_share(void *ith) {
    size_t size = rowloom_scratch_size(weights.type, COLS, TOKENS);
    void *scratch = malloc(size);
    check(rowloom_matmul(&weights, x[0], sizeof x[0], TOKENS, y[0], sizeof y[0], scratch, size,
                         (int32_t)(intptr_t)ith, THREADS));
    free(scratch);
    return NULL;
}

int main(void) {
    if (rowloom_abi_version() != ROWLOOM_ABI_VERSION) return fputs("rowloom.h is from another version\n", stderr), 1;
    if (!rowloom_target()) return fprintf(stderr, "this CPU lacks %s\n", rowloom_missing_feature()), 1;

    for (int col = 0; col < COLS; col++) {
        for (int row = 0; row < ROWS; row++) stored[row].scale = 0x3800 /* 0.5 */, stored[row].codes[col] = row;
        x[0][col] = 1, x[1][col] = -2;
    }

    /* Once, at load. The layout that it gives has the same size. */
    int32_t fastest = rowloom_fastest_layout(Q8_0, ROWS, COLS);
    if (fastest != Q8_0) {
        check(rowloom_repack(&weights, fastest, repacked, 0, 0, 1));
        weights.type = fastest, weights.data = repacked;
    }

    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, multiply_share, (void *)i);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);

    printf("%s: row 1 gives %.0f and %.0f, row 63 gives %.0f and %.0f\n", rowloom_target(), y[0][1], y[1][1], y[0][63],
           y[1][63]);
    return 0;
}
