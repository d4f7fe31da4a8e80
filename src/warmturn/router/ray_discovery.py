"""Learns from Ray Serve's controller which replicas are running.

Ray pickles this module by value, so a variable here would be a copy. The list is in `ray_serve`.
"""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from warmturn.router.ray_serve import note_running


class ReplicaListener(RequestRouter):
    """Ray's hook for routing a handle's requests, which is told of each change to the replicas.

    To ask the replicas themselves would wait for any that is on a lost node.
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
