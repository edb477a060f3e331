"""`codegen perplexity`"""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Option

from rowloom.codegen.cli.model_options import ModelOptions
from rowloom.codegen.cli.text_file import read_text
from rowloom.codegen.system.progress import track


def perplexity(
    file: Annotated[Path, Option("--file", "-f", help="The text to predict. - is stdin.")],
    model_options: ModelOptions,
    reference_spec: Annotated[
        str | None,
        Option("--reference", metavar="MODEL", help="Also compare with this file of the same model."),
    ] = None,
    context: Annotated[int, Option("--ctx-size", "-c", min=3, help="Tokens in a chunk.")] = 512,
    chunks: Annotated[int, Option("--chunks", min=-1, help="Stop after this many. -1 takes all.")] = -1,
) -> None:
    """Measure a model's perplexity on a text, by llama-perplexity's method.

    With --reference, also report the KL divergence from that model and how often both pick the same token.
    """
    import numpy as np

    from rowloom.codegen.benchmarks import perplexity as method

    text = read_text(file).removesuffix("\n")
    scores, reference = method.Scores(), None
    with ExitStack() as stack:
        model = stack.enter_context(model_options.load(context))
        token_chunks = method.split_into_chunks(model, text, chunks if chunks > 0 else None)
        if reference_spec is not None:
            reference = stack.enter_context(model_options.load(context, reference_spec))
            method.check_comparable(model, reference)
        for chunk in track(token_chunks, f"Evaluating {len(token_chunks)} chunks of {model.context} tokens"):
            method.score_chunk(chunk, model, reference, scores)

    surprise, error = method.mean_and_error(scores.surprise)
    print(f"Predicted tokens: {len(scores.surprise)}")
    if reference:
        print(f"Reference perplexity: {np.exp(np.mean(scores.reference_surprise)):.4f}")
        print("Mean KL divergence: {:.6f} +/- {:.6f}".format(*method.mean_and_error(scores.divergence)))
        print("Same top token: {:.2%} +/- {:.2%}".format(*method.mean_and_error(scores.same_top)))
    print(f"Standard error of the perplexity: {np.exp(surprise) * error:.4f}")
    print(f"PPL = {np.exp(surprise):.4f}")
