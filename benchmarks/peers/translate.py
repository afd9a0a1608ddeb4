"""Serves CTranslate2: `translate MODEL FOLDER DEVICE`. Beside other models it can be half as fast.

Each line of input is a JSON list of a type, the texts and options, and gets a line of outputs.
"""

import functools
import json
import os
import sys
from typing import Any

import ctranslate2
import transformers


def main(name: str, folder: str, device: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)

    @functools.lru_cache(maxsize=1)
    def translator(dtype: str) -> Any:
        threads = os.cpu_count() or 0
        return ctranslate2.Translator(folder, device, compute_type=dtype, intra_threads=threads)

    for dtype, texts, options in map(json.loads, sys.stdin):
        tokens = [*map(tokenizer.convert_ids_to_tokens, tokenizer(texts).input_ids)]
        results = translator(dtype).translate_batch(tokens, beam_size=1, **options)
        ids = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
        print(json.dumps(tokenizer.batch_decode(ids, skip_special_tokens=True)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
