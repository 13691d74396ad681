"""The endpoints through gradio_client, on the owner's own machine."""

from pathlib import Path

import httpx
import pytest
from gradio_client import handle_file
from gradio_client.exceptions import AppError

from bitkiln.commands.generate import answer_prompt
from bitkiln.records.access import Access
from support import kinds
from support.app_outputs import check_stock_nf4


@pytest.fixture(scope="module")
def client(own_app):
    return own_app.client()


@pytest.fixture(scope="module")
def quant(client):
    """A folder that the app made, because it got neither a token nor a repo id."""
    return client.predict("acme/tiny", quant_type="w8a16", measure=False, api_name="/quantize")


def test_only_the_documented_endpoints_are_listed(client):
    names = client.view_api(return_format="dict")["named_endpoints"]
    tools = {"plan", "quantize", "inspect", "compare"}
    assert {name[1:] for name in names} == {
        *tools,
        "restore",
        "generate",
        *(f"mcp_{t}" for t in tools),
    }


def test_quantize_streams_and_ends_with_a_repo_that_transformers_loads(
    client, shared_hub, user, tmp_path
):
    plan = client.predict("acme/tiny", api_name="/plan")
    job = client.submit("acme/tiny", token=user.token + "\n", api_name="/quantize")
    *progress, report = list(job)
    repo = f"{user.name}/tiny-nf4"
    assert progress and all("stage" in step for step in progress)
    assert report["url"] == f"{shared_hub.url}/{repo}"
    assert report["recipe"]["method"] == plan["recipe"]["method"] == "calibrated"
    assert report["output_bytes"] == pytest.approx(plan["output_bytes"], rel=0.01)
    assert set(report["files"]) == set(shared_hub.files(repo))
    assert shared_hub.repo(repo).private
    check_stock_nf4(shared_hub.export(repo, tmp_path), shared_hub.model)


def test_without_token_or_repo_id_nothing_is_uploaded(quant, own_app, shared_hub):
    assert Path(quant["path"]) == own_app.folder / "bitkiln-output" / "tiny-w8a16"
    assert (Path(quant["path"]) / "config.json").exists()
    assert "url" not in quant
    assert shared_hub.repo("owner/tiny-w8a16") is None


def test_the_saved_login_reads_and_writes_when_no_token_is_typed(client, shared_hub):
    options = {"new_repo_id": "copy", "quant_type": "none", "measure": False}
    report = client.predict("owner/secret", **options, api_name="/quantize")
    assert report["url"] == f"{shared_hub.url}/owner/copy"


def test_a_quant_can_be_inspected_and_restored(client, quant):
    seen = client.predict(quant["path"], context=128, api_name="/inspect")
    assert seen["bits_per_weight"] == pytest.approx(quant["bits_per_weight"], rel=0.01)
    restored = client.predict(quant["path"], measure=False, api_name="/restore")
    dense = client.predict(restored["path"], api_name="/inspect")
    assert (dense["format"], dense["bits_per_weight"]) == ("dense", 16)


def test_compare_ranks_the_original_before_its_quant(client, quant, short_text):
    others, text = ["acme/tiny", quant["path"]], handle_file(short_text)
    found = client.predict("acme/tiny", others, text_file=text, api_name="/compare")
    same, rounded = found["results"]
    assert found["text"] == "short.txt"
    assert same["kl"] < 1e-7 < rounded["kl"]


def test_generate_answers_with_the_original_first(client, quant):
    options = {"original": "acme/tiny", "max_new_tokens": 3}
    answers = client.predict(quant["path"], "Hello", **options, api_name="/generate")["answers"]
    assert [answer["source"] for answer in answers] == ["acme/tiny", quant["path"]]


def test_generate_takes_an_uploaded_picture(client, tmp_path):
    model, pictures = kinds.save(tmp_path / "vit", "vit"), kinds.pictures(tmp_path / "pictures")
    found = client.predict(
        str(model), "", file=handle_file(pictures / "0.png"), api_name="/generate"
    )
    (expected,) = answer_prompt([str(model)], "", Access(), file=pictures / "0.png")
    assert found["answers"][0]["text"] == expected.text


@pytest.mark.parametrize(
    ("endpoint", "name", "value"),
    [
        *[("quantize", name, 7) for name in ("repo_id", "token", "dtype", "quant_type", "method")],
        *[("quantize", name, 7) for name in ("new_repo_id", "keep", "calibration", "adapter")],
        *[("quantize", name, "no") for name in ("private", "overwrite", "measure", "requantize")],
        ("quantize", "calibration_file", "text"),
        ("plan", "double_quant", 0),
        ("restore", "revision", ["main"]),
        ("inspect", "context", "many"),
        ("inspect", "weights", "yes"),
        ("compare", "others", [1]),
        ("generate", "prompt", 7),
        ("generate", "max_new_tokens", 1.5),
    ],
)
def test_an_argument_of_the_wrong_type_is_refused_by_name(client, endpoint, name, value):
    needed = {
        "compare": {"original": "acme/tiny"},
        "generate": {"repo_id": "acme/tiny", "prompt": "Hello"},
    }.get(endpoint, {"repo_id": "acme/tiny"})
    with pytest.raises(AppError, match=f"^{name} must be"):
        client.predict(**needed | {name: value}, api_name=f"/{endpoint}")


def test_the_owners_app_answers_under_no_other_name(own_app):
    assert httpx.get(own_app.url + "config").status_code == 200
    assert httpx.get(own_app.url + "config", headers={"Host": "tunnel.test"}).status_code == 403
