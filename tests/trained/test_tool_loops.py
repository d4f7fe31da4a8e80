"""SmolLM3-3B does a small task through each client library. Nothing is scripted."""

import json
import re
from pathlib import Path

import agents
import anthropic
import openai
import pytest
from openai.types.shared import Reasoning

from tests.support.server import serving

pytestmark = pytest.mark.opt_in

MODEL = "HuggingFaceTB/SmolLM3-3B"
README = (Path(__file__).parents[2] / "README.md").read_text()
TASK = "Read config.ini, then write it back with the port changed to 9090."
EDITED = "[server]\nhost = example.org\nport = 9090"
MOST_TURNS, MOST_TOKENS = 6, 1500


@pytest.fixture(scope="module")
def server():
    with serving(MODEL, "--device-cache", "2GiB") as server:
        yield server


class Folder:
    """Holds the file that the model is asked to change, and the tools that reach it."""

    def __init__(self):
        self.files = {"config.ini": "[server]\nhost = example.org\nport = 8080\n"}

        @agents.function_tool
        def read_file(path: str):
            """Read a file."""
            return self.run("read_file", {"path": path})

        @agents.function_tool
        def write_file(path: str, content: str):
            """Write a file."""
            return self.run("write_file", {"path": path, "content": content})

        self.tools = [read_file, write_file]

    def run(self, name, arguments):
        if name == "read_file":
            return self.files.get(arguments["path"], "There is no such file.")
        self.files[arguments["path"]] = arguments["content"]
        return "Written."

    def described(self, schema_field):
        return [
            {"name": t.name, "description": t.description, schema_field: t.params_json_schema}
            for t in self.tools
        ]


def with_openai(server, folder, effort):
    """Each of these yields a turn's text, its prompt tokens and how many of them were reused."""
    messages = [{"role": "user", "content": TASK}]
    tools = [{"type": "function", "function": each} for each in folder.described("parameters")]
    for _ in range(MOST_TURNS):
        with server.client().chat.completions.stream(
            model="m",
            messages=messages,
            tools=tools,
            parallel_tool_calls=False,
            reasoning_effort=effort,
            temperature=0,
            max_tokens=MOST_TOKENS,
            stream_options={"include_usage": True},
        ) as stream:
            reply = stream.get_final_completion()
        message, usage = reply.choices[0].message, reply.usage
        yield message.content or "", usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens
        if not message.tool_calls:
            return
        messages.append(message)
        for call in message.tool_calls:
            result = folder.run(call.function.name, json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def with_anthropic(server, folder, effort):
    client = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
    messages = [{"role": "user", "content": TASK}]
    for _ in range(MOST_TURNS):
        with client.messages.stream(
            model="m",
            messages=messages,
            tools=folder.described("input_schema"),
            tool_choice={"type": "auto", "disable_parallel_tool_use": True},
            thinking={"type": "disabled" if effort == "none" else "adaptive"},
            max_tokens=MOST_TOKENS,
            extra_body={"temperature": 0},
        ) as stream:
            reply = stream.get_final_message()
        text = "".join(block.text for block in reply.content if block.type == "text")
        reused = reply.usage.cache_read_input_tokens
        yield text, reply.usage.input_tokens + reused, reused
        if reply.stop_reason != "tool_use":
            return
        results = [
            {"type": "tool_result", "tool_use_id": b.id, "content": folder.run(b.name, b.input)}
            for b in reply.content
            if b.type == "tool_use"
        ]
        messages.append({"role": "assistant", "content": reply.content})
        messages.append({"role": "user", "content": results})


def with_openai_agents(server, folder, effort):
    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    settings = agents.ModelSettings(
        parallel_tool_calls=False,
        reasoning=Reasoning(effort=effort),
        temperature=0,
        max_tokens=MOST_TOKENS,
    )
    model = agents.OpenAIResponsesModel("m", client)
    agent = agents.Agent("editor", tools=folder.tools, model=model, model_settings=settings)
    for reply in agents.Runner.run_sync(agent, TASK, max_turns=MOST_TURNS).raw_responses:
        text = "".join(agents.ItemHelpers.extract_text(item) or "" for item in reply.output)
        yield text, reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens


@pytest.mark.parametrize("client", [with_openai, with_anthropic, with_openai_agents])
@pytest.mark.parametrize("effort", ["none", "medium"])
def test_model_edits_the_file_and_each_turn_reuses_the_last(server, client, effort):
    folder = Folder()
    texts, prompts, reused = zip(*client(server, folder, effort), strict=True)
    assert folder.files["config.ini"].strip() == EDITED
    assert not re.search("</?(think|tool_call)>", "".join(texts))
    assert len(texts) >= 3
    assert all(now >= before for now, before in zip(reused[1:], prompts, strict=False))


def test_readme_example_does_its_task(server, capsys):
    """Its exact output depends on the date, which the template prints."""
    program, names = re.search(r"```python\n(import json.*?)```", README, re.DOTALL)[1], {}
    exec(program.replace("http://127.0.0.1:8000", server.url), names)
    assert names["files"]["config.ini"].strip() == EDITED
    _, *later = re.findall("^reused (.*?) computed", capsys.readouterr().out, re.MULTILINE)
    assert len(later) >= 2
    assert all("device" in reused for reused in later)
