"""Runs llama.cpp's own converter on many folders in one process: TREE OUTTYPE FOLDER...

Each becomes FOLDER/OUTTYPE.gguf, or FOLDER/OUTTYPE.error. The converter knows only published
tokenizers, so the tiny models' vocabulary is written as GPT-2's kind.
"""

import sys
import traceback
from pathlib import Path


def main(tree, outtype, *folders):
    sys.path[:0] = [tree, f"{tree}/gguf-py"]
    import convert_hf_to_gguf as converter

    find_class = converter.get_model_class

    def with_tiny_vocabulary(*arguments, **options):
        kind = find_class(*arguments, **options)
        kind.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
        kind.set_vocab = lambda self: self._set_vocab_gpt2()
        return kind

    converter.get_model_class = with_tiny_vocabulary
    for folder in folders:
        sys.argv[1:] = [folder, "--outtype", outtype, "--outfile", f"{folder}/{outtype}.gguf"]
        try:
            converter.main()
        except (Exception, SystemExit):
            Path(folder, f"{outtype}.error").write_text(traceback.format_exc())


if __name__ == "__main__":
    main(*sys.argv[1:])
