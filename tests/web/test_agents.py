"""The tools through the MCP project's own client."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client

from support.manual import REFERENCE, blocks


def _session(app, token, work):
    """Set up as the manual says."""
    (settings,) = blocks(REFERENCE, "json")
    settings = settings.replace("http://127.0.0.1:7860/", app.url).replace("hf_...", token)
    server = json.loads(settings)["mcpServers"]["bitkiln"]

    async def run():
        async with (
            httpx.AsyncClient(headers=server["headers"], timeout=300) as http,
            streamable_http_client(server["url"], http_client=http) as (read, write, _),
            ClientSession(read, write) as session,
        ):
            await session.initialize()
            return await work(session)

    # Playwright keeps an event loop running in the main thread.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, run()).result()


def test_an_agent_plans_and_quantizes_with_its_token_in_a_header(hosted_app, shared_hub, user):
    shared_hub.add_repo(model := f"{user.name}/own", shared_hub.model, private=True)
    asked = {"repo_id": model, "runtime": "ollama", "fit": "8GB"}
    gated = asked | {"max_kl": 0.1}

    async def work(session):
        calls = [
            ("plan", asked),
            ("quantize", gated),
            ("inspect", {"repo_id": f"{model}-GGUF"}),
            ("compare", {"original": model, "others": [f"{model}-GGUF"]}),
        ]
        replies = [await session.call_tool(*call) for call in calls]
        assert [reply.content[0].text for reply in replies if reply.isError] == []
        return (await session.list_tools()).tools, [json.loads(r.content[0].text) for r in replies]

    tools, (plan, report, seen, compared) = _session(hosted_app, user.token, work)
    assert {tool.name for tool in tools} == {"plan", "quantize", "inspect", "compare"}
    for tool in tools:
        arguments = tool.inputSchema["properties"]
        assert "token" not in arguments and all(own["description"] for own in arguments.values())
    assert plan["recipe"]["type"] == report["recipe"]["type"] == "q8_0"
    assert report["run_line"].startswith(f"ollama run hf.co/{model}-GGUF:Q8_0")
    assert (seen["format"], seen["bits_per_weight"]) == ("gguf", 8.5)
    assert compared["results"][0]["kl"] == pytest.approx(report["quality"]["kl"], rel=0.01)
    again = _session(hosted_app, user.token, lambda s: s.call_tool("quantize", gated))
    assert json.loads(again.content[0].text)["commit"] == report["commit"]
    refused = _session(hosted_app, "", lambda session: session.call_tool("plan", asked))
    assert refused.isError and "was not found" in refused.content[0].text
    assert hosted_app.holders_of(user.token) == []
