"""Compares a hit, a fork, a restore and a batch with cold runs of the same prompts."""

from functools import cached_property
from statistics import fmean

from warmturn.cache.checkpoint import Rank
from warmturn.check.driver import Driver, Run, new_salt
from warmturn.check.report import Finding, Status
from warmturn.check.text import TEXT
from warmturn.request import Prompt, Request, Sampling

_REPLY_TOKENS = 16
_HISTORY_TOKENS = 270  # This is more than one span of the attention kernel's softmax.
_SAMPLING = Sampling(max_tokens=_REPLY_TOKENS, temperature=0, ignore_eos=True, logprobs=5)
_INEXACT_TOLERANCE = 0.1  # For the mean difference of log-probabilities.


class ReuseChecks:
    """The checks of the prefix cache and of batching. They share one conversation, whose first
    turn is followed by a second turn and by a fork from its middle. Each run is made once."""

    def __init__(self, driver: Driver, is_exact: bool):
        """`is_exact` says whether the kernels promise bit-identical results."""
        self._driver = driver
        self._is_exact = is_exact
        self._salt = new_salt()
        ids = driver.loaded.tokenizer.encode(TEXT)
        length = min(_HISTORY_TOKENS, driver.loaded.limits.context // 2, len(ids) // 4 * 3)
        fork_at = length // 2 | 1  # An odd position is inside a page.
        self._first_prompt = Prompt(ids[:length], {fork_at: Rank.FORK})
        self._addition = ids[length : length + length // 8]
        self._fork_prompt = Prompt(ids[:fork_at] + self._addition)

    def hit(self) -> Finding:
        return self._compare_reuse("hit", "device", self._hit, self._cold_second)

    def fork(self) -> Finding:
        _ = self._cold_first  # This puts the first turn in the cache.
        forked = self._run(self._fork_prompt, self._salt)
        return self._compare_reuse("fork", "device", forked, self._cold_fork)

    def restore(self) -> Finding:
        return self._compare_reuse("restore", "disk", self._restored, self._cold_second)

    def batch(self) -> Finding:
        if self._driver.loaded.options.max_num_seqs == 1:
            return Finding("batch", "skipped", "--max-num-seqs is 1")
        prompts = [self._fork_prompt, self._first_prompt, self._second_prompt]
        alone = [self._cold_fork, self._cold_first, self._cold_second]
        requests = [Request(prompt, _SAMPLING, new_salt()) for prompt in prompts]
        together = self._driver.run_together(requests)
        status, detail = self._compare(together, alone)
        at_once = min(len(prompts), self._driver.loaded.options.max_num_seqs)
        return Finding("batch", status, f"{at_once} requests at once; {detail}")

    def speed(self) -> Finding:
        cold = self._cold_second
        prefill = len(self._second_prompt.token_ids) / cold.first_token_s
        decode = (_REPLY_TOKENS - 1) / (cold.total_s - cold.first_token_s)
        figures = {"prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode}
        times = []
        for name, run in {"cold": cold, "hit": self._hit, "restore": self._restored}.items():
            figures[f"{name}_first_token_s"] = run.first_token_s
            times.append(f"{name} {run.first_token_s * 1000:,.0f} ms")
        rates = f"prefill {prefill:,.0f} tokens/s, decode {decode:,.1f} tokens/s"
        return Finding("speed", "ok", f"{rates}; first token: {', '.join(times)}", figures)

    @cached_property
    def _cold_first(self) -> Run:
        return self._run(self._first_prompt, self._salt)

    @cached_property
    def _second_prompt(self) -> Prompt:
        reply = self._cold_first.output.token_ids
        return Prompt([*self._first_prompt.token_ids, *reply, *self._addition])

    @cached_property
    def _cold_second(self) -> Run:
        return self._run(self._second_prompt, new_salt())

    @cached_property
    def _cold_fork(self) -> Run:
        return self._run(self._fork_prompt, new_salt())

    @cached_property
    def _hit(self) -> Run:
        return self._run(self._second_prompt, self._salt)

    @cached_property
    def _restored(self) -> Run:
        prompt = self._second_prompt  # This runs the first turn, if nothing has yet.
        self._driver.offload_everything()
        return self._run(prompt, self._salt)

    def _run(self, prompt: Prompt, salt: str) -> Run:
        return self._driver.run(Request(prompt, _SAMPLING, salt))

    def _compare_reuse(self, name: str, tier: str, warm: Run, cold: Run) -> Finding:
        report = warm.report
        if report.computed.get("load_failed"):
            return Finding(name, "fault", "the state that was stored could not be loaded")
        status, detail = self._compare([warm], [cold])
        reused = report.reused.get(tier, 0)
        if not reused and status == "ok":
            causes = ", ".join(cause for cause, tokens in report.computed.items() if tokens)
            return Finding(name, "skipped", f"nothing was reused from the {tier} ({causes})")
        detail = f"{reused} tokens from the {tier}; {detail}"
        return Finding(name, status, detail, {"reused_tokens": reused})

    def _compare(self, runs: list[Run], colds: list[Run]) -> tuple[Status, str]:
        pairs = list(zip(runs, colds, strict=True))
        if all(run.output.scores == cold.output.scores for run, cold in pairs):
            return "ok", "identical to a cold run"
        gaps = [gap for run, cold in pairs for gap in _logprob_gaps(run, cold)]
        detail = f"log-probabilities differ from a cold run's by up to {max(gaps):.2g}"
        if any(run.output.token_ids != cold.output.token_ids for run, cold in pairs):
            detail += ", and the replies differ"
        if not self._is_exact and fmean(gaps) <= _INEXACT_TOLERANCE:
            return "ok", f"{detail}, as these kernels allow"
        return "fault", detail


def _logprob_gaps(run: Run, cold: Run) -> list[float]:
    """Compares the likeliest tokens at each position, for as long as the replies agree."""
    gaps = []
    for ours, theirs in zip(run.output.scores, cold.output.scores, strict=False):
        gaps += [abs(a - b) for (_, a), (_, b) in zip(ours.top, theirs.top, strict=True)]
        if ours.token_id != theirs.token_id:
            break
    return gaps
