"""`warmturn cluster` on Ray nodes that share only a network. `make test-ray` runs these.

The tests share one Ray, and each but the last leaves it with two nodes for replicas.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from tests.router.talking import SMALL, cached, chat, go_on, replicas, words
from tests.support.nodes import ray_network, terminate_child
from tests.support.server import COMMAND, Server, serving, wait_for
from tests.support.talk import user

pytestmark = pytest.mark.opt_in

API_KEY = "a-key-for-the-clients"
CLIENT = {"authorization": f"Bearer {API_KEY}"}
SCORED = {"logprobs": True, "top_logprobs": 2}
CACHE_BYTES = 4 << 20


class Cluster:
    """The command, on the head node. Every answer is compared with that of a server with no cache.
    The model's path is relative, and the keys and one of the replicas' options are variables."""

    def __init__(self, network, cold, *options):
        self.network = network
        self._cold = cold
        head = network.head
        command = [*COMMAND, "cluster", "model", "--address", "auto", "--host", head.address]
        command += [*options, "--", "--device", "cpu", "--max-num-seqs", 2, "--no-idle-prefill"]
        variables = {"WARMTURN_API_KEY": API_KEY, "WARMTURN_DEVICE_CACHE": str(CACHE_BYTES)}
        self.process = head.start("cluster", *command, **variables)
        self.log = head.files / "cluster.log"
        self.url = f"http://{head.address}:8000"

    def __enter__(self):
        def is_ready():
            assert self.process.poll() is None, self.log.read_text()[-5000:]
            return f"Ready on {self.url}" in self.log.read_text()

        wait_for(is_ready, timeout_s=300, pause_s=0.5)
        return self

    def __exit__(self, *_):
        terminate_child(self.process)
        assert self.process.wait() == 0

    def states(self):
        return {url: each["state"] for url, each in replicas(self, **CLIENT).items()}

    def wait_for_peers(self, count=2):
        """Returns the replicas, once there are so many and each knows of the others."""

        def settled():
            listed = replicas(self, **CLIENT)
            found = [(each["state"], each["peers"]) for each in listed.values()]
            return found == [("up", count - 1)] * count and list(listed)

        return [Replica(self, url) for url in wait_for(settled, timeout_s=400, pause_s=0.5)]

    def chat(self, messages, replica=None, headers=None):
        """Through the router, unless a replica is given."""
        keys = replica.headers if replica else CLIENT
        response = chat(replica or self, messages, keys | (headers or {}), **SCORED)
        assert response.data["choices"] == chat(self._cold, messages, **SCORED).data["choices"]
        return response


class Replica(Server):
    """One replica, as the operator of its node can reach it."""

    def __init__(self, cluster, url):
        self.url = url
        self.node = cluster.network.node_of(url)
        (self.process,) = (each for each in self.node.processes() if "--port" in command_of(each))
        self.key = self.process.environ()["WARMTURN_ADMIN_KEY"]
        self.headers = {"authorization": f"Bearer {self.key}"}

    def status(self):
        return httpx.get(f"{self.url}/cache", headers=self.headers, timeout=120).json()

    def counter(self, name):
        return self.status()["counters"][name]

    def empty(self):
        httpx.post(f"{self.url}/reset_prefix_cache", headers=self.headers).raise_for_status()

    @contextmanager
    def kept_busy(self):
        body = {"prompt": "?", "ignore_eos": True, "max_tokens": 400, "n": 128, "stream": True}
        with httpx.stream("POST", f"{self.url}/v1/completions", json=body, headers=self.headers):
            yield


def command_of(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []


@pytest.fixture(scope="module")
def model(folder_of):
    return folder_of("all_three")


@pytest.fixture(scope="module")
def cold(model):
    with serving(model, *SMALL, "--no-enable-prefix-caching") as server:
        yield server


@pytest.fixture(scope="module")
def network(model, tmp_path_factory):
    with ray_network(tmp_path_factory.mktemp("nodes"), model) as network:
        network.add_node()
        network.add_node()
        yield network
        assert not any(each.unroutable() for each in network.nodes)


@pytest.fixture(scope="class")
def cluster(network, cold):
    with Cluster(network, cold) as cluster:
        yield cluster


@pytest.fixture
def pair(cluster):
    pair = cluster.wait_for_peers()
    for replica in pair:
        replica.empty()
    return pair


def begin(cluster, replica, count, length=500):
    """Begins conversations on a replica, and returns their next prompts."""
    conversations = [[user(words(length))] for _ in range(count)]
    for messages in conversations:
        cluster.chat(messages, replica)
    return list(map(go_on, conversations))


def assert_borrows_when_busy(cluster, lender, borrower):
    def known_queue():
        return replicas(cluster, **CLIENT)[lender.url]["queued_tokens"]

    begin(cluster, borrower, 1, 1500)  # A loan is weighed against the measured speed of prefill.
    (later,) = begin(cluster, lender, 1, 3000)
    wait_for(lambda: not known_queue())  # The router may last have asked during that prefill.
    with lender.kept_busy():
        wait_for(known_queue)
        response = cluster.chat(later)
    assert response.replica == borrower.url
    assert response.data["cache_report"]["reused"]["peer"] > 3000


def assert_spills_when_full(cluster, full, spare):
    def known_keys():
        return replicas(cluster, **CLIENT)[spare.url]["index_keys"]

    full.empty()  # Otherwise an earlier history would be the first to go.
    spare.empty()
    wait_for(lambda: not known_keys())
    before = spare.counter("peer_adopted_tokens")
    conversations = []
    while not known_keys():
        conversations += begin(cluster, full, 1, 2000)
        assert len(conversations) < 30
    assert spare.counter("peer_adopted_tokens") > before
    reused = [
        response.data["cache_report"]["reused"].get("device", 0)
        for response in map(cluster.chat, conversations)
        if response.replica == spare.url
    ]
    assert max(reused) > 2000


def assert_no_key_is_in_a_log_or_a_command_line(network, *keys):
    logs = [path for path in network.folder.rglob("*") if path.is_file()]
    texts = {path: path.read_text(errors="replace") for path in logs}
    assert any("Peers have taken" in text for text in texts.values())  # a line of a replica's
    for node in network.nodes:
        texts |= {each: " ".join(command_of(each)) for each in node.processes()}
    assert not [name for name, text in texts.items() if any(key in text for key in keys)]


class TestTwoReplicas:
    def test_each_part_is_on_the_right_node_and_address(self, cluster, network, pair):
        assert len({each.node for each in pair} - {network.head}) == 2
        for replica in pair:
            listening = [c.laddr for c in replica.process.net_connections() if not c.raddr]
            assert all(each.ip == replica.node.address for each in listening)
            assert httpx.get(f"{replica.url}/v1/models", headers=CLIENT).status_code == 401
            assert replica.status()["tiers"]["device"]["capacity_bytes"] <= CACHE_BYTES
        for node in network.nodes:
            titles = " ".join(part for each in node.processes() for part in command_of(each))
            assert (":warmturn:router" in titles) == (node is network.head)

    def test_a_history_is_lent_across_nodes(self, cluster, pair):
        assert_borrows_when_busy(cluster, *pair)

    def test_a_history_is_spilled_across_nodes(self, cluster, pair):
        assert_spills_when_full(cluster, *pair)

    def test_another_salt_borrows_nothing(self, cluster, pair):
        lender, borrower = pair
        (later,) = begin(cluster, lender, 1)
        loan = {"x-warmturn-lender": f"500 {lender.url}", "x-warmturn-key": lender.key}
        assert cached(cluster.chat(later, borrower, loan | {"x-cache-salt": "other"})) == 0
        assert cached(cluster.chat(later, borrower, loan)) > 500

    @pytest.mark.parametrize("lose", ["kill_ray", "cut"])
    def test_a_node_is_lost_and_another_is_added(self, lose, cluster, network, pair):
        lost, kept = pair
        orphans, others = (begin(cluster, each, 3) for each in pair)
        loan = {"x-warmturn-lender": f"500 {lost.url}", "x-warmturn-key": lost.key}
        getattr(lost.node, lose)()
        with ThreadPoolExecutor(6) as threads:
            borrowing = threads.submit(cluster.chat, orphans.pop(), kept, loan)
            responses = list(threads.map(cluster.chat, orphans + others))
        assert borrowing.result().data["cache_report"]["computed"]["load_failed"] > 450
        assert {each.replica for each in responses} == {kept.url}
        assert [cached(each) > 500 for each in responses] == [False] * 2 + [True] * 3
        wait_for(lambda: not replicas(cluster, **CLIENT)[kept.url]["peers"])

        added = network.add_node()
        (new,) = (each for each in cluster.wait_for_peers() if each.url != kept.url)
        assert new.node is added
        assert new.url in {cluster.chat([user(words(100))]).replica for _ in range(4)}
        assert_borrows_when_busy(cluster, new, kept)
        assert_spills_when_full(cluster, kept, new)
        lost.node.close()

    def test_a_node_that_is_drained_hands_its_histories_on(self, cluster, network, pair):
        leaving, staying = pair
        conversations = begin(cluster, leaving, 6)
        leaving.node.drain()
        leaving.node.close()
        for response in map(cluster.chat, conversations):
            assert (response.replica, cached(response) > 500) == (staying.url, True)
        assert_no_key_is_in_a_log_or_a_command_line(network, API_KEY, staying.key)
        network.add_node()


def test_histories_outlast_a_scale_down_and_then_a_move_of_the_only_replica(network, cold):
    scaling = ("--replicas", 1, "--max-replicas", 2, "--target-requests", 2)
    with Cluster(network, cold, *scaling, "--downscale-delay", 15) as cluster:
        (first,) = cluster.wait_for_peers(1)

        def has_grown():
            with first.kept_busy(), suppress(AssertionError):
                return wait_for(lambda: len(cluster.states()) == 2, timeout_s=5, pause_s=0.5)

        wait_for(has_grown, timeout_s=300)
        pair = cluster.wait_for_peers()
        for replica in pair:
            replica.empty()
        conversations = [later for each in pair for later in begin(cluster, each, 3)]
        wait_for(lambda: not all(each.process.is_running() for each in pair), timeout_s=300)
        (old,) = cluster.wait_for_peers(1)
        assert all(cached(cluster.chat(each)) > 500 for each in conversations)

        old.node.vacate()

        def has_moved():
            cluster.chat([user("Hello")])  # There is no moment without a replica.
            return not old.process.is_running()

        wait_for(has_moved, timeout_s=300, pause_s=0.5)
        assert all(cached(cluster.chat(each)) > 500 for each in conversations)
