"""Predicts how the next turn's prompt will begin, once the reply has come back as a message."""

from dataclasses import replace

from warmturn.chat.template import ChatTemplate
from warmturn.dialogue import Dialogue, Message
from warmturn.errors import RequestError
from warmturn.request import Output, Prompt


def next_prompts(template: ChatTemplate, dialogue: Dialogue, output: Output) -> list[Prompt]:
    """The likely beginnings of the next prompt. Each ends where the message after the reply
    begins."""
    history = [replace(message, breakpoints=()) for message in dialogue.messages]
    origin = history[-1].origin + 1
    reply = Message("assistant", output.text, output.reasoning, tuple(output.calls), origin=origin)
    following = [Message("tool", "?", call_id=call.id, origin=origin + 1) for call in reply.calls]
    following = following or [Message("user", "?", origin=origin + 1)]
    replies = [reply]
    if reply.reasoning and not any(message.reasoning for message in history):
        replies.append(replace(reply, reasoning=""))  # this client may not send it back
    prompts = []
    for each in replies:
        try:
            whole = template.render(replace(dialogue, messages=(*history, each, *following)))
        except RequestError:
            continue
        if end := next((extent.start for extent in whole.extents if extent.origin > origin), 0):
            boundaries = {at: rank for at, rank in whole.boundaries.items() if at <= end}
            prompts.append(Prompt(whole.token_ids[:end], boundaries))
    return prompts
