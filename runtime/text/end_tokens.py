"""Which tokens end an answer."""

from collections.abc import Callable, Mapping

# Files often leave these unmarked, so llama.cpp too knows them by their spelling.
END_SPELLINGS = (
    "<end_of_turn>",
    "<end_of_utterance>",
    "<EOT>",
    "<turn|>",
    "<|call|>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    # A code model that fills in a gap ends by starting on another file, or with padding.
    "<|file_sep|>",
    "<|fim_pad|>",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<fim-pad>",
    "<fim-repo>",
    "<fim_pad>",
    "<reponame>",
)
# Some vocabularies have these as ordinary text, such as HTML's </s>, so they count only as control tokens.
AMBIGUOUS_SPELLINGS = ("</s>", "<eos>", "<PAD>", "<REPO>", "[EOS]", "[EOT]", "[PAD]")
END_NAMES = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")  # as in tokenizer.ggml.eot_token_id


def end_tokens(named: list[int], ids: Mapping[str, int], is_control: Callable[[int], bool]) -> frozenset[int]:
    """The tokens that the file names as ends, and those that are spelled like one."""
    ends = {*named, *(ids[spelling] for spelling in END_SPELLINGS if spelling in ids)}
    ends.update(filter(is_control, (ids[spelling] for spelling in AMBIGUOUS_SPELLINGS if spelling in ids)))
    if ids.keys() >= {"<|return|>", "<|call|>", "<|end|>"}:
        ends.remove(ids["<|end|>"])  # in gpt-oss, it only closes the reasoning before the answer
    return frozenset(ends)
