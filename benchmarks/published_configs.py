"""Counts the published configs that the server accepts, and groups the refusals by their cause.

    pip install --no-deps --target /tmp/aic aiconfigurator-core==0.12.0
    python benchmarks/published_configs.py /tmp/aic

A config is accepted if it can be read and its model's ops can be recorded. No weights are read.
"""

import argparse
import json
import re
import tempfile
from collections import defaultdict
from pathlib import Path

from transformers import logging

from warmturn.errors import SetupError
from warmturn.model.config import read_config
from warmturn.model.decoder import record
from warmturn.model.weights import Weights

ACCEPTED = "accepted"


def verdict(path: Path, unquantised: bool) -> str:
    settings = json.loads(path.read_text())
    if unquantised:
        for section in (settings, settings.get("text_config", {})):
            section.pop("quantization_config", None)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        try:
            config = read_config(Path(folder))
            record(config.decoder, Weights(), config.tied, "bfloat16")
        except SetupError as error:
            unknown = re.search(r"\((model_type .*?)\) is not supported", str(error))
            return unknown[1] if unknown else str(error)
    return ACCEPTED


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where aiconfigurator-core is unpacked")
    parser.add_argument("--unquantised", action="store_true", help="drop quantization_config")
    options = parser.parse_args()
    logging.set_verbosity_error()
    found = options.folder.glob("**/model_configs/*_config.json")
    paths = sorted(path for path in found if not path.name.endswith("hf_quant_config.json"))
    models = defaultdict(list)
    for path in paths:
        models[verdict(path, options.unquantised)].append(path.name.removesuffix("_config.json"))
    print(f"{len(models.pop(ACCEPTED, []))} of {len(paths)} configs are accepted.")
    for cause, names in sorted(models.items(), key=lambda item: -len(item[1])):
        print(f"\n{len(names)} refused: {cause}", *names, sep="\n  ")


if __name__ == "__main__":
    main()
