/* The time of whole calls with the least arithmetic, which bounds what a call costs beyond it.
 *
 *     kernels=$(codegen build --formats Q8_0,BF16)
 *     cc -O2 -I"$kernels" benchmarks/call_cost.c "$kernels/librowloom.so" -Wl,-rpath,"$kernels" -o call_cost
 */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include <rowloom.h>

enum { Q8_0 = 8, BF16 = 30, ROWS = 16, COLS = 32, CALLS = 20000, ROUNDS = 9 };

static char stored[ROWS * COLS * 2];
static float x[COLS], y[ROWS];

static double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void time_product(int32_t type) {
    rowloom_weights w = {type, stored, ROWS, COLS, 0};
    size_t size = rowloom_scratch_size(type, COLS, 1);
    void *scratch = malloc(size);
    double times[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        double start = nanoseconds();
        for (int i = 0; i < CALLS; i++) {
            rowloom_status status = rowloom_matmul(&w, x, sizeof x, 1, y, sizeof y, scratch, size, 0, 1);
            if (status) fprintf(stderr, "%s\n", rowloom_status_message(status)), exit(1);
        }
        times[round] = (nanoseconds() - start) / CALLS;
    }
    qsort(times, ROUNDS, sizeof *times, ascending);
    printf("rowloom_matmul, %d x %d %-8s %.3f us\n", ROWS, COLS, rowloom_type(type)->name, times[ROUNDS / 2] / 1e3);
    free(scratch);
}

int main(void) {
    for (int col = 0; col < COLS; col++) x[col] = col;
    time_product(Q8_0);
    time_product(rowloom_fastest_layout(Q8_0, ROWS, COLS));
    time_product(BF16);
    return 0;
}
