"""The oldest transformers that these functions work with."""

OLDEST = (5, 0)


def check_transformers() -> None:
    import transformers

    if tuple(map(int, transformers.__version__.split(".")[:2])) < OLDEST:
        oldest = "{}.{}".format(*OLDEST)
        raise ImportError(
            f"torch_bridge.hf needs transformers {oldest} or later, and this is "
            f"{transformers.__version__}; pip install 'transformers>={oldest}'"
        )
