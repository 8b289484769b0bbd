"""Downloads from a mock hub: what is fetched, when, and what is said if that fails."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

import umbel
from release.cases import KEV_MARKERS
from support.skeletons import STORED, TEXT_FAMILIES, VISION_FAMILIES, add_special_tokens, edit_config, write_checkpoint
from umbel.runtime.loader import Loader, LoadSettings
from weights.mock_hub import MockHub

NAME = "owner/model"
WEIGHTS = "model.safetensors"
WITHOUT_TEMPLATE = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", WEIGHTS]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = MockHub()
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    huggingface_hub.close_session()  # the next one reads the proxy settings again
    yield hub
    hub.close()
    huggingface_hub.close_session()


@pytest.fixture
def chat_folder(own_folder):
    """A model whose template is in a file of its own."""
    settings = json.loads((own_folder / "tokenizer_config.json").read_text())
    (own_folder / "chat_template.jinja").write_text(settings.pop("chat_template"))
    (own_folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return own_folder


def download_with_listing(files):
    snapshot_download(NAME, allow_patterns=files)


def download_one_by_one(files):
    """As transformers does. That leaves no record of which other files there are."""
    for file in files:
        hf_hub_download(NAME, file)


@pytest.mark.parametrize("family", [*TEXT_FAMILIES, *VISION_FAMILIES])
def test_a_model_is_downloaded_once_and_then_needs_no_network(hub, folder_of, family):
    hub.publish(NAME, folder_of(family))
    assert umbel.load(NAME).fingerprint == umbel.load(folder_of(family)).fingerprint
    hub.requests.clear()
    umbel.load(NAME)
    assert hub.requests == []


def test_a_whole_snapshot_of_another_program_needs_no_network(hub, chat_folder):
    hub.publish(NAME, chat_folder)
    download_one_by_one([*WITHOUT_TEMPLATE, "chat_template.jinja"])
    hub.requests.clear()
    assert umbel.load(NAME).fingerprint == umbel.load(chat_folder).fingerprint
    assert hub.requests == []


@pytest.mark.parametrize("download", [download_with_listing, download_one_by_one])
def test_a_template_that_was_left_out_comes_from_the_same_commit(hub, chat_folder, download):
    expected = umbel.load(chat_folder).fingerprint
    hub.publish(NAME, chat_folder)
    download(WITHOUT_TEMPLATE)
    edit_config(chat_folder, rms_norm_eps=0.1)
    hub.publish(NAME, chat_folder)
    assert umbel.load(NAME).fingerprint == expected


def test_a_template_that_is_known_to_be_missing_is_required(hub, chat_folder):
    hub.publish(NAME, chat_folder)
    download_with_listing(WITHOUT_TEMPLATE)
    hub.failure = 503
    with pytest.raises(umbel.ModelError, match=r"lacks chat_template\.jinja.*network"):
        umbel.load(NAME)


def test_a_model_that_may_have_no_template_loads_offline_with_a_warning(hub, chat_folder, caplog):
    (chat_folder / "chat_template.jinja").unlink()
    hub.publish(NAME, chat_folder)
    download_one_by_one(WITHOUT_TEMPLATE)
    hub.failure = 503
    assert umbel.load(NAME).fingerprint == umbel.load(chat_folder).fingerprint
    assert "may lack files, such as its chat template" in caplog.text
    hub.failure = None
    umbel.load(NAME)  # learns that there is none
    hub.requests.clear()
    umbel.load(NAME)
    assert hub.requests == []


@pytest.mark.parametrize("download", [download_with_listing, download_one_by_one])
@pytest.mark.parametrize(
    "arrived",
    [["head.pt"], ["adapter_config.json", "adapter_model.safetensors"], ["head.pt", "adapter_model.safetensors"]],
)
def test_an_interrupted_kev_download_is_finished(hub, tmp_path, monkeypatch, download, arrived):
    monkeypatch.setenv("XDG_CACHE_HOME", str(shutil.copytree(STORED / "kev" / "cache", tmp_path / "cache")))
    base = write_checkpoint(tmp_path / "base", "qwen3_5_text")
    add_special_tokens(base, KEV_MARKERS)
    hub.publish(NAME, STORED / "kev" / "checkpoint")
    download(arrived)
    expected = umbel.load(base, adapter=STORED / "kev" / "checkpoint").fingerprint
    assert umbel.load(base, adapter=NAME).fingerprint == expected


def test_naming_main_refreshes_it(hub, own_folder, caplog):
    hub.publish(NAME, own_folder)
    old = umbel.load(NAME).fingerprint
    edit_config(own_folder, rms_norm_eps=0.1)
    hub.publish(NAME, own_folder)
    new = umbel.load(own_folder).fingerprint
    assert umbel.load(NAME).fingerprint == old != new
    hub.sent.clear()
    caplog.clear()
    assert umbel.load(f"{NAME}@main").fingerprint == new
    assert hub.sent == ["config.json"] and "downloading" not in caplog.text
    assert umbel.load(NAME).fingerprint == new
    hub.failure = 503
    assert umbel.load(NAME, revision="main").fingerprint == new
    assert "may not be the newest" in caplog.text


def test_an_adapter_that_records_main_takes_the_base_on_disk(hub, folder_of, tmp_path):
    hub.publish(NAME, folder_of("qwen3_5_text"))
    umbel.load(NAME)
    adapter = shutil.copytree(STORED / "read-outs" / "labels", tmp_path / "adapter")
    manifest = json.loads((adapter / "umbel.json").read_text())
    manifest["base"] |= {"name": NAME, "revision": "main"}
    (adapter / "umbel.json").write_text(json.dumps(manifest))
    hub.requests.clear()
    umbel.load(adapter)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "relu"}, "relu"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"num_key_value_heads": 3}, "cannot share"),
        pytest.param({"model_type": "cohere", "hidden_act": "unheard_of"}, "unheard_of", marks=pytest.mark.torch),
        pytest.param(
            {"model_type": "cohere", "quantization_config": {"quant_method": "gptq", "bits": 4}},
            "is quantised",
            marks=pytest.mark.torch,
        ),
    ],
)
def test_a_config_that_cannot_run_costs_no_weights(hub, own_folder, changes, cause):
    edit_config(own_folder, **changes)
    hub.publish(NAME, own_folder)
    with pytest.raises(umbel.ModelError, match=cause):
        umbel.load(NAME)
    assert "config.json" in hub.sent and WEIGHTS not in hub.sent


def test_a_model_that_cannot_be_prompted_costs_no_weights(hub, own_folder):
    (own_folder / "tokenizer.json").unlink()
    hub.publish(NAME, own_folder)
    with pytest.raises(umbel.ModelError, match=r"no tokenizer\.json"):
        Loader(LoadSettings(needs_tokenizer=True)).load(NAME)
    (own_folder / "chat_template.jinja").write_text("{% if %}")
    hub.publish("owner/broken", own_folder)
    with pytest.raises(umbel.ModelError, match="chat template"):
        umbel.load("owner/broken")
    assert WEIGHTS not in hub.sent
    assert umbel.load(NAME).logits([[3]]).shape == (1, 384)


def test_the_size_is_said_and_the_disk_checked_first(hub, own_folder, monkeypatch, caplog):
    hub.publish(NAME, own_folder)
    size = (own_folder / WEIGHTS).stat().st_size
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
        with pytest.raises(umbel.ModelError, match=f"needs {size / 1000:.0f}kB of disk, but .* has 100kB free"):
            umbel.load(NAME)
    assert WEIGHTS not in hub.sent
    umbel.load(NAME)
    assert f"downloading {NAME} ({size / 1000:.0f}kB)" in caplog.text


def test_gguf_is_named(hub, tmp_path):
    folder = tmp_path / "gguf"
    folder.mkdir()
    (folder / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    hub.publish(NAME, folder)
    for source in (NAME, folder, folder / "model-Q4_K_M.gguf"):
        with pytest.raises(umbel.UnsupportedError, match="holds GGUF weights"):
            umbel.load(source)
    assert hub.sent == []


def test_other_failures_are_named(hub, own_folder):
    (own_folder / WEIGHTS).rename(own_folder / "pytorch_model.bin")
    hub.publish(NAME, own_folder)
    for source, cause in [
        (NAME, "only safetensors"),
        (f"{NAME}@v9", "no revision 'v9'"),
        ("owner/absent", "not a folder here or a public model"),
    ]:
        with pytest.raises(umbel.ModelError, match=cause):
            umbel.load(source)
    hub.failure = 429
    with pytest.raises(umbel.ModelError, match="rate limit"):
        umbel.load(NAME)
