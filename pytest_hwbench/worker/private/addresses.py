"""The addresses that `--hw-writable` takes, and which writes each one makes real."""

from collections.abc import Sequence
from urllib.parse import urlsplit

HUB_KINDS = ("datasets", "spaces", "kernels", "buckets")
"""What comes before a repository's owner in its address. A model's address has no kind."""

_MLFLOW_SCHEMES = ("azureml", "databricks", "mssql", "mysql", "postgresql")
_SCHEMES = ("s3", "hf", "http", "https", *_MLFLOW_SCHEMES)
_DEFAULT_PORTS = {"http": 80, "https": 443}
_OTHER_NAMES = {"hf.co": "huggingface.co", "wandb.ai": "api.wandb.ai"}
_HUB = "https://huggingface.co/"


def normalize(address: str) -> str:
    """Return the one spelling of an address, with no password and no query.

    Raises ValueError if its host or port can't be read.
    """
    scheme, _, rest = address.partition("://")
    # A database's driver, as in postgresql+psycopg2, doesn't change which server is meant.
    scheme = scheme.lower().partition("+")[0]
    if scheme in ("s3", "s3a"):
        # Not parsed as a URL, since a key may hold `?` and `#`.
        authority, _, key = rest.partition("/")
        bucket = authority.rpartition("@")[2]
        return f"s3://{bucket}/{key}".rstrip("/")
    if scheme == "hf":
        return "hf://" + rest.removeprefix("models/").rstrip("/")

    parts = urlsplit(f"{scheme}://{rest}")
    host = parts.hostname or ""
    host = _OTHER_NAMES.get(host, host)
    if ":" in host:
        host = f"[{host}]"
    if parts.port not in (None, _DEFAULT_PORTS.get(scheme)):
        host = f"{host}:{parts.port}"
    url = f"{scheme}://{host}{parts.path.rstrip('/')}"
    if url.startswith(_HUB):
        return normalize("hf://" + url.removeprefix(_HUB))
    return url


def check_address(text: str) -> str:
    """Return an address as it was given, or raise ValueError if it could allow no write."""
    # The messages don't repeat the text, which may hold a password.
    scheme, separator, _ = text.partition("://")
    if not separator:
        raise ValueError("an address starts with s3://, hf://, http:// or https://")
    try:
        address = normalize(text)
    except ValueError:
        raise ValueError(f"the host or port of the {scheme}:// address can't be read") from None

    scheme, _, rest = address.partition("://")
    names = rest.split("/")
    if not names[0]:
        raise ValueError("an address needs a bucket, an owner or a server after ://")
    if scheme not in _SCHEMES:
        raise ValueError(
            f"{scheme}:// is not an address that hwbench can make writable. Give a path, "
            "s3://bucket/prefix, hf://owner/repo or the URL of a tracker's server"
        )
    if scheme != "hf":
        return text

    if names[0] in HUB_KINDS:
        del names[0]
    if len(names) not in (1, 2) or "@" in rest:
        raise ValueError(
            "a repository on the Hugging Face Hub is writable whole or not at all. Give "
            "hf://owner/repo or hf://datasets/owner/repo, with no file or revision"
        )
    return text


def is_allowed(address: str, allowed: Sequence[str]) -> bool:
    """Return whether an address is one of those allowed, or lies under one."""
    try:
        address = normalize(address)
    except ValueError:
        return False
    # Some servers resolve `..`, which would lead out of the allowed prefix.
    if ".." in address.split("/"):
        return False
    return any(f"{address}/".startswith(f"{normalize(prefix)}/") for prefix in allowed)
