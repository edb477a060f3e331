/* repeat_product TYPE TOKENS REPEATS: multiplies 64 rows of 1,024 columns, for arm_instructions.py to trace. */
#include <stdlib.h>

#include "rowloom.h"

enum { ROWS = 64, COLS = 1024, MOST_TOKENS = 128 };

static char weights[ROWS * COLS * 4], activations[1 << 22], scratch[1 << 25];
static float x[MOST_TOKENS * COLS], y[MOST_TOKENS * ROWS];

int main(int count, char **arguments) {
    if (count != 4 || atoi(arguments[2]) > MOST_TOKENS) return 2;
    int32_t type = rowloom_fastest_layout(atoi(arguments[1]), ROWS, COLS), tokens = atoi(arguments[2]);
    rowloom_weights w = {type, weights, ROWS, COLS};
    for (int i = 0; i < tokens * COLS; i++) x[i] = i % 7 - 3;
    int status = rowloom_quantize_activations(type, x, COLS * sizeof(float), COLS, tokens, activations,
                                              sizeof activations, 0, 1);
    for (int repeat = atoi(arguments[3]); repeat > 0 && !status; repeat--)
        status = rowloom_matmul_quantized(&w, activations, sizeof activations, tokens, y, ROWS * sizeof(float),
                                          scratch, sizeof scratch, 0, 1);
    return status;
}
