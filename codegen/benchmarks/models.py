"""Time a model as llama-bench does, taking turns with the peers so that all meet the same noise."""

import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from rowloom.codegen.benchmarks.ceilings import Ceilings
from rowloom.codegen.benchmarks.llama_bench import LlamaBench, PeerFailure
from rowloom.codegen.benchmarks.results import Result, Setting, Speed, SpeedTest
from rowloom.codegen.system.progress import note
from rowloom.codegen.workload import multiplied_tensors
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.model.model import Model

HOPELESS = 0.6  # of the best peer's speed: a setting that is slower at everything runs only once


def time_test(model: Model, test: SpeedTest) -> float:
    """Tokens per second on random tokens, without sampling."""
    prompt, generated, depth = test
    tokens = random.Random(0).choices(range(model.vocabulary), k=depth + prompt + generated)
    if len(model.tokens) < depth:
        model.evaluate(tokens[len(model.tokens) : depth], outputs=0)
    model.rewind(depth)
    batches = [tokens[depth:]] if prompt else [[token] for token in tokens[depth:]]
    start = time.perf_counter()
    for batch in batches:
        model.evaluate(batch)
    return (prompt + generated) / (time.perf_counter() - start)


def compare(
    model: Model,
    results: Sequence[Result],
    repetitions: int,
    peers: Sequence[LlamaBench],
    files: Sequence[Path],
    ceilings: Ceilings | None,
    advance: Callable[[float], None],
) -> None:
    """Fill in results whose tests have one depth. The peers run each of `files`."""
    with GgufFile.open(model.path) as file:
        weight_bytes = sum(tensor.data.size * share for tensor, share in multiplied_tensors(file))
    contenders = {setting: peer for peer in peers for setting in peer.settings(files)}
    for result in results:
        time_test(model, result.test._replace(generated=min(1, result.test.generated)))
    for _ in range(repetitions):
        for result in results:
            result.ours.samples.append(time_test(model, result.test))
            if ceilings and result.test.generated:
                result.read_shares.append(result.ours.samples[-1] * weight_bytes / ceilings.read_bytes())
        for setting, peer in contenders.items():
            _time_peer(peer, setting, results)
        contenders = {setting: peer for setting, peer in contenders.items() if _can_win(setting, results)}
        advance(1)


def check_twin(path: Path, twin: Path) -> None:
    """A comparison is fair only if the twin holds the same formats, interleaved or not."""
    with GgufFile.open(path) as first, GgufFile.open(twin) as second:
        ours, theirs = (
            {
                name: (tensor.shape, tensor.type.base or tensor.type.name)
                for name, tensor in file.tensors.items()
            }
            for file in (first, second)
        )
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise second.error(
                    f"tensor {name!r} differs from {path}'s; make the twin with `codegen repack`"
                )


def _time_peer(peer: LlamaBench, setting: Setting, results: Sequence[Result]) -> None:
    try:
        threads = max(result.threads for result in results)
        speeds = peer.measure(setting, [result.test for result in results], threads)
    except PeerFailure as failure:
        note(f"Skipping {' '.join([str(peer.program), *setting.flags])} on {setting.model.name}: {failure}")
        return
    for result in results:
        if result.test in speeds:
            result.peers.setdefault(setting, Speed()).samples.append(speeds[result.test])


def _can_win(setting: Setting, results: Sequence[Result]) -> bool:
    return any(
        result.peers[setting].mean >= HOPELESS * max(speed.mean for speed in result.peers.values())
        for result in results
        if setting in result.peers
    )
