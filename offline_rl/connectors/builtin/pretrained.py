"""Opens Hugging Face models as encoders, and keeps a copy of each with the runs that use it."""

import contextlib
import dataclasses
import hashlib
import importlib
import json
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offline_rl.core.errors import UserError, import_extra
from offline_rl.data.storage.store import Storage
from offline_rl.seeding import seeded

# From 5.4 to 5.17, the top-level `AutoImageProcessor` demands torchvision, which it does not need.
_PROCESSOR_MODULES = {
    "AutoImageProcessor": "transformers.models.auto.image_processing_auto",
    "AutoTokenizer": "transformers",
}
# How a sentence-transformers model turns its tokens into one vector.
_MODULES, _POOLING = "modules.json", "1_Pooling/config.json"
# Both are keyed by the hash of the weights: loaded encoders, and where runs have saved copies.
_open: dict[str, "Encoder"] = {}
saved_copies: dict[str, tuple[Storage, str]] = {}
_opening = threading.Lock()


@dataclasses.dataclass
class Encoder:
    """A frozen model with its own preprocessing. It runs on a GPU where there is one."""

    model: Any
    # A tokenizer, or an image processor.
    processor: Any
    sentence_files: dict[str, Any]
    # A tokenizer cannot be shared among threads, and torch uses all the cores for one call anyway.
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    @torch.no_grad()
    def of_pictures(self, pictures: list[Any]) -> Tensor:
        """`[N, D]`, for pictures of `[3, H, W]`."""
        with self.lock:
            inputs = self.processor(
                pictures, input_data_format="channels_first", return_tensors="pt"
            )
            run = getattr(self.model, "get_image_features", self.model)
            outputs = run(**inputs.to(self.model.device))
        pooled = outputs.get("pooler_output")
        return (outputs.last_hidden_state[:, 0] if pooled is None else pooled).flatten(1).cpu()

    @torch.no_grad()
    def of_texts(self, texts: list[str]) -> Tensor:
        """`[N, D]`: the mean over each text's tokens, unless the model says otherwise."""
        with self.lock:
            inputs = self.processor(texts, padding=True, truncation=True, return_tensors="pt")
            inputs = inputs.to(self.model.device)
            if hasattr(self.model, "get_text_features"):
                return self.model.get_text_features(**inputs).pooler_output.cpu()
            run = self.model.get_encoder() if self.model.config.is_encoder_decoder else self.model
            tokens = run(**inputs).last_hidden_state.cpu()
        is_real = inputs["attention_mask"][..., None].cpu()
        vectors = (tokens * is_real).sum(1) / is_real.sum(1).clamp(min=1)
        if self.sentence_files.get(_POOLING, {}).get("pooling_mode_cls_token"):
            vectors = tokens[:, 0]
        if any("Normalize" in each["type"] for each in self.sentence_files.get(_MODULES, [])):
            vectors = torch.nn.functional.normalize(vectors)
        return vectors

    def hash(self) -> str:
        digest = hashlib.sha256(type(self.processor).__name__.encode())
        for _, weight in sorted(self.model.named_parameters()):
            digest.update(weight.detach().cpu().contiguous().numpy())
        return digest.hexdigest()[:12]

    def save(self, storage: Storage, path: str) -> None:
        with tempfile.TemporaryDirectory() as folder, _quiet():
            self.model.save_pretrained(folder)
            self.processor.save_pretrained(folder)
            (Path(folder) / _POOLING).parent.mkdir()
            for name, content in self.sentence_files.items():
                (Path(folder) / name).write_text(json.dumps(content))
            files = [file for file in Path(folder).rglob("*") if file.is_file()]
            # The configuration is last, since it shows that the copy is whole.
            for file in sorted(files, key=lambda file: file == Path(folder, "config.json")):
                target = f"{path}/{file.relative_to(folder)}"
                storage.make_folder(target.rpartition("/")[0])
                storage.put(target, file.read_bytes())


def is_saved(storage: Storage, path: str) -> bool:
    return storage.exists(f"{path}/config.json")


def opened(model: str, processor: str, weights: str = "") -> tuple[str, Encoder]:
    """Loads an encoder, and returns its weights' hash and it. `processor` is a transformers class.

    If `weights` gives the hash, a run's saved copy is preferred to the Hub or the user's folder.
    """
    with _opening:
        if weights in _open:
            return weights, _open[weights]
        storage, path = saved_copies.get(weights, (None, ""))
        if storage is not None and is_saved(storage, path):
            with _on_disk(storage, path) as folder:
                encoder = _loaded(folder, processor)
        else:
            encoder = _loaded(model, processor)
        found = encoder.hash()
        if weights not in ("", found):
            raise UserError(
                f"The weights of {model} are not those that this was made with. Restore the run's "
                "`pretrained` folder, or prepare and train again."
            )
        return found, _open.setdefault(found, encoder)


def _loaded(name: str, processor_class: str) -> Encoder:
    transformers = import_extra("transformers", "pretrained")
    try:
        with _quiet(), seeded():
            module = importlib.import_module(_PROCESSOR_MODULES[processor_class])
            processor = getattr(module, processor_class).from_pretrained(
                name, trust_remote_code=False
            )
            model, loading = transformers.AutoModel.from_pretrained(
                name, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
            )
            sentence_files = _sentence_files(transformers, name)
    except Exception as error:
        raise UserError(
            f"Cannot open {name!r}. Expected a model's name on the Hugging Face Hub or its folder, "
            f"which {processor_class} and AutoModel open with no code of its own. transformers "
            f"says: {' '.join(str(error).split())[:400]}"
        ) from error
    # A classifier's checkpoint lacks the pooler, which would be left with random weights.
    if any(key.startswith("pooler.") for key in loading["missing_keys"]):
        model.pooler = None
    if lacking := [key for key in loading["missing_keys"] if not key.startswith("pooler.")]:
        raise UserError(f"{name} has no weights for {min(lacking)}. Choose another model.")
    if getattr(processor, "pad_token", "") is None:
        processor.pad_token = processor.eos_token
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return Encoder(model.eval().to(device), processor, sentence_files)


def _sentence_files(transformers: Any, name: str) -> dict[str, Any]:
    files = {}
    for each in (_MODULES, _POOLING):
        with contextlib.suppress(OSError):
            files[each] = json.loads(Path(transformers.utils.cached_file(name, each)).read_bytes())
    return files


@contextlib.contextmanager
def _on_disk(storage: Storage, path: str) -> Iterator[str]:
    if storage.is_local:
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        storage.request("read", path, lambda: storage.filesystem.get(f"{path}/", folder, True))
        yield folder


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences transformers' progress bars, and its warning about unused classifier weights."""
    logging = import_extra("transformers.utils.logging", "pretrained")
    with contextlib.ExitStack() as restoring:
        restoring.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            restoring.callback(logging.enable_progress_bar)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        yield
