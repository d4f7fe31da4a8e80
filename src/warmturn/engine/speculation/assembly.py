"""Puts together a `Speculator` with the proposer that its config asks for."""

from collections.abc import Callable

from warmturn.engine.cache_manager import CacheManager
from warmturn.engine.model_runner import ModelRunner
from warmturn.engine.options import EngineOptions
from warmturn.engine.scheduler import Scheduler
from warmturn.engine.speculation.draft_cache import DraftCache
from warmturn.engine.speculation.draft_length import DraftCosts
from warmturn.engine.speculation.draft_model import DraftModelProposer
from warmturn.engine.speculation.drafter import Drafter
from warmturn.engine.speculation.head_cache import HeadCache
from warmturn.engine.speculation.ngram import NgramProposer
from warmturn.engine.speculation.proposer import Proposer
from warmturn.engine.speculation.rebuild import HeadRebuilder
from warmturn.engine.speculation.speculator import Speculator
from warmturn.offload.manager import OffloadManager


def make_speculator(
    options: EngineOptions,
    drafter: Drafter | None,
    scheduler: Scheduler,
    cache: CacheManager,
    offload: OffloadManager,
    runner: ModelRunner,
    vocab_size: int,
    clock: Callable[[], float],
) -> Speculator | None:
    """All but `drafter` are the model's. Returns None if the options ask for no speculation."""
    if not (config := options.speculation):
        return None
    costs = DraftCosts()
    step_tokens = options.step_tokens
    counters = scheduler.counters

    def rebuild_pays(undrafted_tokens: int, rebuilt_tokens: int) -> bool:
        """With a fixed length, the user has asked for drafts whatever they cost."""
        rebuild_s = rebuilt_tokens * (offload.prefill_s_per_token or 0)
        pays = not config.adaptive or costs.rebuild_pays(undrafted_tokens, rebuild_s)
        return pays and options.prefills_when_idle

    proposer: Proposer
    if not drafter:
        proposer = NgramProposer(*config.lookup)
    elif not drafter.head:
        proposer = DraftModelProposer(DraftCache(drafter, vocab_size, step_tokens, counters))
    else:
        rebuilder = HeadRebuilder(scheduler.background, drafter.cache, rebuild_pays)
        head_cache = HeadCache(drafter, vocab_size, step_tokens, counters, runner, rebuilder)
        proposer = drafter.head.make_proposer(head_cache, config)
    return Speculator(config, proposer, costs, cache, step_tokens, counters, clock)
