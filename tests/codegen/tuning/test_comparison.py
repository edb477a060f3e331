"""Comparisons on a made-up machine, whose speed nearly doubles or halves every few dozen samples."""

import random
import statistics

import pytest

from rowloom.codegen.tuning.comparison import FEWEST_ROUNDS, speed_up, wins


class Machine:
    def __init__(self):
        self.noise, self.slow, self.samples = random.Random(0), False, 0

    def timer(self, seconds):
        def sample():
            self.samples += 1
            self.slow ^= self.noise.random() < 0.03
            return seconds * (1.8 if self.slow else 1) * self.noise.lognormvariate(0, 0.02)

        return sample


def test_noise_wins_no_comparison_but_a_small_gain_does():
    timer = Machine().timer
    assert sum(wins(timer(1), timer(1)) for _ in range(300)) <= 6
    assert sum(wins(timer(1), timer(0.95)) for _ in range(100)) >= 90


def test_a_gain_is_measured_through_the_changes_of_speed():
    timer = Machine().timer
    gains = [speed_up(timer(1.1), timer(1)) for _ in range(100)]
    assert statistics.median(gains) == pytest.approx(1.1, 0.005) and 1.05 < min(gains) < max(gains) < 1.15


def test_timing_stops_at_the_deadline_or_when_the_answer_is_clear():
    late, clear = Machine(), Machine()
    speed_up(late.timer(1), late.timer(1), deadline=0)
    assert speed_up(clear.timer(1), clear.timer(3), bar=1) < 1
    assert late.samples == 2 * FEWEST_ROUNDS and clear.samples <= 12
