"""A small engine that treats a connector as vLLM does, and computes no model.

State's bytes are a hash of all that they would depend on. Whenever a request resumes, every rank
must have exactly those. Freed blocks are reused at once, and poisoned.
"""

import hashlib
import itertools
import math
import pickle
import sys
import time
from collections import OrderedDict, deque
from dataclasses import dataclass
from functools import reduce
from types import SimpleNamespace as Bag

import numpy as np
import torch

from tests.connector import mock_modules

BACKGROUND_STEP_TOKENS, HASH_TOKENS, POISON = 80, 8, 0xEE


@dataclass(eq=False)
class Block:
    block_id: int
    references: int = 0
    key: tuple | None = None


class Pool:
    hash_block_size = HASH_TOKENS

    def __init__(self, count):
        self.blocks = [Block(number) for number in range(count)]
        self.free, self.cached = OrderedDict.fromkeys(self.blocks[1:]), {}

    def get_cached_block(self, block_hash, groups):
        return [self.cached[block_hash, *groups]] if (block_hash, *groups) in self.cached else None

    def touch(self, blocks):
        for block in blocks:
            self.free.pop(block, None)
            block.references += 1

    def free_blocks(self, blocks):
        for block in blocks:
            block.references -= 1
            assert block.references >= 0
            if not block.references:
                self.free[block] = None
                self.free.move_to_end(block, last=block.key is not None)

    def reset_prefix_cache(self):
        for block in self.cached.values():
            block.key = None
        self.cached.clear()
        return True

    def take(self):
        self.touch([block := next(iter(self.free))])
        self.cached.pop(block.key, None)
        block.key = None
        return block


class Model(torch.nn.Module):
    """Its state depends on the engine's `weights_version`, which a test raises as it edits this."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(64, 64), requires_grad=False)

    def load_weights(self, weights):
        """As into a kernel's own memory."""


class Request:
    prompt_embeds = kv_transfer_params = cache_salt = lora_request = report = None
    resumable = skip_reading_prefix_cache = resumes = False
    mm_features = ()
    _numbers = itertools.count()

    def __init__(self, prompt, reply_tokens=1, **fields):
        self.request_id, self.reply_tokens = f"r{next(self._numbers)}", reply_tokens
        self.prompt_token_ids, self.all_token_ids = list(prompt), list(prompt)
        self.num_prompt_tokens, self.num_computed_tokens = len(prompt), 0
        self.shared_prefix_boundary, self.reason, self.is_loading = 0, None, False
        self.tables, self.block_hashes, self.digests = None, [], [b""]
        vars(self).update(fields)
        self.rehash()

    num_tokens = property(lambda self: len(self.all_token_ids))
    num_output_tokens = property(lambda self: self.num_tokens - self.num_prompt_tokens)

    def get_finished_reason(self):
        return self.reason

    def rehash(self):
        """There is a digest for each position, of all that the state there depends on."""
        for end in range(len(self.digests), self.num_tokens + 1):
            media = [each.identifier for each in self.mm_features if each.mm_position.offset < end]
            adapter = self.lora_request and self.lora_request.lora_name
            text = repr([self.cache_salt, adapter, media, self.all_token_ids[end - 1]])
            self.digests.append(hashlib.sha256(self.digests[-1] + text.encode()).digest())
        self.block_hashes = self.digests[HASH_TOKENS::HASH_TOKENS]


class Engine:
    keeps_every_block = False  # As with `--prefix-cache-retention-interval None`.

    def __init__(self, connector, config, cache_config):
        self.groups = list(enumerate(each.kv_cache_spec for each in cache_config.kv_cache_groups))
        self.layers = [each.layer_names for each in cache_config.kv_cache_groups]
        self.grain = math.lcm(*(spec.block_size for _, spec in self.groups))
        self.match_unit = cache_config.cache_hit_alignment_tokens
        self.may_fail = config.kv_transfer_config.kv_load_failure_policy == "recompute"
        self.model, self.weights_version = Model(), 0
        self.pool, self.workers, self.memories = Pool(cache_config.num_blocks), [], []
        for mock_modules.rank in range(config.parallel_config.tensor_parallel_size):
            # All groups lie over the same memory.
            memory = torch.zeros(2, cache_config.num_blocks, 128, dtype=torch.uint8)
            tensors = {
                name: memory[layer, :, : 128 if _is_recurrent(spec) else 4 * spec.block_size]
                for group, spec in self.groups
                for layer, name in enumerate(self.layers[group])
            }
            self.workers.append(worker := connector(config, "worker", cache_config))
            worker.register_kv_caches(tensors)
            self.memories.append(memory.numpy())
        self.scheduler = connector(config, "scheduler", cache_config)
        self.scheduler.bind_gpu_block_pool(self.pool)
        self.waiting, self.running, self.loading = deque(), [], {}
        self.changes, self.preemptions, self.failed_loads = [], 0, 0

    def get_model(self):
        return self.model

    def add(self, prompt, reply_tokens=1, **fields):
        self.waiting.append(request := Request(prompt, reply_tokens, **fields))
        self.scheduler.on_new_request(request)
        return request

    def ask(self, prompt, reply_tokens=1, **fields):
        request = self.add(prompt, reply_tokens, **fields)
        self.settle()
        return request

    def step_until(self, condition):
        deadline_s = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline_s, "it never happened"
            self.step()

    def settle(self):
        busy = self.scheduler.has_pending_push_work
        self.step_until(lambda: not (self.waiting or self.running or self.loading or busy()))
        assert len(self.pool.free) == len(self.pool.blocks) - 1

    def reset(self):
        self.settle()
        self.pool.reset_prefix_cache()

    def metric(self, name, **labels):
        found = [c for c in self.changes if c[1] == name and labels.items() <= c[3].items()]
        return found[-1][4] if found[0][0] == "gauge" else sum(change[4] for change in found)

    def close(self):
        for connector in (self.scheduler, *self.workers):
            connector.shutdown()

    def finish(self, request, reason="abort"):
        if request.reason:
            return
        request.reason = reason
        (self.running if request in self.running else self.waiting).remove(request)
        delays, extra = self.scheduler.request_finished_all_groups(request, _ids(request))
        assert not delays
        request.report = extra and extra["cache_report"]
        if not request.is_loading:
            self._free(request)

    def step(self):
        scheduled, preempted = {}, set()
        for request in list(self.running):
            while request in self.running and not (tokens := self._grow(request)):
                if self.scheduler.has_pending_block_frees():
                    break
                self._free(victim := self.running.pop())
                self.waiting.appendleft(victim)
                preempted.add(victim.request_id)
                self.preemptions += 1
            if request in self.running and tokens:
                scheduled[request] = tokens
        for request in [] if preempted else sorted(self.waiting, key=lambda r: not r.tables):
            if not request.is_loading and not self._admit(request, scheduled):
                break
        tokens = {request.request_id: count for request, count in scheduled.items()}
        output = Bag(num_scheduled_tokens=tokens, preempted_req_ids=preempted)
        handed = {
            request.request_id: self._set_aside(request, n) for request, n in scheduled.items()
        }
        if sys.modules["vllm"].__version__ >= "0.32":
            tables = {request.request_id: _ids(request) for request in scheduled}
            output.kv_connector_block_state = Bag(
                get_block_ids=tables.get, boundary_state_offloads=handed
            )
        orders = pickle.dumps(self.scheduler.build_connector_meta(output))
        for worker in self.workers:
            worker.bind_connector_metadata(pickle.loads(orders))
        time.sleep(0.0005)  # so that a copy that comes too soon shows
        for request, count in scheduled.items():
            for group, block, position in handed[request.request_id]:
                self._write(request, group, block, position)
                self.pool.free_blocks([self.pool.blocks[block]])
            self._compute(request, count)
        self._hear()

    def _set_aside(self, request, count):
        """Takes blocks for the state at the prompt's last match unit, if the step passes it."""
        last, start = request.num_prompt_tokens - 1, request.num_computed_tokens
        position = last - last % self.match_unit if self.match_unit else 0
        groups = [group for group, spec in self.groups if _is_recurrent(spec)]
        if not start < position <= start + count or len(groups) > len(self.pool.free):
            return []
        return [(group, self._take().block_id, position) for group in groups]

    def _hear(self):
        replies = []
        for worker in self.workers:
            if sys.modules["vllm"].__version__ >= "0.30":
                results = worker.get_transfer_results(set())
                finished, failed = results.finished_recving, results.failed_recving
            else:
                finished, bad = (
                    worker.get_finished(set())[1],
                    worker.get_block_ids_with_load_errors(),
                )
                assert not bad or len(self.groups) == 1, "the engine has ended"
                failed = {name for name in finished if bad & {*_ids(self.loading[name].request)[0]}}
            for name in finished:
                self.loading[name].ranks += 1
                self.loading[name].has_failed |= name in failed
            replies += filter(None, [worker.build_connector_worker_meta()])
        for name, load in list(self.loading.items()):
            if load.ranks == len(self.workers):
                del self.loading[name]
                load.request.is_loading = False
                if load.has_failed and not load.request.reason:
                    assert self.may_fail, "the request has failed"
                    self.failed_loads += 1
                    if sys.modules["vllm"].__version__ >= "0.36":
                        load.request.has_failed_kv_load = True
                        load.request.skip_reading_external_kv = True
                if load.has_failed or load.request.reason:
                    self._free(load.request)
        heard = replies and pickle.loads(pickle.dumps(reduce(lambda a, b: a.aggregate(b), replies)))
        self.scheduler.update_connector_output(Bag(kv_connector_worker_meta=heard))
        if stats := self.scheduler.get_kv_connector_stats():
            self.changes += stats.data["changes"]

    def _admit(self, request, scheduled):
        """False if it has no room."""
        tokens = 0
        if not request.tables:
            limit = 0 if request.skip_reading_prefix_cache else request.num_tokens - 1
            positions = range(limit - limit % self.grain, 0, -self.grain)
            local = next((at for at in positions if all(self._cached(request, at).values())), 0)
            request.shared_prefix_boundary = 0
            tokens, is_asynchronous = self.scheduler.get_num_new_matched_tokens(request, local)
            if tokens is None:
                return True
            assert is_asynchronous == bool(tokens)
            assert local + tokens < request.num_tokens
            found, needed = self._cached(request, local), self._needed(local + tokens)
            # With some to spare, so that requests that have loaded can never all be stuck.
            spare = len(self.groups) * (BACKGROUND_STEP_TOKENS // 8 + 2) * (len(self.loading) + 1)
            if len(needed) + spare > len(self.pool.free):
                return False
            request.tables, request.num_computed_tokens = [{} for _ in self.groups], local + tokens
            self.pool.touch(found[place] for place in needed if place in found)
            for group, index in needed:
                request.tables[group][index] = found.get((group, index)) or self._take()
        blocks = Bag(get_block_ids=lambda: _ids(request))
        if tokens:
            self.scheduler.update_state_after_alloc(request, blocks, tokens)
            request.is_loading = True
            self.loading[request.request_id] = Bag(request=request, ranks=0, has_failed=False)
            return True
        if not (count := self._grow(request)):
            return False
        self.scheduler.update_state_after_alloc(request, blocks, 0)
        request.resumes = True
        self.waiting.remove(request)
        self.running.append(request)
        scheduled[request] = count
        return True

    def _needed(self, position, start=None):
        """The places of the blocks that a step from `start` needs to have ended at `position`."""
        places = []
        for group, spec in self.groups:
            last = -(-position // spec.block_size)
            reach = getattr(spec, "sliding_window", 1 << 30) - 1
            first = max(0, (position if start is None else start) - reach) // spec.block_size
            indexes = range(max(0, last - 1) if _is_recurrent(spec) else first, last)
            places += [(group, index) for index in indexes]
        return places

    def _hash(self, request, group, index):
        return request.block_hashes[
            (index + 1) * self.groups[group][1].block_size // HASH_TOKENS - 1
        ]

    def _cached(self, request, position):
        places = self._needed(position)
        return {(g, i): self.pool.cached.get((self._hash(request, g, i), g)) for g, i in places}

    def _grow(self, request):
        """Allocates its next step, and names the blocks that it will fill, as sparsely as vLLM."""
        start, last = request.num_computed_tokens, request.num_prompt_tokens - 1
        marks = {last - last % self.grain, request.shared_prefix_boundary}
        stops = (at for at in marks if at > start)
        end = min(start + BACKGROUND_STEP_TOKENS, request.num_tokens, *stops)
        needed = self._needed(end, start)
        for group, table in enumerate(request.tables):
            kept = {*needed, *self._needed(start)}
            self.pool.free_blocks([table.pop(i) for i in list(table) if (group, i) not in kept])
        new = [(group, index) for group, index in needed if index not in request.tables[group]]
        if len(new) > len(self.pool.free):
            return 0
        for group, index in new:
            request.tables[group][index] = self._take()
        marked = {place for at in marks for place in self._needed(at)}
        for group, index in self._whole(needed, end):
            block, key = request.tables[group][index], (self._hash(request, group, index), group)
            is_full = type(self.groups[group][1]).__name__ == "FullAttentionSpec"
            is_kept = is_full or self.keeps_every_block or (group, index) in marked
            if is_kept and key not in self.pool.cached:
                block.key, self.pool.cached[key] = key, block
        return end - start

    def _whole(self, places, end):
        return [(g, i) for g, i in places if (i + 1) * self.groups[g][1].block_size <= end]

    def _compute(self, request, count):
        start = request.num_computed_tokens
        for group, index in self._needed(start) if request.resumes else ():
            block = request.tables[group][index].block_id
            position = min(start, (index + 1) * self.groups[group][1].block_size)
            for actual, expected in self._contents(request, group, block, position):
                assert (actual == expected).all(), "wrong state"
        request.resumes = False
        end = request.num_computed_tokens = start + count
        for group, index in self._needed(end, start):
            if (position := min(end, (index + 1) * self.groups[group][1].block_size)) > start:
                self._write(request, group, request.tables[group][index].block_id, position)
        if end == request.num_tokens:
            request.all_token_ids.append(sum(request.all_token_ids[-3:]) % 97)
            request.rehash()
            if request.num_output_tokens == request.reply_tokens:
                self.finish(request, "length")

    def _write(self, request, group, block, position):
        for actual, expected in self._contents(request, group, block, position):
            actual[:] = expected

    def _contents(self, request, group, block, position):
        """What a block has and should have, when it has been computed up to a position."""
        spec = self.groups[group][1]
        if _is_recurrent(spec):
            state = (request.digests[position] * 2)[:38]
        else:
            first = (position - 1) // spec.block_size * spec.block_size
            state = b"".join(each[:4] for each in request.digests[first + 1 : position + 1])
        for (rank, memory), layer in itertools.product(enumerate(self.memories), range(2)):
            seed = bytes([rank, group, layer, self.weights_version])
            mask = np.frombuffer(hashlib.shake_128(seed).digest(len(state)), np.uint8)
            yield memory[layer, block, : len(state)], np.frombuffer(state, np.uint8) ^ mask

    def _take(self):
        block = self.pool.take()
        for memory in self.memories:
            memory[:, block.block_id] = POISON
        return block

    def _free(self, request):
        blocks = [block for table in request.tables or () for block in table.values()]
        self.pool.free_blocks(reversed(blocks))
        request.tables, request.num_computed_tokens = None, 0


def _is_recurrent(spec):
    return hasattr(spec, "shapes")


def _ids(request):
    return tuple(
        [table[i].block_id if i in table else 0 for i in range(max(table, default=-1) + 1)]
        for table in request.tables or ()
    )
