"""`codegen chat`"""

from functools import partial

from rowloom.codegen.cli.answer_options import AnswerOptions, SamplingOptions
from rowloom.codegen.cli.model_options import ModelOptions
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.text.template_process import TEMPLATE_PROCESS


def chat(model_options: ModelOptions, answer: AnswerOptions, sampling: SamplingOptions) -> None:
    """Talk with a model, a line for each message. /help lists the commands."""
    from rowloom.codegen.cli.conversation import converse
    from rowloom.runtime.generation.loop import opening

    messages, settings = opening(answer.system_prompt()), answer.settings() | sampling.given()
    variables = answer.template_variables()
    TEMPLATE_PROCESS.start()
    with answer.load(model_options) as model:
        if not model.chat_template.source:
            raise RowloomError("the model has no chat template; use an instruct model, or `codegen run`")
        converse(partial(model.chat, chat_template_kwargs=variables, **settings), messages)
