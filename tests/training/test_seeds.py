"""The nightly runs with other seeds are worth nothing unless the offset reaches the draws."""

import seeds
import sums


def test_an_offset_changes_the_problems_and_the_rollouts(tmp_path, sft, problems, monkeypatch):
    def draws(offset):
        monkeypatch.setattr(seeds, "OFFSET", offset)
        log = []
        sums.run_phase(sums.job(tmp_path, log), sums.phase("grpo", 1), problems, sft)
        return sums.sum_problems(tmp_path, 8), log[0]["entropy"]

    first, again, other = map(draws, (0, 0, 1))
    assert first == again
    assert all(ours != theirs for ours, theirs in zip(first, other, strict=True))
