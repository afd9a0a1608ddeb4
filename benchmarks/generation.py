"""`generate` from text to text, beside CTranslate2 and transformers on the same weights."""

import contextlib
import dataclasses
import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers

import longchar
from benchmarks.bounds import forward_flops, matmuls_alone, reading_alone
from benchmarks.machine import PEER_DEVICE
from benchmarks.texts import sentences
from benchmarks.timing import Row, compare
from longchar.data.python_docs import python_docs

T5 = "google-t5/t5-small"
PROMPT = "translate English to German: "
NEW_TOKENS = 128
# An id that T5 never writes stands in for EOS, so that every output is as long.
NEVER = 32127


@contextlib.contextmanager
def ctranslate2() -> Iterator[Callable[..., list[str]]]:
    with tempfile.TemporaryDirectory() as folder:
        command = sys.executable, "-m", "benchmarks.peers.translate", T5, folder, PEER_DEVICE
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes) as process:

            def translate(dtype: str, texts: list[str], **options: int) -> list[str]:
                assert process.stdin and process.stdout
                print(json.dumps([dtype, texts, options]), file=process.stdin, flush=True)
                return json.loads(process.stdout.readline())

            yield translate


def generate() -> Iterator[Row]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    eager = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5).eval().to(PEER_DEVICE)
    prose = b" ".join(python_docs()).decode(errors="ignore")
    fixed = {"min_decoding_length": NEW_TOKENS, "max_decoding_length": NEW_TOKENS}

    @torch.inference_mode()
    def in_transformers(texts: list[str]) -> list[str]:
        inputs = tokenizer(texts, return_tensors="pt", padding=True).to(PEER_DEVICE)
        ids = eager.generate(**inputs, max_new_tokens=NEW_TOKENS, eos_token_id=NEVER)
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    with ctranslate2() as translate:
        outputs, real = {}, [PROMPT + sentence for sentence in sentences(256)]
        for dtype in "float32", "int8":
            model = longchar.load(T5, precision=dtype)
            endless = _endless(model)
            for batch in 1, 32:
                texts = [PROMPT + prose[999 * i :][:200] for i in range(batch)]
                # Its int8 is not always its quickest.
                peers = {
                    f"CTranslate2 {own}": functools.partial(translate, own, texts, **fixed)
                    for own in dict.fromkeys(("float32", dtype))
                }
                if dtype == "float32":
                    peers["transformers"] = functools.partial(in_transformers, texts)
                ours = {"longchar": functools.partial(endless.generate, texts, NEW_TOKENS)}
                if batch == 1:
                    limit = reading_alone(_bytes_per_token(model, dtype), NEW_TOKENS)
                else:
                    flops = sum(forward_flops(model, texts, [NEW_TOKENS] * batch))
                    limit = matmuls_alone(flops, dtype)
                yield from compare(f"generate, {dtype}, batch {batch}", ours, peers, limit)
            peers = {
                f"CTranslate2 {dtype}, in batches of {size}": functools.partial(
                    translate, dtype, real, max_batch_size=size
                )
                for size in (64, len(real))
            }
            ours = {"longchar": functools.partial(model.generate, real)}
            outputs["longchar", dtype] = written = model.generate(real, 64)
            lengths = [*map(len, model.tokenizer.encode(written))]
            limit = matmuls_alone(sum(forward_flops(model, real, lengths)), dtype)
            yield from compare(f"generate, {dtype}, {len(real)} sentences", ours, peers, limit)
            outputs["CTranslate2", dtype] = translate(dtype, real, max_decoding_length=64)
    for name in "longchar", "CTranslate2":
        changed = np.not_equal(outputs[name, "float32"], outputs[name, "int8"]).sum()
        work = f"Of {len(real)} translations, changed by int8"
        yield {"work": work, "contender": name, "count": int(changed)}


def _bytes_per_token(model: longchar.Model, dtype: str) -> int:
    """Of the weights that a decoding step reads. The encoder's keys and values are made once."""
    config = model.config.model
    layer = 6 * config.heads * config.head_dim + 2 * config.mlp_width
    return (
        config.width
        * (config.decoder_layers * layer + config.vocab_size)
        * np.dtype(dtype).itemsize
    )


def _endless(model: longchar.Model) -> longchar.Model:
    config = model.config.updated({"model": {"eos_id": NEVER}})
    runner = dataclasses.replace(model.runner, config=config.model)
    return dataclasses.replace(model, config=config, runner=runner)
