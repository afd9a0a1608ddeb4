"""Compares real checkpoints with transformers: their outputs, entities and summaries.

python -m benchmarks.checkpoints [MODEL ...]
"""

import argparse
from typing import Any

import numpy as np
import torch
import transformers

import longchar
from longchar.experiments.tables import Table

MODELS = (
    *("google-bert/bert-base-multilingual-cased", "FacebookAI/xlm-roberta-base"),
    *("sentence-transformers/all-MiniLM-L6-v2", "dslim/bert-base-NER", "facebook/bart-large-cnn"),
)
TEXTS = [
    "Maria Keller of Siemens flew from Munich to Nairobi, where the United Nations meet on Monday.",
    "Die Straße ist naß, 我们今天在北京, and the café is closed.",
    "The town council voted on Tuesday to close the old bridge for repairs, after engineers found "
    "cracks in two of its piers. The work will take nine months and cost four million pounds. "
    "Buses will be sent through the industrial estate, and a ferry will carry people on foot. "
    "Shop owners on the east bank said that they fear for their trade, and asked for lower rates.",
]


def compared(source: str) -> dict[str, Any]:
    model, tokenizer = longchar.load(source), transformers.AutoTokenizer.from_pretrained(source)
    peer = transformers.AutoModel.from_pretrained(source).eval()
    encoder = peer.encoder if model.config.model.has_decoder else peer
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    expected = encoder(**inputs).last_hidden_state.numpy()
    pairs = zip(model.encode(TEXTS), expected, strict=True)
    error = max(np.abs(ours - theirs[: len(ours)]).max() for ours, theirs in pairs)
    row: dict[str, Any] = {"model": source, "largest difference": f"{error:.1e}"}
    if model.config.model.head == "tokens":
        found = transformers.pipeline("ner", source, aggregation_strategy="simple")(TEXTS)
        keys = {"start": "start", "end": "end", "label": "entity_group"}
        entities = [[{k: span[v] for k, v in keys.items()} for span in own] for own in found]
        row["same entities"] = model.predict(TEXTS) == entities
    if model.config.model.has_decoder:
        del peer, encoder
        writer = transformers.AutoModelForSeq2SeqLM.from_pretrained(source).eval()
        ids = writer.generate(**tokenizer(TEXTS[2:], return_tensors="pt"))
        plain = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        row["same summary"] = model.generate(TEXTS[2:]) == tokenizer.batch_decode(ids, **plain)
    return row


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    with torch.no_grad():
        print(Table([*map(compared, parser.parse_args().models)]).markdown(), end="")


if __name__ == "__main__":
    main()
