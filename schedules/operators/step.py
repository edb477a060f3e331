"""The structures that describe a step: one pass of some tokens, of one or more sequences, through a model."""

from rowloom.schedules.operators.declaration import INT32, INT64, SIZE, Field

MOST_SEGMENTS = 64
COLUMNS_PER_ITEM = 16384  # threads share the columns of a wider row, if the operator allows it

# Each may point at those before it.
STRUCTURES = {
    # A row for each token. It holds `groups` runs of `width` floats, such as heads. Strides are in bytes.
    "token_rows": {
        "data": Field("char *"),
        "stride": SIZE,
        "width": INT64,
        "groups": INT64,
        "group_stride": SIZE,
    },
    # Consecutive tokens of one sequence. The last `outputs` of them get logits.
    "step_segment": {
        "position": INT64,  # of the first token, in its sequence
        "tokens": INT64,
        "outputs": INT64,
        "row": INT64,  # of the first token, in rows that hold every token of the step
        "output_row": INT64,  # of the first token with logits, in rows that hold only such tokens
        "memories": Field("void *const *"),  # the sequence's KV caches and recurrent states
    },
    "step_operation": {
        "kind": INT32,  # the operator's place among the declarations
        "outputs_only": INT32,  # its rows hold only the tokens that get logits
        "chained": INT32,  # per-token operations after it that run in the same parallel-for
        "arguments": Field("const void *"),
    },
    "rowloom_step": {
        "operations": Field("const step_operation *"),
        "operation_count": INT64,
        "segments": Field("const step_segment *"),
        "segment_count": INT64,
        "tokens": INT64,
        "outputs": INT64,
        "shared": Field("void *"),
    },
    # Bytes of the memory that all threads share, and of each thread's own.
    "step_workspace": {"shared": SIZE, "scratch": SIZE},
}
