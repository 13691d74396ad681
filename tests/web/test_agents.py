"""The tools through the MCP project's own client."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client


def _session(app, headers, work):
    async def run():
        async with (
            httpx.AsyncClient(headers=headers, timeout=300) as http,
            streamable_http_client(f"{app.url}gradio_api/mcp/", http_client=http) as (
                read,
                write,
                _,
            ),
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

    async def work(session):
        calls = [
            ("plan", asked),
            ("quantize", asked | {"max_kl": 0.1}),
            ("inspect", {"repo_id": f"{model}-GGUF"}),
            ("compare", {"original": model, "others": [f"{model}-GGUF"]}),
        ]
        replies = [await session.call_tool(*call) for call in calls]
        assert [reply.content[0].text for reply in replies if reply.isError] == []
        return (await session.list_tools()).tools, [json.loads(r.content[0].text) for r in replies]

    tools, (plan, report, seen, compared) = _session(hosted_app, {"X-HF-Token": user.token}, work)
    assert {tool.name for tool in tools} == {"plan", "quantize", "inspect", "compare"}
    for tool in tools:
        arguments = tool.inputSchema["properties"]
        assert "token" not in arguments and all(own["description"] for own in arguments.values())
    assert plan["recipe"]["type"] == report["recipe"]["type"] == "q8_0"
    assert report["run_line"].startswith(f"ollama run hf.co/{model}-GGUF:Q8_0")
    assert (seen["format"], seen["bits_per_weight"]) == ("gguf", 8.5)
    assert compared["results"][0]["kl"] == pytest.approx(report["quality"]["kl"], rel=0.01)
    refused = _session(hosted_app, {}, lambda session: session.call_tool("plan", asked))
    assert refused.isError and "was not found" in refused.content[0].text
    assert hosted_app.holders_of(user.token) == []
