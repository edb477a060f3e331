"""The thresholds by which the glue cuts a product into items of work for threads."""

from dataclasses import dataclass

# Up to so many tokens stream, and more take a panel. On either side, a token's result has the same bits
# whatever the other tokens are, which checking guessed tokens and batching prompts rely on.
FEW_TOKENS = 16


@dataclass(frozen=True)
class WorkDivision:
    """C reads these as a format's `division`. No tuning record holds them."""

    # Few tokens. The stream of weights pauses between items, so they grow to so many bytes or rows,
    # as long as each thread still gets some.
    item_bytes: int = 131072
    item_rows: int = 128
    streamed_items: int = 4
    # Many tokens.
    step_rows: int = 64  # rows in an item: those that `panel_columns` is meant for
    items_per_thread: int = 8  # enough to even out the threads
    fewest_block_tokens: int = 96  # enough to pay for decoding a panel once more
    recoded_columns: int = 512  # that are decoded at a time, to be recoded from the first-level cache
    streamed_expert_tokens: int = 48  # an expert with no more streams, rather than recode a panel
    # A float matrix of at most so many rows, and at least so many columns, is cut into slices of columns.
    thin_rows: int = 512
    thin_columns: int = 1024
    slice_columns: int = 128
