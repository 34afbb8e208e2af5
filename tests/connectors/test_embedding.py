import collections
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tiny_models
import torch
import transformers
from helpers import python, train

import offline_rl as orl
from offline_rl.connectors import Decoder, EmbedImage, EmbedText, NormalizeObs
from offline_rl.connectors.builtin import embedding, pretrained

TASKS = ["go left", "drive to the right", "stay"]


@pytest.fixture(autouse=True)
def _nothing_is_open():
    yield
    pretrained._open.clear()
    pretrained.saved_copies.clear()
    embedding._text_vectors.clear()


@pytest.fixture
def text_model(tmp_path):
    return tiny_models.text_model(tmp_path / "text-model")


@pytest.fixture
def image_model(tmp_path):
    return tiny_models.image_model(tmp_path / "image-model")


def told_table():
    rng = np.random.default_rng(0)
    choices = np.repeat(rng.integers(3, size=60), 5)
    return pd.DataFrame({
        "episode_id": np.arange(300) // 5,
        "x": rng.normal(size=300),
        "task": np.take(TASKS, choices),
        "action": choices,
        "reward": rng.normal(size=300),
        "terminated": np.arange(300) % 5 == 4,
    })  # fmt: skip


def told():
    return orl.read(told_table(), columns={"obs": ["x", "task"]})


def seen():
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=400)
    pictures = (rng.integers(0, 99, (400, 20, 24, 3)) + 150 * actions[:, None, None, None]).astype(
        "u1"
    )
    ids, ends = np.arange(400) // 10, np.arange(400) % 10 == 9
    data = orl.from_arrays(pictures, actions, rng.normal(size=400), terminated=ends, episode_id=ids)
    return data, pictures, actions


def count_inputs(monkeypatch, method):
    inputs = []
    usual = getattr(pretrained.Encoder, method)

    def counting(encoder, batch):
        inputs.extend(batch)
        return usual(encoder, batch)

    monkeypatch.setattr(pretrained.Encoder, method, counting)
    return inputs


def test_a_text_is_the_mean_of_its_own_tokens_whatever_its_batch(text_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_model)
    model = transformers.AutoModel.from_pretrained(text_model)
    for text, vector in zip(TASKS, EmbedText(text_model)(TASKS), strict=True):
        alone = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        np.testing.assert_allclose(vector, alone.detach(), atol=1e-5)


def test_a_sentence_model_is_pooled_as_it_says(text_model):
    (text_model / "1_Pooling").mkdir()
    (text_model / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    (text_model / "modules.json").write_text('[{"type": "sentence_transformers.models.Normalize"}]')
    tokens = transformers.AutoTokenizer.from_pretrained(text_model)("stay", return_tensors="pt")
    first = transformers.AutoModel.from_pretrained(text_model)(**tokens).last_hidden_state[0, 0]
    np.testing.assert_allclose(
        EmbedText(text_model)(["stay"])[0], (first / first.norm()).detach(), atol=1e-5
    )


def test_a_picture_gets_the_models_own_preprocessing_and_no_random_pooler(image_model):
    picture = np.random.default_rng(0).integers(0, 256, (20, 24, 3), "u1")
    inputs = transformers.ViTImageProcessorPil.from_pretrained(image_model)(
        picture, return_tensors="pt"
    )
    classifier = transformers.ViTForImageClassification.from_pretrained(image_model)
    expected = classifier.vit(**inputs).last_hidden_state[:, 0].detach()
    state = torch.get_rng_state()
    found = EmbedImage(image_model)(picture.transpose(2, 0, 1)[None])
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("budget", [None, "20kB"], ids=["resident", "mapped"])
@pytest.mark.filterwarnings("ignore:The data takes")
def test_each_text_is_encoded_once_and_the_policy_takes_text(
    text_model, tmp_path, monkeypatch, budget
):
    texts = count_inputs(monkeypatch, "of_texts")
    chain = [EmbedText(text_model, column="obs/task"), NormalizeObs()]
    run = tmp_path / "run"
    policy = train(
        orl.BC(lr=0.01), told(), run, connectors=chain, steps=150, memory_budget=budget
    ).policy
    assert collections.Counter(texts) == dict.fromkeys(TASKS, 1)
    assert [policy.act({"x": 0.0, "task": task.upper()}) for task in TASKS] == [0, 1, 2]
    assert policy.act({"x": [0.0, 1.0], "task": TASKS[1:]}).tolist() == [1, 2]
    assert policy.predict(told_table())["action"].tolist() == told_table()["action"].tolist()
    assert orl.evaluate_offline(policy, told(), fqe_updates=1)["accuracy"] == 1


def without_the_top_row(pictures):
    return pictures[:, :, 1:]


@pytest.mark.parametrize("before", [[], [without_the_top_row]], ids=["alone", "cropped"])
@pytest.mark.parametrize("budget", [None, "30kB"], ids=["resident", "mapped"])
@pytest.mark.filterwarnings("ignore:The data takes")
def test_iql_encodes_each_frame_once(image_model, tmp_path, monkeypatch, before, budget):
    data, pictures, _ = seen()
    encoded = count_inputs(monkeypatch, "of_pictures")
    chain = [*before, EmbedImage(image_model), NormalizeObs()]
    train(orl.IQL(), data, tmp_path / "run", connectors=chain, steps=30, memory_budget=budget)
    # Black pictures find the chain's shapes, and the first few are an example for the cache.
    counts = collections.Counter(each.tobytes() for each in encoded if each.any())
    assert len(counts) == len(pictures) and sum(counts.values()) <= len(pictures) + 8


ACT = """
import json, sys, numpy as np, offline_rl as orl
told, seen, pictures = sys.argv[1:]
policy = orl.load_policy(told)
actions = [policy.act({"x": 0.5, "task": task}) for task in ("go left", "Drive right!")]
print(json.dumps([actions, orl.load_policy(seen).values(np.load(pictures)).tolist()]))
"""


def test_a_moved_run_is_all_that_a_new_process_needs(text_model, image_model, tmp_path):
    data, pictures, _ = seen()
    np.save(tmp_path / "pictures.npy", pictures[:5])
    settings = {"steps": 20, "checkpoint_every": 10}
    first = train(
        orl.BC(), told(), tmp_path / "a/told", connectors=[EmbedText(text_model)], **settings
    )
    second = train(
        orl.IQL(), data, tmp_path / "a/seen", connectors=[EmbedImage(image_model)], **settings
    )
    assert len(list((tmp_path / "a").rglob("model.safetensors"))) == 2
    shutil.rmtree(text_model)
    shutil.rmtree(image_model)
    moved = (tmp_path / "a").rename(tmp_path / "b")
    checkpoint = moved / "seen/checkpoints/step-00000020"
    actions, values = json.loads(
        python(ACT, moved / "told", checkpoint, tmp_path / "pictures.npy").stdout
    )
    assert actions == [first.policy.act({"x": 0.5, "task": t}) for t in ("go left", "Drive right!")]
    np.testing.assert_allclose(values, second.policy.values(pictures[:5]), rtol=1e-5)
    pretrained._open.clear()
    assert orl.train(data=told(), out=moved / "told", resume=True, steps=21).steps == 21


def test_a_run_at_a_uri_has_its_model(text_model, tmp_path):
    out = f"memory://{tmp_path.name}/run"
    policy = train(orl.BC(), told(), out, connectors=[EmbedText(text_model)], steps=5).policy
    expected = policy.act({"x": 0.0, "task": "stay"})
    shutil.rmtree(text_model)
    pretrained._open.clear()
    embedding._text_vectors.clear()
    assert orl.load_policy(out).act({"x": 0.0, "task": "stay"}) == expected


def test_prepared_vectors_are_trained_on_and_other_weights_are_refused(text_model, tmp_path):
    prepared = orl.prepare(told(), tmp_path / "prepared", connectors=[EmbedText(text_model)])
    assert next(orl.batches(prepared, batch_size=4))["obs"]["task"].shape == (4, 16)
    policy = train(orl.BC(lr=0.01), prepared, tmp_path / "run", steps=150).policy
    assert [policy.act({"x": 0.0, "task": task}) for task in TASKS] == [0, 1, 2]
    pretrained._open.clear()
    embedding._text_vectors.clear()
    tiny_models.text_model(text_model, seed=1)
    with pytest.raises(orl.UserError, match="not those that this was made with"):
        train(orl.BC(), orl.read(tmp_path / "prepared"), tmp_path / "later", steps=1)


class Length(Decoder):
    column = "obs/task"

    def __call__(self, texts):
        return np.array([[len(text) / 10] for text in texts], np.float32)


def test_a_users_decoder_gets_text_in_training_and_in_acting(tmp_path):
    batch = next(orl.batches(told(), connectors=[Length()], batch_size=32))
    lengths = [len(TASKS[action]) / 10 for action in batch["action"]]
    np.testing.assert_allclose(batch["obs"]["task"][:, 0], lengths, rtol=1e-6)
    chain = [Length(), NormalizeObs()]
    train(orl.BC(lr=0.01), told(), tmp_path / "run", connectors=chain, steps=300)
    policy = orl.load_policy(tmp_path / "run")
    assert [policy.act({"x": 0.0, "task": "?" * len(task)}) for task in TASKS] == [0, 1, 2]


def test_a_models_own_code_is_not_run(text_model, tmp_path):
    (text_model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.C", "AutoModel": "own.M"}}
    (text_model / "config.json").write_text(json.dumps(own))
    with pytest.raises(orl.UserError, match="no code of its own"):
        EmbedText(text_model)
    assert not (tmp_path / "ran").exists()


def test_text_that_is_not_observed_is_named(text_model):
    data = orl.read(told_table(), columns={"obs": "x"})
    with pytest.raises(orl.UserError, match=r"finds no text in 'obs'.*\['task'\]"):
        orl.batches(data, connectors=[EmbedText(text_model)])


ON_A_GPU = """
import os, ray
from offline_rl.execution.ray_engine import RayEngine
ray.init(num_cpus=2, num_gpus=1, include_dashboard=False)
tasks = [lambda: iter([0])] * 4
seen = list(RayEngine(wants_gpu=True).run(tasks, lambda _: (len(ray.get_gpu_ids()), os.getpid())))
print("RESULT", {gpus for gpus, _ in seen}, len(set(seen)) < 4)
"""


@pytest.mark.slow
def test_a_model_gets_one_of_the_clusters_gpus_and_stays_loaded():
    assert "RESULT {1} True" in python(ON_A_GPU).stdout


@pytest.mark.ray
def test_rays_workers_give_the_same_vectors(text_model, tmp_path):
    told_table().to_parquet(tmp_path / "told.parquet")
    vectors = []
    for engine in ("local", "ray"):
        data = orl.read(tmp_path / "told.parquet", columns={"obs": ["x", "task"]}, engine=engine)
        prepared = orl.prepare(data, tmp_path / engine, connectors=[EmbedText(text_model)])
        vectors.append(np.concatenate([episode.obs["task"] for episode in prepared]))
    np.testing.assert_allclose(*vectors, atol=1e-5)
