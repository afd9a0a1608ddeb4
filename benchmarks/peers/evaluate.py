"""As a user of transformers would answer GLUE: `evaluate MODEL DTYPE DEVICE TEXTS.json`.

It reads a list of prompts for each task, and prints the answers.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

BATCH_SIZE = 64


def main(name: str, dtype: str, device: str, path: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=dtype).to(device)
    answers = []
    for texts in json.loads(Path(path).read_text()):
        ids = tokenizer(texts, truncation=True, max_length=512).input_ids
        order, outputs = sorted(range(len(ids)), key=lambda index: len(ids[index])), []
        for first in range(0, len(order), BATCH_SIZE):
            rows = {"input_ids": [ids[index] for index in order[first : first + BATCH_SIZE]]}
            inputs = tokenizer.pad(rows, return_tensors="pt").to(device)
            with torch.inference_mode():
                written = model.generate(**inputs, max_new_tokens=16)
            outputs += tokenizer.batch_decode(written, skip_special_tokens=True)
        answers.append([output for _, output in sorted(zip(order, outputs, strict=True))])
    print(json.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
