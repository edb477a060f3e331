"""`codegen bench --prompts`"""

from pathlib import Path

from rowloom.codegen.cli.model_options import ModelOptions
from rowloom.codegen.cli.text_file import read_text
from rowloom.runtime.errors import RowloomError


def bench_answers(
    prompt_file: Path,
    model_options: ModelOptions,
    draft: str,
    limit: int,
    repetitions: int,
    programs: list[Path],
    twin: str | None,
    output: str,
) -> None:
    from rowloom.codegen.benchmarks import answers, models
    from rowloom.codegen.benchmarks.llama_cli import LlamaCli
    from rowloom.codegen.benchmarks.prompts import parse_prompts
    from rowloom.codegen.model_source import resolve_model

    if limit < 2:
        raise RowloomError("there is nothing to time; give -n a count over 1")
    prompts = parse_prompts(read_text(prompt_file), str(prompt_file))
    peers = [LlamaCli(program) for program in programs]
    with model_options.load(None, draft=draft) as model:
        if twin:
            models.check_twin(model.path, Path(twin))
        draft_file = None if draft in ("lookup", "self", "none") else resolve_model(draft)
        contenders = [(peer, flags) for peer in peers for flags in peer.settings(draft_file)]
        results = answers.time_answers(
            model, prompts, limit, repetitions, contenders, Path(twin or model.path)
        )
    print((answers.as_json if output == "json" else answers.as_table)(results))
    if peers and not any(result.peers for result in results.values()):
        raise RowloomError("no peer gave any answer; give a file that it reads with --twin, or another peer")
