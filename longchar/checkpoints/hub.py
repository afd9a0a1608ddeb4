"""Fetches a model from the Hugging Face hub, in a format that is only arrays."""

import re
from pathlib import Path

from longchar.atomic import write_atomically
from longchar.cache import cache_folder
from longchar.checkpoints.weight_files import FLAX_FILE, weight_files
from longchar.errors import UserError

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")
_FILES = [
    *("config.json", "generation_config.json", "model*.safetensors", "*.safetensors.index.json"),
    *("tokenizer*.json", "added_tokens.json", "vocab.*", "merges.txt", "*piece*.model"),
    *("modules.json", "sentence_bert_config.json", "*Pooling/config.json"),
]
# The hub's own account, which offers a converted copy of pickled weights as a pull request.
_CONVERTER = "SFconvertbot"


def download(source: str) -> Path:
    """The cached folder of `owner/name` or `owner/name@revision`."""
    match = _HUB_ID.fullmatch(source)
    # A slip such as "runs/tpyo" is a local path, and is not sent to the hub.
    if not match or Path(source).parent.exists():
        raise UserError(f"there is no model folder at {source!r} (a hub id is owner/name)")
    name, revision = match.groups()
    try:
        folder = _snapshot(name, revision, _FILES)
        if weight_files(folder) or revision:
            return folder if weight_files(folder) else _snapshot(name, revision, [FLAX_FILE])
        if converted := _cached_conversion(folder):
            return converted
        if weight_files(_snapshot(name, None, [FLAX_FILE])) or not (ref := _conversion(name)):
            return folder
        converted = _snapshot(name, ref, _FILES)
        write_atomically(_conversion_note(folder), converted.name)
        return converted
    except Exception as error:  # Its HTTP client has classes of its own, which differ by release.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(f"{source!r} is no folder, and the hub did not give it: {cause}") from None


def _snapshot(name: str, revision: str | None, files: list[str]) -> Path:
    import huggingface_hub

    return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=files))


def _conversion(name: str) -> str | None:
    """The converter's revision that adds one commit to the main branch as it now stands."""
    import huggingface_hub

    api = huggingface_hub.HfApi()
    main = api.list_repo_commits(name)[0].commit_id
    for request in api.get_repo_discussions(
        name, author=_CONVERTER, discussion_type="pull_request"
    ):
        if request.author == _CONVERTER and request.git_reference:
            _, *earlier = api.list_repo_commits(name, revision=request.git_reference)
            if earlier and earlier[0].commit_id == main:
                return request.git_reference
    return None


def _conversion_note(main: Path) -> Path:
    """It names the converted snapshot, which can then be found without the hub."""
    return cache_folder("conversions") / main.name


def _cached_conversion(main: Path) -> Path | None:
    note = _conversion_note(main)
    folder = main.with_name(note.read_text()) if note.exists() else main
    return folder if weight_files(folder) else None
