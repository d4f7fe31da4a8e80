from warmturn.workload.agents import generate
from warmturn.workload.conversation import count_turns


def test_seed_decides_the_workload():
    assert generate(3, 5, 1, 20) == generate(3, 5, 1, 20) != generate(3, 5, 2, 20)


def test_larger_workload_begins_with_the_smaller():
    small, large = generate(2, 3, 0, 20), generate(4, 9, 0, 20)
    assert [each.turns for each in small] == [each.turns[:3] for each in large[:2]]


def test_conversations_share_the_system_prompt_and_nothing_else():
    systems, requests = zip(*(each.turns[0].added for each in generate(5, 1, 0, 30)), strict=True)
    assert all(system == systems[0] for system in systems)
    assert len(systems[0]["content"].split()) == 30
    assert len({request["content"] for request in requests}) == 5


def test_every_kind_of_turn_comes_and_roles_always_alternate():
    kinds, prompts = set(), []

    def play(conversation, history):
        for turn in conversation.turns:
            for fork in turn.forks:
                play(fork, history)
            prompts.append(turn.prompt(history))
            kinds.add((turn.dropped, len(turn.added), bool(turn.forks)))
            history = [*prompts[-1], {"role": "assistant", "content": "Done."}]

    workload = generate(8, 8, 0, 5)
    for conversation in workload:
        play(conversation, [])
    opening, plain, fork = (0, 2, False), (0, 1, False), (0, 1, True)
    edit, regenerate = (2, 1, False), (1, 0, False)
    assert kinds == {opening, plain, fork, edit, regenerate}
    assert count_turns(*workload) == len(prompts) > 64
    for prompt in prompts:
        earlier = ["user", "assistant"] * (len(prompt) // 2 - 1)
        assert [message["role"] for message in prompt] == ["system", *earlier, "user"]
