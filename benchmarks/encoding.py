"""`encode`, from text, beside transformers on the same weights."""

import copy
import functools
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers

import longchar
from benchmarks.bounds import matmuls_alone
from benchmarks.machine import PEER_DEVICE, PEER_TYPES, PRECISIONS, eager_and_compiled
from benchmarks.timing import Row, compare
from longchar.data.python_docs import python_docs
from longchar.models.flops import training_flops


def encode() -> Iterator[Row]:
    """Random weights of Longformer-base's shape, with RoBERTa's tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("FacebookAI/roberta-base")
    config = transformers.LongformerConfig(vocab_size=50265, max_position_embeddings=4098)
    peer = transformers.LongformerModel(config, add_pooling_layer=False).eval()
    with tempfile.TemporaryDirectory() as folder:
        peer.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        models = [longchar.load(folder, precision=name) for name in PRECISIONS]
    ids = tokenizer.encode(b" ".join(python_docs())[:40_000].decode(errors="ignore"))

    @torch.inference_mode()
    def run(module: Any, text: str) -> Any:
        inputs = tokenizer([text], return_tensors="pt").input_ids.to(module.device)
        is_global = (inputs == tokenizer.bos_token_id).long()
        return module(inputs, global_attention_mask=is_global).last_hidden_state[0]

    texts = {length: tokenizer.decode(ids[1 : length - 1]) for length in (4096, 700)}
    np.testing.assert_allclose(models[0].encode([texts[700]])[0], run(peer, texts[700]), atol=1e-3)
    for model, dtype in zip(models, PEER_TYPES, strict=False):
        module = copy.deepcopy(peer).to(PEER_DEVICE, getattr(torch, dtype))
        for length, text in texts.items():
            yield from compare(
                f"encode, {dtype}, {length:,} tokens",
                {"longchar": functools.partial(model.encode, [text])},
                eager_and_compiled("transformers", module, functools.partial(run, text=text)),
                matmuls_alone(training_flops(model.config.model, length, 0) / 3, dtype),
            )
