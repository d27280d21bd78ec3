"""Not every mirror of the hub has SmolLM2 whole. Every other model that a test names must load."""

import functools

import huggingface_hub
import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"


@functools.cache
def _is_served(model):
    try:
        huggingface_hub.snapshot_download(model, allow_patterns="config.json")
    except OSError as error:
        response = getattr(error.__cause__ or error, "response", None)
        if response is None or response.status_code not in (403, 404):
            raise
        return False
    return True


def first_served(*models):
    model = next(filter(_is_served, models), None)
    return model or pytest.skip(f"the hub does not serve {' or '.join(models)}")


def on_a_served_model(code):
    return code.replace(SMOLLM2[0], first_served(*SMOLLM2)) if SMOLLM2[0] in code else code
