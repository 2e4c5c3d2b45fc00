"""From what the user named to a local checkpoint folder or GGUF file, downloading only what is needed."""

import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from blockscale.errors import BlockscaleError
from blockscale.files.safetensors import checkpoint
from blockscale.files.safetensors.checkpoint import CONFIG, INDEX
from blockscale.files.staging.destination import check_space

_REPO = r"\w[\w.-]*/\w[\w.-]*"
HUB_NAME = re.compile(rf"(?:hf://)?(?:(?P<repo>{_REPO})(?:/(?P<file>.+\.gguf))?|(?P<bare>\w[\w.-]*))/?", re.A)
HUB_URL = re.compile(
    rf"(?:https://)?(?:huggingface|hf)\.co/(?P<repo>{_REPO})"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>[^/?]+)(?:/(?P<file>[^?]+\.gguf))?)?/?(?:\?.*)?",
    re.A,
)
FILE_SUFFIXES = (".gguf", ".safetensors", ".json", *checkpoint.PICKLE_SUFFIXES)


def resolve_source(
    source: str | Path, revision: str | None = None, *, check_config: Callable[[Path], object] | None = None
) -> Path:
    """A local path wins over a hub id. A cached copy serves when the hub cannot be reached.

    `check_config` gets a hub checkpoint's folder before the weights are downloaded, and may refuse it.
    """
    text = str(source)
    path = Path(os.path.expanduser(text))  # noqa: PTH111  (Path.expanduser raises on an unknown user)
    if text and os.path.exists(path):  # noqa: PTH110  (Path.exists raises on an overlong name)
        if revision is not None:
            raise BlockscaleError(f"{path} is a local path, which has no revisions; leave out --revision")
        return _local_source(path)
    if url := HUB_URL.fullmatch(text):
        file = url["file"] and unquote(url["file"])
        return _fetch(url["repo"], file, revision or unquote(url["revision"] or "main"), check_config)
    if name := HUB_NAME.fullmatch(text):
        repo = name["repo"] or name["bare"]
        is_local_file = repo.endswith(FILE_SUFFIXES) or (name["file"] and path.parent.is_dir())
        if not is_local_file:
            return _fetch(repo, name["file"], revision or "main", check_config)
    raise BlockscaleError(
        f"{text}: no such file or folder; give a checkpoint folder, a GGUF file, "
        "or a hub id (ORG/REPO or ORG/REPO/FILE.gguf)"
    )


def model_name(path: Path) -> str:
    """In the hub's cache, a model is models--ORG--NAME/snapshots/COMMIT."""
    return path.parents[1].name.rpartition("--")[2] if path.parent.name == "snapshots" else path.name


def _local_source(path: Path) -> Path:
    if path.is_dir():
        return path
    if path.suffix == ".safetensors":
        checkpoint.require_member(path)
        return path.parent
    return path.parent if path.name in (CONFIG, INDEX) else path


def _fetch(repo: str, file: str | None, revision: str, check_config: Callable[[Path], object] | None) -> Path:
    from huggingface_hub import errors  # slow to import

    try:
        snapshot = _Snapshot(repo, revision, anchor=file or CONFIG)
        return snapshot.gguf(file) if file else snapshot.checkpoint(check_config)
    except errors.GatedRepoError as error:
        raise BlockscaleError(
            f"{repo} is gated: accept its terms on its Hugging Face page, "
            "then run `hf auth login` or set HF_TOKEN"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise BlockscaleError(
            f"{repo} is neither a local path nor a repository on the Hugging Face hub; "
            "check the spelling, or run `hf auth login` if it is private"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise BlockscaleError(f"{repo} has no revision {revision}; give a branch, tag or commit") from error
    except (errors.HTTPError, OSError) as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise BlockscaleError(
            f"{repo} is not a local path, has no complete cached copy, and could not be downloaded "
            f"from the Hugging Face hub ({cause}); check the name, the connection and the free disk space"
        ) from error


class _Snapshot:
    """One revision of a repository, in the hub's cache."""

    def __init__(self, repo: str, revision: str, anchor: str) -> None:
        from huggingface_hub import errors, model_info, try_to_load_from_cache

        self.repo = repo
        self.revision = revision
        self.outage: Exception | None = None
        self.sizes: dict[str, int] = {}
        try:
            files = model_info(repo, revision=revision, timeout=30, files_metadata=True).siblings or ()
            self.sizes = {file.rfilename: file.size or 0 for file in files}
            self.names = list(self.sizes)
        except errors.RevisionNotFoundError:
            raise
        except (errors.HTTPError, OSError) as error:
            cached = try_to_load_from_cache(repo, anchor, revision=revision)
            if not isinstance(cached, str):
                raise
            folder = _root(cached, anchor)
            self.names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
            self.outage = error

    def gguf(self, file: str) -> Path:
        if file not in self.names:
            choices = sorted({checkpoint.all_shards(n)[0] for n in self.names if n.endswith(".gguf")})
            raise BlockscaleError(
                f"{self.repo} has no {file}; its GGUF files: {', '.join(choices) or 'none'}"
            )
        shards = checkpoint.all_shards(file)
        return self._download(shards) / shards[0]

    def checkpoint(self, check_config: Callable[[Path], object] | None) -> Path:
        if self.outage and not any(name.endswith(".safetensors") for name in self.names):
            raise self.outage
        checkpoint.require_checkpoint(self.repo, self.names)
        folder = self._download([CONFIG])
        if check_config:
            check_config(folder)
        self._download([name for name in self.names if _is_side_file(name)])
        weight_map = checkpoint.read_index(folder, self.names)
        return self._download(checkpoint.weight_files(self.repo, self.names, weight_map))

    def _download(self, names: list[str]) -> Path:
        """Gives the snapshot's folder."""
        from huggingface_hub import hf_hub_download

        if absent := [name for name in names if name not in self.names]:
            raise self.outage or BlockscaleError(f"{self.repo} is incomplete: it lacks {absent[0]}")
        self._check_room(names)
        for name in names:
            path = hf_hub_download(
                self.repo, name, revision=self.revision, local_files_only=bool(self.outage)
            )
            folder = _root(path, name)
            self.revision = folder.name  # the commit, in case the branch moves meanwhile
        return folder

    def _check_room(self, names: list[str]) -> None:
        from huggingface_hub import constants, try_to_load_from_cache

        wanted = (
            name for name in names if not try_to_load_from_cache(self.repo, name, revision=self.revision)
        )
        needed = sum(self.sizes.get(name, 0) for name in wanted)
        cache = Path(constants.HF_HUB_CACHE).absolute()
        existing = next(folder for folder in (cache, *cache.parents) if folder.exists())
        check_space(existing, needed, f"{self.repo} in {cache}", "point HF_HOME at another disk")


def _root(path: str, name: str) -> Path:
    return Path(path).parents[name.count("/")]


def _is_side_file(name: str) -> bool:
    return any(PurePosixPath("/", name).match(f"/{pattern}") for pattern in checkpoint.SIDE_FILES)
