"""All of attention's kernels. docs/attention.md tells how they work together."""

from rowloom.schedules.attention.cache_types import cache_type_kernels
from rowloom.schedules.attention.encoding import encoding_kernels
from rowloom.schedules.attention.heads import head_kernels
from rowloom.schedules.attention.masks import mask_kernels
from rowloom.schedules.attention.pages import page_kernels
from rowloom.schedules.attention.products import product_kernels
from rowloom.schedules.attention.softmax import softmax_kernels
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.attention_sizes import LONGEST_PAGE, WIDEST_STRIP
from rowloom.schedules.tiles.settings import AttentionTiles
from rowloom.schedules.tir.lowering import Kernel


def attention_kernels(target: Target, tiles: AttentionTiles) -> list[Kernel]:
    strip, page = tiles.attention_vectors * target.lanes, tiles.attention_page
    if WIDEST_STRIP % strip or page % WIDEST_STRIP or page > LONGEST_PAGE:
        raise ValueError(
            f"attention needs a tile whose width divides {WIDEST_STRIP}, and a page that is a multiple of "
            f"that and at most {LONGEST_PAGE}: {tiles}"
        )
    return [
        *head_kernels(target),
        *cache_type_kernels(target),
        *encoding_kernels(target),
        *page_kernels(target),
        *product_kernels(target, tiles),
        *mask_kernels(target),
        *softmax_kernels(target, tiles),
    ]
