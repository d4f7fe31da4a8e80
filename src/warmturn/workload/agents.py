"""A seeded agent workload: one system prompt, tool results, sub-agents, edits and regenerates.

Tool results are user messages, which every chat template can render.
"""

from random import Random

from warmturn.cache.ending import Ending
from warmturn.workload.conversation import (
    TOOL_PAUSE_S,
    USER_PAUSE_S,
    ConversationScript,
    Message,
    ScriptedTurn,
    draw_pause,
)

_WEIGHTS = {"tool": 12, "user": 3, "fork": 2, "edit": 1.5, "regenerate": 1.5}
_SUB_AGENTS = 2
_SUB_AGENT_TURNS = 2
_RESULT = "Tool result: "
# Short and common, so that a word is about one token whatever the tokenizer.
_VOCABULARY = """
    add call case check class code copy data date error field file find fix form group host index
    item job key line link list load lock log loop map mode move name node note open order page part
    path plan port query read row rule run save send set size sort state step table task test text
    time tree type user value view work write
"""
_WORDS = _VOCABULARY.split()


def generate(
    conversations: int, turns: int, seed: int, system_words: int
) -> list[ConversationScript]:
    """Draws conversations. A larger workload of the same seed begins with the smaller one."""
    system = {"role": "system", "content": _text(Random(f"{seed} system"), system_words)}
    return [
        _conversation(Random(f"{seed} {index}"), system, turns) for index in range(conversations)
    ]


def made_up_reply(rng: Random, following: ScriptedTurn | None) -> tuple[Message, Ending]:
    """Draws a reply in place of a server's. It stands for a call if a tool's result comes next."""
    if following and any(each["content"].startswith(_RESULT) for each in following.added):
        words = rng.randint(10, 60)
        ending = Ending("tool", has_text=rng.random() < 0.5)
    else:
        words = rng.randint(30, 200)
        ending = Ending("stop", has_text=True)
    return {"role": "assistant", "content": _text(rng, words)}, ending


def _conversation(rng: Random, system: Message, turns: int) -> ConversationScript:
    first = ScriptedTurn((system, _request(rng)), draw_pause(rng, USER_PAUSE_S))
    return ConversationScript((first, *(_next_turn(rng) for _ in range(turns - 1))))


def _next_turn(rng: Random) -> ScriptedTurn:
    match rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()))[0]:
        case "tool":
            return _tool_turn(rng)
        case "fork":
            forks = tuple(_sub_agent(rng) for _ in range(_SUB_AGENTS))
            return ScriptedTurn((_result(rng),), 0.0, forks=forks)
        case "edit":
            return ScriptedTurn((_request(rng),), draw_pause(rng, USER_PAUSE_S), dropped=2)
        case "regenerate":
            return ScriptedTurn((), draw_pause(rng, USER_PAUSE_S), dropped=1)
        case _:
            return ScriptedTurn((_request(rng),), draw_pause(rng, USER_PAUSE_S))


def _sub_agent(rng: Random) -> ConversationScript:
    first = ScriptedTurn((_request(rng),), 0.0)
    return ConversationScript((first, *(_tool_turn(rng) for _ in range(_SUB_AGENT_TURNS - 1))))


def _tool_turn(rng: Random) -> ScriptedTurn:
    return ScriptedTurn((_result(rng),), draw_pause(rng, TOOL_PAUSE_S))


def _request(rng: Random) -> Message:
    return {"role": "user", "content": _text(rng, rng.randint(10, 40))}


def _result(rng: Random) -> Message:
    return {"role": "user", "content": f"{_RESULT}{_text(rng, rng.randint(20, 160))}"}


def _text(rng: Random, words: int) -> str:
    return " ".join(rng.choices(_WORDS, k=words))
