"""A task's head as transformers describes it in `config.json`, and as longchar does."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

log = logging.getLogger(__name__)

_BIO = re.compile(r"([BI])-(.+)")
_OTHER_SCHEME = re.compile(r"[ESLU]-.+")


class TaskHead(NamedTuple):
    """Keys of the model and of the data; and for tags, their output for each of ours, or -1."""

    model: dict[str, Any]
    data: dict[str, Any]
    order: tuple[int, ...] = ()


def task_head(source: str, settings: Mapping[str, Any]) -> TaskHead | None:
    kind = architecture_of(settings).rpartition("For")[2]
    by_number = settings.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}
    names = [str(by_number[number]) for number in sorted(by_number, key=int)]
    if kind == "QuestionAnswering":
        return TaskHead({"head": "span", "head_outputs": 2}, {"target": "answer"})
    if kind == "SequenceClassification" and (data := _of_whole_texts(settings, names)):
        model = {"head": "first", "pooler": True, "head_outputs": len(names)}
        return TaskHead(model, data | {"optional_pair": True})
    if kind == "TokenClassification" and not any(map(_OTHER_SCHEME.fullmatch, names)):
        return _of_tags(names)
    warn_of_head(source, settings)
    return None


def architecture_of(settings: Mapping[str, Any]) -> str:
    return str((settings.get("architectures") or [""])[0])


def warn_of_head(source: str, settings: Mapping[str, Any]) -> None:
    if (name := architecture_of(settings)).endswith(("Classification", "Answering", "Choice")):
        log.warning(
            "%s has a layout of %s's head that is not supported; it is left out", source, name
        )


def _of_whole_texts(settings: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    problem = settings.get("problem_type")
    if len(names) == 1 and problem != "multi_label_classification":
        return {"target": "number", "label_range": (-1.0, 1.0)}
    if problem == "regression":
        return {}
    target = "labels" if problem == "multi_label_classification" else "class"
    return {"target": target, "labels": tuple(names)}


def _of_tags(names: Sequence[str]) -> TaskHead:
    """A bare tag, such as a part of speech, begins a span at every id."""
    tags = [match.groups() if (match := _BIO.fullmatch(name)) else ("B", name) for name in names]
    kinds = tuple(dict.fromkeys(kind for _, kind in tags if kind != "O"))
    ours = [("B", "O"), *((place, kind) for kind in kinds for place in "BI")]
    order = tuple(tags.index(tag) if tag in tags else -1 for tag in ours)
    model = {"head": "tokens", "head_outputs": len(order)}
    return TaskHead(model, {"target": "tags", "labels": kinds}, order)
