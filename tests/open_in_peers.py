"""Opens folders in transformers and PEFT, as their users would, and stores what they compute.

`test_peers.py` runs it with the Python of `.venv-peers`, on a JSON file that lists the folders.
"""

import json
import sys
import warnings
from pathlib import Path

import peft
import torch
import transformers
from PIL import Image


def opened(kind, folder, **options):
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    return model.eval(), [key for key in report["missing_keys"] if "num_batches_tracked" not in key]


def language_model(folder, tokens, base=None):
    auto = transformers.AutoModelForCausalLM
    multimodal = "qwen3_5", "qwen3_5_moe", "mistral3", "idefics3", "qwen3_vl", "qwen3_vl_moe"
    if transformers.AutoConfig.from_pretrained(base or folder).model_type in multimodal:
        auto = transformers.AutoModelForImageTextToText
    model, missing = opened(auto, base or folder, dtype=torch.float32, attn_implementation="eager")
    if base:
        with warnings.catch_warnings(record=True) as caught:
            model = peft.PeftModel.from_pretrained(model, folder).eval()
        missing = [str(each.message) for each in caught if "missing" in str(each.message)]
    result = {"logits": model(torch.tensor(tokens)).logits.tolist(), "missing": missing}
    if Path(folder, "tokenizer_config.json").exists():
        result["ids"] = transformers.AutoTokenizer.from_pretrained(folder)("ab ba").input_ids
    if Path(folder, "generation_config.json").exists():
        result["temperature"] = transformers.GenerationConfig.from_pretrained(folder).temperature
    return result


def chat_with_pictures(folder, messages):
    """Scores a chat whose pictures are `data:` URLs, with the folder's own processor."""
    model, missing = opened(transformers.AutoModelForImageTextToText, folder, dtype=torch.float32)
    inputs = transformers.AutoProcessor.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    logprobs = (
        model(**inputs).logits[0, :-1].log_softmax(1).gather(1, inputs.input_ids[0, 1:, None])
    )
    return {"logprobs": logprobs[:, 0].tolist(), "missing": missing}


def classifier(folder, image):
    model, missing = opened(transformers.AutoModelForImageClassification, folder)
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(Image.open(image))
    pixels = torch.as_tensor(inputs.pixel_values[0])[None]
    return {"logits": model(pixels).logits.tolist(), "missing": missing}


def result_of(job):
    try:
        with torch.no_grad():
            if "messages" in job:
                return chat_with_pictures(**job)
            return (classifier if "image" in job else language_model)(**job)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps({name: result_of(job) for name, job in jobs.items()}))
