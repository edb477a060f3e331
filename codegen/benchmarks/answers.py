"""Time whole answers to real prompts, with guesses and without, taking turns with the peers."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from rowloom.codegen.benchmarks.llama_bench import PeerFailure
from rowloom.codegen.benchmarks.llama_cli import Flags, LlamaCli
from rowloom.codegen.benchmarks.prompts import Prompt
from rowloom.codegen.system.progress import note, track
from rowloom.codegen.system.table import markdown
from rowloom.runtime.generation.drafting.speculation import Speculation
from rowloom.runtime.generation.loop import Generation
from rowloom.runtime.model.model import Model
from rowloom.runtime.text.chat_template import Message

ALL = "all"
TURN_PIECES = 16


@dataclass
class Tally:
    tokens: int = 0
    seconds: float = 0.0

    def add(self, tokens: int, seconds: float) -> None:
        self.tokens += tokens
        self.seconds += seconds

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0


@dataclass
class KindResult:
    """The sums over all answers to one kind of prompt."""

    answers: int = 0
    steps: int = 0
    guessing: Tally = field(default_factory=Tally)
    plain: Tally = field(default_factory=Tally)
    peers: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))

    def figures(self) -> dict[str, float | str]:
        figures: dict[str, float | str] = {
            "answers": self.answers,
            "tokens": self.guessing.tokens,
            "t/s": self.guessing.speed,
            "tokens a step": self.guessing.tokens / max(1, self.steps),
            "t/s without guesses": self.plain.speed,
            "gain": self.guessing.speed / (self.plain.speed or 1),
        }
        if self.peers:
            setting, best = max(self.peers.items(), key=lambda item: item[1].speed)
            ratio = self.guessing.speed / (best.speed or 1)
            figures |= {"peer t/s": best.speed, "ratio": ratio, "fastest peer setting": setting}
        return figures


def time_answers(
    model: Model,
    prompts: Sequence[Prompt],
    limit: int,
    repetitions: int,
    contenders: Sequence[tuple[LlamaCli, Flags]],
    peer_model: Path,
) -> dict[str, KindResult]:
    """The results by kind of prompt, then those of all kinds together. Each repetition has its own seed."""
    results = {prompt.kind: KindResult() for prompt in prompts}
    overall = KindResult()
    failed: set[str] = set()
    jobs = [(seed, prompt) for seed in range(1, repetitions + 1) for prompt in prompts]
    for seed, prompt in track(jobs, f"Timing the answers of {model.path.name}"):
        sums, messages = (results[prompt.kind], overall), [{"role": "user", "content": prompt.text}]
        answer, plain = answer_both_ways(model, messages, limit, seed)
        for result in sums:
            result.answers, result.steps = result.answers + 1, result.steps + answer.steps
            result.guessing.add(answer.decoded_tokens, answer.decode_seconds)
            result.plain.add(plain.decoded_tokens, plain.decode_seconds)

        text = model.chat_template.render(messages)
        if model.tokenizer.adds_bos and model.tokenizer.bos is not None:  # the peers add their own
            text = text.removeprefix(model.tokenizer.spellings[model.tokenizer.bos])
        context = answer.reused_tokens + answer.prompt_tokens + 2 * limit
        for peer, flags in contenders:
            if (name := " ".join([str(peer.program), *flags])) in failed:
                continue
            try:
                sampling = replace(model.sampling, seed=seed)
                timing = peer.answer(flags, peer_model, text, sampling, limit, context, model.threads)
            except PeerFailure as failure:
                note(f"Skipping {name}: {failure}")
                failed.add(name)
                continue
            for result in sums:
                result.peers[name].add(*timing)

    for result in (*results.values(), overall):
        for name in failed:  # its sums would cover other prompts than ours
            result.peers.pop(name, None)
    return results | {ALL: overall} if len(results) > 1 else results


def answer_both_ways(
    model: Model, messages: Sequence[Message], limit: int, seed: int
) -> tuple[Generation, Generation]:
    """With guesses and without. The two take turns every few tokens, so that they meet the same noise."""
    model.speculation.forget()  # or it could copy an earlier answer, which a peer's new process cannot
    guessing = model.chat(messages, limit, seed=seed)
    next(guessing.parts(), None)
    other = model.fork()
    other.speculation = Speculation()
    plain = other.chat(messages, limit, seed=seed)
    while not (guessing.ending and plain.ending):
        for generation in (guessing, plain):
            list(islice(generation.parts(), TURN_PIECES))
    return guessing, plain


def as_table(results: dict[str, KindResult]) -> str:
    rows = [{"kind": kind} | result.figures() for kind, result in results.items()]
    cells = [
        [f"{value:.2f}" if isinstance(value, float) else str(value) for value in row.values()] for row in rows
    ]
    return markdown([list(rows[0]), *cells])


def as_json(results: dict[str, KindResult]) -> str:
    """The table's columns, and the speed of every peer setting."""
    rows = [
        {
            "kind": kind,
            **result.figures(),
            "peers": {name: tally.speed for name, tally in result.peers.items()},
        }
        for kind, result in results.items()
    ]
    return json.dumps(rows, indent=2)
