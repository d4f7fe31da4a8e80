"""Learns from Ray Serve's controller which replicas are running.

Ray pickles this module by value, so it keeps its list of replicas in `ray_serve._running`.
"""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from warmturn.router.ray_serve import note_running


class ReplicaListener(RequestRouter):
    """A Ray Serve request router that is used only to hear when the replicas change.

    Polling the replicas themselves would block on a lost node.
    """

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        note_running([each.replica_metadata for each in replicas])

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        return [candidate_replicas]
