"""Small models of transformers with random weights, behind real tokenizers. It needs `peers`."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ROBERTA = "FacebookAI/roberta-base"
T5_SMALL = "google-t5/t5-small"
TEXTS = ["Åsa Berg reads a long text, slowly.", "A short one", "The window of the café is (shut)."]

_ENCODER = {"hidden_size": 24, "num_attention_heads": 3, "intermediate_size": 32}
_ENCODER |= {"num_hidden_layers": 2, "max_position_embeddings": 514}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 2, "num_layers": 2}
_T5 |= {"num_decoder_layers": 1, "decoder_start_token_id": 0, "vocab_size": 32128}
_BART = {"d_model": 24, "vocab_size": 50265} | {
    f"{stack}_{key}": value
    for stack in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 3, "ffn_dim": 32}.items()
}
# The source of each family's tokenizer, and its settings.
FAMILIES = {
    "Bert": (MINILM, _ENCODER),
    "Roberta": (ROBERTA, _ENCODER | {"vocab_size": 50265}),
    "Longformer": (ROBERTA, _ENCODER | {"vocab_size": 50265, "attention_window": [4, 8]}),
    "XLMRoberta": ("FacebookAI/xlm-roberta-base", _ENCODER | {"vocab_size": 250002}),
    "Bart": (ROBERTA, _BART | {"max_position_embeddings": 512}),
    "LED": (ROBERTA, _BART | {"attention_window": 4, "max_encoder_position_embeddings": 512}),
    "T5": (T5_SMALL, _T5),
    "MT5": (T5_SMALL, _T5),
}


def saved(folder, family, head, **changes):
    """The model and its tokenizer. Biases and norms start out trivial, and would hide mistakes."""
    torch.manual_seed(0)
    source, sizes = FAMILIES[family]
    config = getattr(transformers, f"{family}Config")(**sizes | changes)
    model = getattr(transformers, family + head)(config).eval().requires_grad_(False)
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor) * (0.02 if "norm" in name.lower() else 0.2))
    model.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def tensors_of(tokenizer, *texts):
    return tokenizer(*texts, padding=True, return_tensors="pt")


def decoded(tokenizer, ids):
    return tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
