"""Hub models that are wholly in the local cache. Read as folders, they load without a request to the network."""

from dsrlhf.config.hub_commits import is_on_hub, snapshot


def cached_folder(name: str) -> str | None:
    """None for a local path, and unless the cache has the config, the tokenizer and every weight."""
    folder = snapshot(name) if is_on_hub(name) else None
    return str(folder) if folder else None
