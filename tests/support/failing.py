"""The `warmturn` command, with kernels that fail at their first step."""

from warmturn import cli
from warmturn.engine.model_runner import ModelRunner


def main():
    def fail(*_):
        raise RuntimeError("planted")

    ModelRunner.submit = fail
    cli.main()
