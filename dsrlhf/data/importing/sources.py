"""What an input stands for: local files, folders and globs, fsspec URLs, and data sets on the Hugging Face hub."""

import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any, Literal
from urllib.parse import urlsplit

import fsspec

from dsrlhf.config import shipped
from dsrlhf.data.fingerprint import contents_digest, sample_digest, stream_digest
from dsrlhf.data.tables import format_of
from dsrlhf.errors import InputError, first_line, raised_by
from dsrlhf.redaction import HIDDEN, logins_in, redact_address, remember

Source = Path | str  # a local file; or a URL, or the name of a data set that `datasets` loads

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.A)
_DATA_SET = re.compile(r"(?P<name>.+?)(?:(?::(?P<config>[\w.-]+))?:(?P<split>[\w.]+(?:\[[^]]*\])?))?", re.A | re.S)

REJECTS_ENDING = ".rejects.jsonl"
Split = Literal["train", "validation", "test"]
Say = Callable[[str], None]

_BY_PREFERENCE = (("parquet",), ("json", "csv", "tsv"), ("arrow",), ("sheet",))  # among the files of a folder
# Our rejects files, hidden files, Excel's lock files, and the metadata and caches of `datasets`.
_NOT_DATA = re.compile(
    r"\.rejects\.jsonl$|(^|/)(\.|~\$|__MACOSX/|(dataset_infos?|dataset_dict|state)\.json$|cache-[^/]*\.arrow$)"
)

_SPLIT_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "dev", "devset"), "validation"),
    **dict.fromkeys(("test", "testing", "testset", "eval", "evaluation", "holdout", "heldout"), "test"),
}
_MAX_LISTED = 6  # file names listed in one message


def is_url(source: Source) -> bool:
    return isinstance(source, str) and "://" in source


def shown(source: Source) -> str:
    """Its name for messages, without a URL's password or query."""
    return redact_address(str(source)).replace(f"{HIDDEN}@", "").removesuffix(f"?{HIDDEN}")


def find_sources(patterns: Sequence[str], key: str, split: Split | None = None, say: Say | None = None) -> list[Source]:
    """Of a folder or a glob that holds several splits, the files that suit `split`. `say` is told which."""
    found: list[Source] = []
    for pattern in patterns:
        if is_url(pattern) and HIDDEN in pattern:
            raise InputError(f"{key}={pattern} was stored without its secret part. Give the whole address again.")
        if is_url(pattern):
            found += _remote_files(pattern, key, split, say)
        elif _is_data_set(pattern):
            found.append(pattern)
        else:
            found += find_files([pattern], key, split, say)
    return found


def _is_data_set(pattern: str) -> bool:
    """A hub data set's name, or a folder with a split."""
    parts = _DATA_SET.fullmatch(pattern)
    if not parts or pattern.startswith(shipped.DATA_PREFIX) or os.path.exists(pattern):  # noqa: PTH110 (never raises)
        return False
    name = parts["name"]
    if parts["split"] and not format_of(pattern):
        return Path(name).is_dir() or bool(_HUB_NAME.fullmatch(name) and not format_of(name))
    return bool(_HUB_NAME.fullmatch(pattern)) and not (format_of(pattern) or Path(pattern).parent.exists())


@contextmanager
def _file_system(url: str) -> Iterator[tuple[Any, str]]:
    """Yields the URL's file system and its path there. Any error inside the block becomes an InputError."""
    remember([url, fsspec.config.conf])
    if any(re.search(r"[/?#\[\]]|::", login) for login in logins_in(url)):
        # fsspec would take the user's name for the host, and quote a piece of the password.
        raise InputError(
            f"The password of {shown(url)} has a character that an address cannot hold there. Give it in the "
            "environment, as FSSPEC_FTP_PASSWORD does for ftp://. If the @ is part of a web path, write it as %40."
        )
    try:
        yield fsspec.url_to_fs(url)
    except InputError:
        raise
    except FileNotFoundError as error:
        cause = f" ({first_line(error.__cause__)})" if error.__cause__ else ""
        raise InputError(f"Found no data file at {shown(url)}{cause}. Check the address.") from None
    except Exception as error:  # each file system has errors of its own
        if raised_by(error, ("dsrlhf", "fsspec")) == "dsrlhf" and not isinstance(error, OSError):
            raise
        raise InputError(f"Cannot read {shown(url)}: {first_line(error)}") from None


def _remote_files(url: str, key: str, split: Split | None, say: Say | None) -> list[Source]:
    with _file_system(url) as (system, path):
        web = path.startswith(("http://", "https://"))  # over HTTP, fsspec takes any page for a folder
        if "*" in path or (not web and re.search(r"[?\[]", path) and not system.exists(path)):
            files = (name for name in system.glob(path) if not name.endswith("/"))
            paths = sorted(name for name in files if not is_bookkeeping(PurePosixPath(name).name))
        elif not web and system.isdir(path):
            folder = path.rstrip("/")
            names = data_files_among(PurePosixPath(name).name for name in system.ls(path, False))
            names = names or data_files_among(name.removeprefix(f"{folder}/") for name in system.find(path))
            paths = [f"{folder}/{name}" for name in names]
        else:
            system.info(path)
            return [url]
    if not paths:
        raise InputError(f"{key}: found no data file at {shown(url)}. Check the address.")
    paths = of_split(paths, shown(url), key, split, say)
    return [_sibling(url, f"/{name.lstrip('/')}" if path.startswith("/") else name) for name in paths]


def _sibling(url: str, path: str) -> str:
    """The address of another path in the same file system, behind the same caches and inside the same archive."""
    links = url.split("::")
    at = next(index for index, link in enumerate(links) if "://" in link)
    address = urlsplit(links[at])
    # Some file systems keep the host and the login out of their paths.
    host = address.netloc if path.startswith("/") else ""
    links[at] = path if "://" in path else f"{address.scheme}://{host}{path}"
    return "::".join(links)


@contextmanager
def local_copy(source: Source) -> Iterator[Path]:
    """A remote file is fetched once, as readers seek in it or pass over it more than once."""
    if isinstance(source, Path):
        yield source
        return
    with TemporaryDirectory(prefix="dsrlhf-") as scratch:
        with _file_system(source) as (system, path):
            copy = Path(scratch, PurePosixPath(urlsplit(path).path if "://" in path else path).name or "data")
            system.get_file(path, str(copy))
        yield copy


def sources_fingerprint(sources: Sequence[Source]) -> str:
    """SAMPLE/CONTENTS: digests of a sample of each source, and digests of all their bytes."""
    files = [source for source in sources if isinstance(source, Path)]
    others = [_remote_digests(one) if is_url(one) else _hub_digests(one) for one in sources if isinstance(one, str)]
    sample = "+".join([sample_digest(files), *(sampled for sampled, _ in others)])
    contents = "+".join([contents_digest(files), *(whole for _, whole in others)])
    return f"{sample}/{contents}"


def _remote_digests(url: str) -> tuple[str, str]:
    """An object store keeps a digest of each file. Elsewhere all of it is fetched."""
    with _file_system(url) as (system, path), system.open(path, "rb", block_size=2**20) as stream:
        size = stream.size if hasattr(stream, "size") else system.size(path)  # a cache gives a plain file
        start = stream.read(2**20)
        details = {} if path.startswith(("http://", "https://")) else system.info(path)
        checksum = next((details[name] for name in ("ETag", "md5Hash", "crc32c", "blob_id") if details.get(name)), None)
        sampled = hashlib.sha256(f"{size}".encode() + start).hexdigest()[:16]
        return sampled, hashlib.sha256(str(checksum or stream_digest(stream)).encode()).hexdigest()[:16]


def _hub_digests(name: str) -> tuple[str, str]:
    return name, contents_digest(Path(file["filename"]) for file in hub_data_set(name).cache_files)


def hub_data_set(source: str) -> Any:
    """Loads NAME, NAME:SPLIT or NAME:CONFIG:SPLIT, from the hub or a folder. `datasets` runs no code from it."""
    import datasets

    parts = _DATA_SET.fullmatch(source)
    assert parts
    name, config, split = parts["name"], parts["config"], parts["split"] or "train"
    is_saved = any(Path(name, file).exists() for file in ("dataset_dict.json", "state.json"))
    try:
        if not is_saved:
            return datasets.load_dataset(name, config, split=split)
        saved = datasets.load_from_disk(name)
        splits = saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}
        if config or split not in splits:
            raise ValueError(f"It was saved with the splits {', '.join(map(str, splits))}, and without configs.")
        return splits[split]
    except Exception as error:  # of the hub's client, its network library or a file's parser
        failure = f"There is no file {source} in {Path.cwd()}, and it does not load as a hub data set"
        raise InputError(
            f"{f'{source} does not load as a data set' if Path(name).is_dir() else failure}: "
            f"{' '.join(str(error).split())[:400]} Write one as NAME, NAME:SPLIT or NAME:CONFIG:SPLIT."
        ) from None


def is_bookkeeping(name: str) -> bool:
    """`name` is relative to the folder that was asked for."""
    return bool(_NOT_DATA.search(name))


def data_files_among(names: Iterable[str]) -> list[str]:
    """A folder's files of the most preferred format that it has. A .txt is more often a licence than data."""
    candidates = sorted(name for name in names if not is_bookkeeping(name) and not name.endswith(".txt"))
    for formats in _BY_PREFERENCE:
        if found := [name for name in candidates if format_of(name) in formats]:
            return found
    return []


def find_files(patterns: Sequence[str], key: str, split: Split | None = None, say: Say | None = None) -> list[Path]:
    """The files, in a fixed order. Where a folder or a glob holds several splits, only those that suit `split`."""
    files: list[Path] = []
    for pattern in patterns:
        pattern = shipped.resolved(pattern)
        path = Path(os.path.expanduser(pattern))  # noqa: PTH111 (Path's own raises for an unknown user)
        if path.exists() and not path.is_dir():
            files.append(path)
            continue
        found = _in_folder(path) if path.is_dir() else _matching(path)
        if not found:
            hint = "Write several files as [a,b]." if "," in pattern else f"The current folder is {Path.cwd()}."
            raise InputError(f"{key}: found no Parquet file or other data at {pattern}. {hint}")
        files += map(Path, of_split(list(map(str, found)), pattern, key, split, say))
    return files


def _in_folder(folder: Path) -> list[Path]:
    """Its own data files or, if it has none, those of its subfolders."""
    for pattern in ("*", "**/*"):
        names = (file.relative_to(folder).as_posix() for file in folder.glob(pattern) if file.is_file())
        if found := data_files_among(names):
            return [folder / name for name in found]
    return []


def _matching(pattern: Path) -> list[Path]:
    matches = map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    return sorted(file for file in matches if file.is_file() and not is_bookkeeping(file.name))


def of_split(paths: list[str], pattern: str, key: str, split: Split | None, say: Say | None) -> list[str]:
    """Selects, among the `paths` that `pattern` matched, those of `split`. `say` is told which."""
    folder = os.path.commonpath([PurePosixPath(path).parent for path in paths])
    names = {path: os.path.relpath(path, folder or ".") for path in paths}
    taken = paths
    for wanted in _splits_for(split):
        if fitting := [path for path in paths if _split_of(names[path]) in wanted]:
            taken = fitting
            break
    else:
        if key == "data.train_files" and not _split_of(PurePosixPath(pattern).name):
            raise InputError(
                f"{key}: {pattern} holds only test or validation files: {_listed(list(names.values()))}. "
                "To train on them, name them."
            )
    left = [names[path] for path in sorted(set(paths) - set(taken))]
    if say:
        others = f" Left out, as another split: {_listed(left)}. To use those too, name them." if left else ""
        say(f"{key}: took {_listed([names[path] for path in taken])} of {pattern}.{others}")
    return taken


def _splits_for(split: Split | None) -> list[set[Split | None]]:
    """In order of preference. None is a file whose name gives no split."""
    if split is None:
        return []
    if split == "train":
        return [{"train", None}]
    return [{split}, {"test", "validation"}, {None}]


def _split_of(name: str) -> Split | None:
    """The last word decides, as in train-val.parquet."""
    words = re.findall("[a-z]+", name.lower())
    return next((_SPLIT_WORDS[word] for word in reversed(words) if word in _SPLIT_WORDS), None)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(names[:_MAX_LISTED]) + more


def folder_of(source: Source) -> Path | None:
    """From which its rows' relative paths start."""
    if isinstance(source, Path):
        return source.parent
    parts = _DATA_SET.fullmatch(source)
    return Path(parts["name"]) if parts and not is_url(source) and Path(parts["name"]).is_dir() else None
