"""Runs llama.cpp's own converter on many folders in one process: TREE FOLDER...

Each gets an f32.gguf and a q8_0.gguf, or a file that ends in .error. The converter knows only
published tokenizers, so the tiny models' vocabulary is written as GPT-2's kind.

A folder's conversion.json has the converter's `options`, and the `published` fields: those that it
expects of a config, but that transformers saves in other terms. A null there removes a field.
"""

import json
import sys
import traceback
from pathlib import Path


def main(tree, *folders):
    sys.path[:0] = [tree, f"{tree}/gguf-py"]
    import convert_hf_to_gguf as converter

    find_class = converter.get_model_class

    def for_tiny_models(*arguments, **options):
        kind = find_class(*arguments, **options)
        for each in (kind, getattr(kind, "Ministral3Model", kind)):  # It delegates to that class.
            each.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
            each.set_vocab = lambda self: self._set_vocab_gpt2()

        class Tiny(kind):
            model_arch = kind.model_arch

            def __init__(self, folder, *arguments, **options):
                if published := _conversion(folder)["published"]:
                    options["hparams"] = _as_published(kind.load_hparams(folder, False), published)
                super().__init__(folder, *arguments, **options)

        return Tiny

    converter.get_model_class = for_tiny_models
    for folder in folders:
        for outtype in ("f32", "q8_0"):
            output = ["--outtype", outtype, "--outfile", f"{folder}/{outtype}.gguf"]
            sys.argv[1:] = [folder, *output, *_conversion(folder)["options"]]
            try:
                converter.main()
            except (Exception, SystemExit):
                Path(folder, f"{outtype}.error").write_text(traceback.format_exc())


def _conversion(folder):
    return json.loads(Path(folder, "conversion.json").read_text())


def _as_published(config, published):
    text = config.get("text_config", config)
    for field, value in published.items():
        text[field] = value
        if value is None:
            del text[field]
    return config


if __name__ == "__main__":
    main(*sys.argv[1:])
