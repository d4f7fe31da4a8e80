"""The recipes for LangChain, pydantic-ai and litellm in docs/guides/agents.md, run as written.

`make test-frameworks` installs the libraries apart, and names their Python in `FRAMEWORKS_PYTHON`.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.support.namespace import require_isolation
from tests.support.scripted import serving_scripted

pytestmark = pytest.mark.opt_in

GUIDE = (Path(__file__).parents[2] / "docs/guides/agents.md").read_text()
CALL = json.dumps({"name": "get_weather", "arguments": {"city": "Paris"}})
# Each goes on from its recipe's variables, to a stream and then to structured output.
SHAPE = """
import pydantic
class Answer(pydantic.BaseModel):
    is_sunny: bool
"""
MORE = {
    "LangChain": """
print("".join(chunk.content for chunk in model.stream("Greet me.")))
print(model.with_structured_output(Answer).invoke("Is it sunny?").is_sunny)
""",
    "pydantic-ai": """
from pydantic_ai import NativeOutput
print("".join(agent.run_stream_sync("Greet me.").stream_text(delta=True)))
print(agent.run_sync("Is it sunny?", output_type=NativeOutput(Answer)).output.is_sunny)
""",
    "litellm": """
def ask(text, **more):
    where = {"model": "hosted_vllm/m", "api_base": BASE_URL, "api_key": "KEY"}
    asked = [{"role": "user", "content": text}]
    return litellm.completion(messages=asked, reasoning_effort="none", **where, **more)
print("".join(chunk.choices[0].delta.content or "" for chunk in ask("Greet me.", stream=True)))
text = ask("Is it sunny?", response_format=Answer).choices[0].message.content
print(Answer.model_validate_json(text).is_sunny)
""",
}


@pytest.fixture(scope="module")
def server(talker, template_of):
    require_isolation("litellm")
    if "FRAMEWORKS_PYTHON" not in os.environ:
        pytest.skip("needs the libraries: use make test-frameworks")
    with serving_scripted(talker, template_of("qwen3"), "--api-key", "KEY") as server:
        server.follow(
            {
                "Greet me": "Hello to you.",
                "Is it sunny": '{"is_sunny": true}',
                "Sunny, 21": "It is sunny.",
                "": f"<tool_call>\n{CALL}\n</tool_call>",
            }
        )
        yield server


@pytest.mark.parametrize("library", MORE)
def test_recipe_calls_a_tool_and_reuses_its_history(server, library, tmp_path):
    recipe = re.search(rf"## {library}\n.*?```python\n(.*?)```", GUIDE, re.DOTALL)[1]
    recipe = recipe.replace("http://127.0.0.1:8000", server.url).replace("MODEL_NAME", "m")
    program = f"{recipe}\nBASE_URL = '{server.url}/v1'{SHAPE}{MORE[library]}"
    done = subprocess.run(
        [os.environ["FRAMEWORKS_PYTHON"], "-c", program],
        env={"HOME": str(tmp_path), "LITELLM_LOCAL_MODEL_COST_MAP": "True"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stderr) == (0, "")
    answer, reused, *more = done.stdout.splitlines()
    assert (answer, more) == ("It is sunny.", ["Hello to you.", "True"])
    assert int(reused.removeprefix("Reused: ")) > 100
    name = re.search(r"weather-\d", recipe)[0]
    assert name in httpx.get(f"{server.url}/dashboard/data", headers={"x-api-key": "KEY"}).text
