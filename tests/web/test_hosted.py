"""What a hosted app keeps from strangers."""

import httpx
import pytest
from gradio_client import handle_file
from gradio_client.exceptions import AppError


@pytest.fixture(scope="module")
def client(hosted_app):
    return hosted_app.client()


def test_a_visitor_never_acts_with_the_owners_token(client, shared_hub):
    before = len(shared_hub.requests)
    with pytest.raises(AppError, match="owner/secret"):
        client.predict("owner/secret", api_name="/plan")
    with pytest.raises(AppError, match="write token"):
        client.predict("acme/tiny", new_repo_id="owner/mine", api_name="/quantize")
    assert {request.token for request in shared_hub.requests[before:]} == {None}


def test_a_private_model_is_not_remembered_for_the_next_visitor(client, shared_hub, user):
    assert client.predict("owner/secret", token=shared_hub.owner_token, api_name="/inspect")
    for token in ("", user.token):
        with pytest.raises(AppError, match="owner/secret"):
            client.predict("owner/secret", token=token, api_name="/inspect")


def test_local_paths_are_refused_wherever_a_source_goes(client, shared_hub, user, short_text):
    path, best = str(shared_hub.model), {"method": "calibrated"}
    calls = [
        ("plan", {"repo_id": path}),
        ("quantize", {"repo_id": "acme/tiny", "adapter": path}),
        ("plan", {"repo_id": "acme/tiny", "calibration": str(short_text), **best}),
        ("inspect", {"repo_id": path}),
        ("compare", {"original": "acme/tiny", "others": [path]}),
        ("generate", {"repo_id": path, "prompt": "Hello"}),
    ]
    for endpoint, arguments in calls:
        with pytest.raises(AppError, match="reads no local path"):
            client.predict(**arguments, token=user.token, api_name=f"/{endpoint}")


def test_remote_code_is_refused(client):
    with pytest.raises(AppError, match="never runs a repo's code"):
        client.predict("acme/tiny", trust_remote_code=True, api_name="/plan")


@pytest.mark.parametrize("marks", [{}, {"meta": {"_type": "gradio.FileData"}}])
def test_a_file_of_the_server_does_not_pass_for_an_upload(hosted_app, short_text, marks):
    def plan(file):
        named = {"repo_id": "acme/tiny", "method": "calibrated", "calibration_file": file}
        call = f"{hosted_app.url}gradio_api/call/v2/plan"
        event = httpx.post(call, json=named).json()["event_id"]
        return httpx.get(f"{call}/{event}", timeout=90).text

    assert "event: complete" in plan({"path": _upload(hosted_app, short_text), **marks})
    assert "event: error" in plan({"path": str(short_text), **marks})


def test_an_upload_is_served_to_nobody(hosted_app, short_text):
    path = _upload(hosted_app, short_text)
    for route in ("gradio_api/file=", "gradio_api/file/", "file="):
        assert "bricks" not in httpx.get(f"{hosted_app.url}{route}{path}").text


def test_a_token_reaches_no_error_link_log_file_or_repo(
    client, hosted_app, shared_hub, user, short_text
):
    token, text = user.token, {"method": "calibrated", "calibration_file": handle_file(short_text)}
    seen = list(client.submit("acme/tiny", token=token, **text, api_name="/quantize"))
    for mistake in ({"repo_id": token}, {"revision": token}, {"token": f"{token} x"}):
        with pytest.raises(AppError) as refusal:
            client.predict(**{"repo_id": "acme/tiny", "token": token} | mistake, api_name="/plan")
        seen.append(refusal.value)
    link = httpx.get(f"{hosted_app.url}gradio_api/deep_link?session_hash={client.session_hash}")
    published = [path.read_bytes() for path in shared_hub.files(f"{user.name}/tiny-nf4").values()]
    assert link.status_code == 404
    assert token not in repr([seen, published])
    assert "bitkiln-uploads" not in repr([seen, published])
    assert hosted_app.holders_of(token) == []
    assert httpx.get(f"{hosted_app.url}config").json()["run_history"] is False


def _upload(app, path):
    files = {"files": (path.name, path.read_bytes())}
    return httpx.post(f"{app.url}gradio_api/upload", files=files).json()[0]


def test_a_file_given_as_a_url_and_a_huge_request_are_refused(hosted_app, shared_hub):
    endpoint = f"{hosted_app.url.rstrip('/')}/gradio_api/call/v2/plan"
    file = {"path": f"{shared_hub.url}/large.txt", "meta": {"_type": "gradio.FileData"}}
    reply = httpx.post(endpoint, json={"repo_id": "acme/tiny", "calibration_file": file})
    assert (reply.status_code, "must be uploaded" in reply.text) == (400, True)
    assert httpx.post(endpoint, json={"repo_id": "a" * 2_000_000}).status_code == 413
