"""All of attention's kernels. docs/attention.md tells how they work together."""

from rowloom.schedules.attention.cache_types import cache_type_kernels
from rowloom.schedules.attention.encoding import encoding_kernels
from rowloom.schedules.attention.heads import head_kernels
from rowloom.schedules.attention.masks import mask_kernels
from rowloom.schedules.attention.pages import page_kernels
from rowloom.schedules.attention.products import product_kernels
from rowloom.schedules.attention.sizes import LONGEST_PAGE, POSITION_BLOCK
from rowloom.schedules.attention.softmax import softmax_kernels
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.settings import AttentionTiles
from rowloom.schedules.tir.lowering import Kernel


def attention_kernels(target: Target, tiles: AttentionTiles) -> list[Kernel]:
    vectors, page = tiles.attention_vectors, tiles.attention_page
    if vectors.bit_count() != 1 or page % max(POSITION_BLOCK, vectors * target.lanes) or page > LONGEST_PAGE:
        raise ValueError(f"attention needs 2^k vectors that tile a page of at most {LONGEST_PAGE}: {tiles}")
    return [
        *head_kernels(target),
        *cache_type_kernels(target),
        *encoding_kernels(target),
        *page_kernels(target),
        *product_kernels(target, tiles),
        *mask_kernels(target),
        *softmax_kernels(target, tiles),
    ]
