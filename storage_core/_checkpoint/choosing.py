"""Which of a folder's files is the checkpoint, going by their names alone."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from storage_core._checkpoint import sources
from storage_core._checkpoint.formats import dcp, dcp_safetensors
from storage_core._checkpoint.sources.base import Folder
from storage_core._checkpoint.text import quoted
from storage_core.errors import FileFormatError

# The formats in the order of search, each with its suffixes.
_SUFFIXES = ("safetensors", "bin|pt|pth", "gguf", "ckpt")
# Where several checkpoints share a folder, one of these is meant.
_USUAL = ("model", "pytorch_model", "diffusion_pytorch_model")
# What a training run leaves beside the weights.
_NOT_WEIGHTS = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state)(_\d+)?\.(bin|pth?)"
)
# What is added to a model, and is chosen only if the folder has nothing else.
_ADDITIONS = ("adapter_model", "value_head")
# After any other name, a dot may as well belong to a version, as in style_v1.5.
_VARIANT = re.compile(r"(fp|bf|f|u?int|nf|[it]?q|mxfp|nvfp)\d\w*|\d+bit|(non[_-]?)?ema")
_SHARD_NUMBER = re.compile(r"-(\d+)-of-(\d+)(?=\.|$)")
# The vision part of a GGUF model comes in the same precisions as the model.
_PROJECTOR = re.compile(r"(?is).*mmproj.*\.gguf")
_WEB = re.compile(r"(?i)https?://")
SINGLE = "model.safetensors"
INDEX = f"{SINGLE}.index.json"
# A shard that we wrote has its writer's tag in its name, and counts only if an index lists it.
TAGGED = re.compile(r"model-([0-9a-f]{12})-\d{5,}-of-\d{5,}\.safetensors\Z")
# While a save changes between one file and shards, this key of the index names the file that wins.
SUPERSEDED = "superseded_by"


class Choice(NamedTuple):
    """The file to read first.

    Attributes:
        rival: What the user may have meant, if the first is an index that lacks it.
        ranks: All the files of a distributed checkpoint that has no index.
    """

    name: str
    rival: str | None = None
    ranks: tuple[str, ...] = ()


class _Candidate(NamedTuple):
    """A file whose `label`, such as "model.fp16", lacks the suffixes and the shard's number."""

    name: str
    label: str
    is_index: bool
    shard: int | None


def find(
    folder: Folder, path: Any, variant: str | None, options: Mapping[str, Any] | None
) -> tuple[Folder, Choice]:
    """Choose in `folder`, which is at `path`, or else in a subfolder named as the variant is."""
    names = folder.names()
    if variant is None or _offers(names, variant):
        return folder, choose(names, variant)
    for name in sorted(names):
        if name.lower() == variant.lower():
            text = os.fsdecode(path)
            base, mark, query = text.partition("?") if _WEB.search(text) else (text, "", "")
            inner, file = sources.locate(f"{base.rstrip('/')}/{name}/{mark}{query}", options)
            if file is None:
                names = inner.names()
                return inner, choose(names, variant if _offers(names, variant) else None)
    return folder, choose(names, variant)


def _offers(names: list[str], variant: str) -> bool:
    return any(is_variant(name, variant) and not _PROJECTOR.fullmatch(name) for name in names)


def choose(names: list[str], variant: str | None) -> Choice:
    if variant is None and (distributed := _distributed(names)):
        return distributed
    names = sorted(name for name in names if not name.startswith("."))
    if unlisted := list(filter(TAGGED.match, names)):
        names = [name for name in names if not TAGGED.match(name)]
    models = [name for name in names if not _PROJECTOR.fullmatch(name)]
    by_format = [[c for name in models if (c := _candidate(name, s))] for s in _SUFFIXES]
    wanted = [[c for c in cs if variant is None or _has_variant(c, variant)] for cs in by_format]
    if any(wanted):
        found = min(filter(None, wanted), key=lambda found: min(map(_rank, found)))
        is_plain = variant is None and found is wanted[0]
        return (_plain_safetensors(names) if is_plain else None) or _best(found, variant)
    if others := [candidate.name for found in by_format for candidate in found]:
        raise FileFormatError(
            f"the folder has no variant {quoted(variant)}, only {quoted(others)}."
        )
    if unlisted:
        raise FileFormatError(
            f"the folder holds {quoted(unlisted)}, but their save was never committed, or their "
            f"{INDEX} is missing."
        )
    raise FileFormatError(
        f"the folder holds no safetensors, torch or GGUF checkpoint, only {quoted(names)}."
    )


def is_variant(name: str, variant: str) -> bool:
    found = [_candidate(name, suffixes) for suffixes in _SUFFIXES]
    return any(candidate and _has_variant(candidate, variant) for candidate in found)


def index_of(name: str) -> str | None:
    """Return the usual name of the index that lists a file, if that is a numbered shard."""
    if TAGGED.match(name):
        return INDEX
    whole, count = _SHARD_NUMBER.subn("", name)
    return f"{whole}.index.json" if count else None


def _distributed(names: list[str]) -> Choice | None:
    """Choose what many ranks wrote, unless it has been joined into a model beside it."""
    found = (_candidate(name, suffixes) for name in names for suffixes in _SUFFIXES)
    if any(candidate and _rank(candidate) == 0 for candidate in found):
        return None
    if any(name.endswith(".distcp") for name in names):
        if dcp.INDEX not in names:
            raise FileFormatError(
                f"the folder holds a torch.distributed.checkpoint without its {dcp.INDEX}. "
                "Its save never finished, or a copy left that hidden file out."
            )
        return Choice(dcp.INDEX)
    ranks = tuple(sorted(filter(dcp_safetensors.NAME.fullmatch, names)))
    return Choice(ranks[0], ranks=ranks) if ranks else None


def _rank(candidate: _Candidate) -> int:
    """Say how far a name is from that of a model. Only between equals does the format decide."""
    stem, _, variant = candidate.label.partition(".")
    if candidate.name.lower().endswith(".ckpt"):  # A trainer's state, which weights are made from.
        return 3
    if stem in _USUAL:
        return 1 if variant else 0
    return 4 if stem in _ADDITIONS else 2


def _is_variant_of_any(label: str, labels: set[str]) -> bool:
    plain, _, variant = label.rpartition(".")
    return plain in labels and (plain in _USUAL or bool(_VARIANT.fullmatch(variant)))


def _plain_safetensors(names: list[str]) -> Choice | None:
    """Choose the only index or else the only file. Of several, `model` is the one."""
    rival = SINGLE if SINGLE in names else None
    for suffix in (".safetensors.index.json", ".safetensors"):
        found = [name for name in names if name.lower().endswith(suffix)]
        found = [name for name in found if name.lower() == f"model{suffix}"] or found
        if found:
            candidate = _candidate(found[0], _SUFFIXES[0])
            if len(found) > 1 or candidate is None or candidate.shard is not None:
                return None
            is_variant_of_rival = rival and candidate.label.startswith("model.")
            return None if is_variant_of_rival else Choice(found[0], rival)
    return None


def _candidate(name: str, suffixes: str) -> _Candidate | None:
    # The variant of an index stands before its suffix, after it, or after "index".
    index = r"(?P<early>\.[^.]+)?(?P<index>\.index)(?P<late>\.[^.]+)?\.json"
    parts = re.fullmatch(rf"(?P<stem>.+)\.(?:{suffixes})(?:{index})?", name.lower(), re.DOTALL)
    if parts is None or _NOT_WEIGHTS.fullmatch(name):
        return None
    label = parts["stem"] + (parts["early"] or parts["late"] or "")
    number = None if parts["index"] else _SHARD_NUMBER.search(label)
    shard = int(number[1]) if number and int(number[2]) != 1 else None
    return _Candidate(name, _SHARD_NUMBER.sub("", label), bool(parts["index"]), shard)


def _has_variant(candidate: _Candidate, variant: str) -> bool:
    # GGUF files are named like model-Q4_K_M.gguf as often as model.Q4_K_M.gguf.
    marks = ".-" if candidate.name.lower().endswith(".gguf") else "."
    return any(candidate.label.endswith(mark + variant.lower()) for mark in marks)


def _best(found: list[_Candidate], variant: str | None) -> Choice:
    labels = {candidate.label for candidate in found}
    if variant is None:
        labels -= {label for label in labels if _is_variant_of_any(label, labels)}
    for usual in _USUAL:
        if preferred := {label for label in labels if label.partition(".")[0] == usual}:
            labels = preferred
            break
    found = [candidate for candidate in found if candidate.label in labels]
    indexes = [candidate.name for candidate in found if candidate.is_index]
    whole = [c.name for c in found if not c.is_index and c.shard is None]
    # GGUF's splits need no index: the first leads to the others.
    splits = [c.name for c in found if c.shard is not None and c.name.lower().endswith(".gguf")]
    best = indexes or whole or splits[:1]
    if not best:
        raise FileFormatError(
            f"the folder holds the shards {quoted([c.name for c in found])}, but their index is "
            "missing. Download it, or name one shard to load that alone."
        )
    if len(labels) > 1 or len(best) > 1:
        listed = [c.name for c in found if c.shard in (None, 1)]
        raise FileFormatError(
            f"the folder holds several checkpoints: {quoted(listed)}. "
            "Name the one to load, or its variant."
        )
    return Choice(best[0], whole[0] if indexes and whole else None)
