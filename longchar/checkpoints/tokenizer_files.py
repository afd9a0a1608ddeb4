"""A checkpoint's subwords, from `tokenizer.json` or from the older files of its family."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from longchar.checkpoints.json_file import read_json
from longchar.data.tokenizer import TOKENIZER_FILE, SubwordTokenizer
from longchar.errors import UserError

SETTINGS_FILE = "tokenizer_config.json"
_FAIRSEQ_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]


class OlderFiles(NamedTuple):
    """`build` takes the tokenizer's settings, and then the path of each file."""

    names: tuple[str, ...]
    build: Callable[..., tokenizers.Tokenizer]


def settings_in(folder: Path) -> dict[str, Any]:
    return read_json(folder / SETTINGS_FILE)


def read(folder: Path, older: OlderFiles) -> SubwordTokenizer:
    if (folder / TOKENIZER_FILE).exists():
        return SubwordTokenizer.read(folder)
    names, paths = " and ".join(older.names), [folder / name for name in older.names]
    if not all(path.exists() for path in paths):
        raise UserError(f"{folder} has no {TOKENIZER_FILE}, nor {names} to read")
    settings = settings_in(folder)
    try:
        tokenizer = older.build(settings, *paths)
    except Exception as error:  # The libraries raise the base class.
        raise UserError(f"cannot read {names} in {folder}: {error}") from None
    added = read_json(folder / "added_tokens.json")
    tokenizer.add_tokens(sorted(added, key=added.get))
    return SubwordTokenizer(tokenizer)


def _from_merges(settings: dict[str, Any], vocabulary: Path, merges: Path) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(models.BPE.from_file(str(vocabulary), str(merges)))
    tokenizer.add_special_tokens([*_FAIRSEQ_SPECIALS, "<mask>"])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space")))
    ends: Any = [(token, tokenizer.token_to_id(token)) for token in ("</s>", "<s>")]
    tokenizer.post_processor = processors.RobertaProcessing(*ends)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _from_word_pieces(settings: dict[str, Any], vocabulary: Path) -> tokenizers.Tokenizer:
    built = tokenizers.BertWordPieceTokenizer(
        models.WordPiece.read_file(str(vocabulary)),
        lowercase=settings.get("do_lower_case", True),
        strip_accents=settings.get("strip_accents"),
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
    )
    return tokenizers.Tokenizer.from_str(built.to_str())


def _from_t5_pieces(settings: dict[str, Any], path: Path) -> tokenizers.Tokenizer:
    pieces, normalizer = _read_sentencepiece(path)
    # mT5 has its sentinels among the pieces.
    count = 0 if any("<extra_id_0>" in piece for piece, _ in pieces) else 100
    sentinels = [f"<extra_id_{n}>" for n in reversed(range(settings.get("extra_ids", count)))]
    pieces += [(sentinel, 0.0) for sentinel in sentinels]
    return _unigram(
        pieces, normalizer, ["<pad>", "</s>", "<unk>", *sentinels], "$A </s>", "$B </s>"
    )


def _from_xlm_pieces(settings: dict[str, Any], path: Path) -> tokenizers.Tokenizer:
    pieces, normalizer = _read_sentencepiece(path)
    pieces = [*((token, 0.0) for token in _FAIRSEQ_SPECIALS), *pieces[3:], ("<mask>", 0.0)]
    specials = [*_FAIRSEQ_SPECIALS, "<mask>"]
    return _unigram(pieces, normalizer, specials, "<s> $A </s>", "</s> $B </s>")


def _read_sentencepiece(path: Path) -> tuple[list[tuple[str, float]], Any]:
    from sentencepiece import sentencepiece_model_pb2

    proto: Any = sentencepiece_model_pb2
    model = proto.ModelProto.FromString(path.read_bytes())
    if model.trainer_spec.model_type != proto.TrainerSpec.UNIGRAM:
        raise ValueError("only SentencePiece's unigram models are supported")
    table = model.normalizer_spec.precompiled_charsmap
    normalizer = normalizers.Precompiled(table) if table else None
    return [(piece.piece, piece.score) for piece in model.pieces], normalizer


def _unigram(
    pieces: list[tuple[str, float]], normalizer: Any, specials: list[str], first: str, second: str
) -> tokenizers.Tokenizer:
    """As transformers converts it, which leaves out SentencePiece's fallback to bytes."""
    ids = {piece: number for number, (piece, _) in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.Unigram(pieces, ids["<unk>"]))
    tokenizer.add_special_tokens(specials)
    tokenizer.normalizer, tokenizer.decoder = normalizer, decoders.Metaspace()
    marks = [(token, ids[token]) for token in ("<s>", "</s>") if token in specials]
    tokenizer.post_processor = processors.TemplateProcessing(first, f"{first} {second}", marks)
    return tokenizer


MERGES = OlderFiles(("vocab.json", "merges.txt"), _from_merges)
WORD_PIECES = OlderFiles(("vocab.txt",), _from_word_pieces)
T5_PIECES = OlderFiles(("spiece.model",), _from_t5_pieces)
XLM_PIECES = OlderFiles(("sentencepiece.bpe.model",), _from_xlm_pieces)
