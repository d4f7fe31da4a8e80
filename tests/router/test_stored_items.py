"""A request that refers to a stored item goes to the replica that has it."""

from tests.router.other import Other
from tests.support.server import routing


def test_item_reference_reaches_the_replica_that_has_the_item():
    others = {each.url: each for each in (Other(), Other(), Other())}
    made = {"id": "resp_1", "object": "response", "status": "completed"}
    made["output"] = [{"id": "msg_1", "type": "message", "role": "assistant", "content": "Yes."}]
    for other in others.values():
        other.behave = lambda handler: handler.answer(made)
    with routing("--routing=round-robin", *(f"--replica={url}" for url in others)) as router:
        for _ in range(2):  # so that the holder is not the first
            holder = router.post("/v1/responses", input="Hello").headers["x-warmturn-replica"]
        strangers = [other for url, other in others.items() if url != holder]
        for other in strangers:
            other.behave, other.received = lambda handler: handler.answer({}, 404), []
        for reference in ({"type": "item_reference", "id": "msg_1"}, {"id": "msg_1"}):
            assert router.post("/v1/responses", input=[reference]).status_code == 200
        assert not any(other.received for other in strangers)
        # One that the router has not seen is looked for on each.
        assert router.post("/v1/responses", input=[{"id": "in_1"}]).status_code == 200
    for other in others.values():
        other.close()
