"""`codegen chat`"""

from functools import partial

from rowloom.codegen.cli import options
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.generation.sampling import Sampling
from rowloom.runtime.text.template_process import TEMPLATE_PROCESS


def chat(
    spec: options.ModelOption = None,
    system: options.SystemOption = None,
    predict: options.PredictOption = -1,
    stop: options.StopOption = None,
    temperature: options.TemperatureOption = Sampling.temperature,
    top_k: options.TopKOption = Sampling.top_k,
    top_p: options.TopPOption = Sampling.top_p,
    min_p: options.MinPOption = Sampling.min_p,
    penalty: options.PenaltyOption = Sampling.repeat_penalty,
    penalty_span: options.PenaltySpanOption = Sampling.repeat_last_n,
    seed: options.SeedOption = -1,
    context: options.ContextOption = 0,
    threads: options.ThreadsOption = None,
    target: options.TargetOption = "native",
    no_repack: options.NoRepackOption = False,
) -> None:
    """Talk with a model, a line for each message.

    Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D leaves. A line that ends with a
    backslash goes on in the next.
    """
    from rowloom.codegen.cli.conversation import converse
    from rowloom.codegen.loading import load_model
    from rowloom.runtime.generation.loop import opening, reply

    sampling = Sampling(temperature, top_k, top_p, min_p, penalty, penalty_span, None if seed < 0 else seed)
    max_tokens = None if predict < 0 else predict
    TEMPLATE_PROCESS.start()
    with load_model(spec, threads, target, not no_repack, context or None) as model:
        if not model.chat_template.source:
            raise RowloomError("the model has no chat template; use an instruct model, or `codegen run`")
        converse(
            partial(reply, model, sampling=sampling, max_tokens=max_tokens, stop=stop or ()), opening(system)
        )
