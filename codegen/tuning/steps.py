"""Timing whole steps of a model, in the runner's process."""

import os
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rowloom.codegen.library.records.record import ThreadCounts
from rowloom.runtime.model.model import Model
from rowloom.runtime.native.kernels import Kernels
from rowloom.schedules.tiles.division import FEW_TOKENS

DEPTH = 32  # tokens in the context before a step of generation
SAMPLE_SECONDS = 0.02
SPINNING_SECONDS = 0.005  # for which the other model's threads may still hold their cores
PROMPT_MULTIPLY_ADDS = 10**11  # of a step; a large model's prompts are shortened to this
SHORTEST_PROMPT = 64


@dataclass(frozen=True)
class ModelFile:
    path: Path
    formats: tuple[str, ...]
    size: int  # in bytes
    multiply_adds: int  # for one token


@dataclass(frozen=True)
class LoadedWith:
    file: ModelFile
    kernels: Path
    threads: ThreadCounts


class StepTimer:
    def __init__(self) -> None:
        self._models: dict[LoadedWith, Model] = {}  # the last used last

    def seconds(self, setup: LoadedWith, steps: tuple[int, ...]) -> float:
        """For a step of each of these counts of tokens."""
        model = self._model(setup)
        longest = max(SHORTEST_PROMPT, PROMPT_MULTIPLY_ADDS // setup.file.multiply_adds)
        time.sleep(SPINNING_SECONDS)
        samples: list[float] = []
        while sum(samples) < SAMPLE_SECONDS:
            samples.append(sum(_step(model, min(tokens, longest)) for tokens in steps))
        return statistics.median(samples)

    def _model(self, setup: LoadedWith) -> Model:
        """Both sides of a comparison stay loaded if there is ample memory. Otherwise they load in turns."""
        if (model := self._models.pop(setup, None)) is None:
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            while len(self._models) >= (2 if 4 * setup.file.size < memory else 1):
                self._models.pop(next(iter(self._models))).close()
            kernels, threads = Kernels.load(setup.kernels), setup.threads
            model = Model.load(
                setup.file.path, kernels, threads.generation, prompt_threads=threads.prompt, draft=None
            )
            model.evaluate(_some_tokens(model, min(DEPTH, model.context // 2)))
        self._models[setup] = model
        return model


def _step(model: Model, count: int) -> float:
    """Generation needs the logits of every token, and a prompt only those of its last."""
    if count > FEW_TOKENS:
        with model.sequence() as empty:
            return _timed(empty, count, outputs=1)
    depth = model.length
    seconds = _timed(model, count, outputs=count)
    model.rewind(depth)
    return seconds


def _timed(model: Model, count: int, outputs: int) -> float:
    tokens = _some_tokens(model, min(count, model.context - model.length))
    start = time.perf_counter()
    model.evaluate(tokens, min(outputs, len(tokens)))
    return time.perf_counter() - start


def _some_tokens(model: Model, count: int) -> list[int]:
    return [int(token) for token in np.random.default_rng(count).integers(model.vocabulary, size=count)]
