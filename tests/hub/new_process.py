"""A user's session for test_pushing.py. It starts without Divid, and with HF_ENDPOINT at the stand-in."""

import json
import sys
from pathlib import Path

from huggingface_hub import constants
from transformers import AutoModelForImageTextToText, AutoProcessor, pipeline

assert constants.ENDPOINT.startswith("http://127.0.0.1:")
seen = {}


def refusal(auto, **options):
    try:
        auto.from_pretrained("my-divid", **options)
    except (ValueError, ImportError) as error:
        return str(error)


seen["untrusted"] = [refusal(AutoModelForImageTextToText), refusal(AutoProcessor)]
sys.modules["divid"] = None
seen["not installed"] = refusal(AutoModelForImageTextToText, trust_remote_code=True)
del sys.modules["divid"]
pipe = pipeline("image-text-to-text", "my-divid", trust_remote_code=True)
seen["trusted"] = [type(pipe.model).__name__, type(pipe.processor).__name__]
pipe.model.save_pretrained("again")

import divid  # noqa: E402

exec(Path("snippet.py").read_text())
pipe.processor.push_to_hub("your-name/my-divid")
loaded = divid.load("someone/base", num_keyframes=3, dtype="float32")
for name in ("me/new", "me/has-a-card"):
    loaded.model.push_to_hub(name, tags=["mine"])
loaded.model.save_pretrained("own", push_to_hub=True, repo_id="me/own")
loaded.model.save_pretrained("plain", push_to_hub=True, repo_id="me/has-a-card")

from peft import LoraConfig, get_peft_model  # noqa: E402

tuned = get_peft_model(loaded.model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
tuned.push_to_hub("me/adapter")
models = {"tuned": loaded} | {name: divid.load(name, dtype="float32") for name in ("me/adapter", "me/new", "me/own")}
models["base"] = divid.load("my-divid", num_keyframes=3, dtype="float32")
seen["answers"] = {name: model.open("clip.mp4").ask("Who?", max_new_tokens=8).text for name, model in models.items()}
Path("seen.json").write_text(json.dumps(seen))
