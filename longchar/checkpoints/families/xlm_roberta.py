"""XLM-R: RoBERTa with SentencePiece's subwords."""

from pathlib import Path

from longchar.checkpoints import tokenizer_files
from longchar.checkpoints.families.bert import classes_of
from longchar.checkpoints.families.roberta import Roberta
from longchar.data.tokenizer import Tokenizer


class XLMRoberta(Roberta):
    classes, subwords = classes_of("XLMRoberta"), "Unigram"

    def tokenizer(self, folder: Path) -> Tokenizer:
        return tokenizer_files.read(folder, tokenizer_files.XLM_PIECES).ignoring_extra_spaces()
