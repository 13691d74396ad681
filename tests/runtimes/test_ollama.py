"""Outputs for Ollama, imported by their printed lines and judged by Ollama itself."""

import json

import pytest
import torch

import bitkiln
from support import chats, families, llama_cpp, servers, templates, tiny

OPTIONS = {"runtime": "ollama", "type": "gguf_f16"}
# Ollama's own engine sees one token more than the window, and assumes Gemma's usual pattern.
WIDE = {"sliding_window": 128}
IN_OLLAMA = {
    **{name: {} for name in ("llama3", "qwen3", "qwen3_5_moe", "lfm2", "granitemoe", "gemma2")},
    "gpt_oss": WIDE,
    "gemma3": WIDE | {"num_hidden_layers": 6, "layer_types": None},
}


def saying(folder, template, *pieces):
    """A model that answers every prompt with these pieces, and ends its turn."""
    tokenizer = chats.tokenizer(template, ["<|im_end|>"])
    tokenizer.add_tokens(list(pieces))
    model = families.build("qwen2", max_position_embeddings=4096)
    model.model.norm.weight.fill_(1)
    for name, parameter in model.named_parameters():
        if "o_proj" in name or "down_proj" in name or "embed" in name or "lm_head" in name:
            parameter.zero_()
    said = tokenizer.convert_tokens_to_ids([*pieces, "<|im_end|>"])
    model.model.embed_tokens.weight[:, 0] = 1
    for place, token in enumerate(said):
        model.lm_head.weight[token, place] = 20
        model.model.embed_tokens.weight[token] = torch.eye(64)[place + 1]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", templates.PLAIN)
def test_ollama_and_llama_server_give_the_sources_prompt(name, ollama, make, tmp_path):
    tokenizer = chats.tokenizer(templates.PLAIN[name])
    out = make(chats.save(tmp_path / "chat", tokenizer), **OPTIONS)
    model, added = ollama.create(make.report.run_line), "<s>" * ("first token" in name)
    padded = [turn | {"content": f" \n{turn['content']}\t"} for turn in chats.PLAIN[-1]]
    with servers.llama_server(llama_cpp.file_in(out)) as server:
        for chat in (*chats.PLAIN, padded):
            wanted = chats.prompt(tokenizer, chat)
            assert added + ollama.prompt(model, chat) == wanted
            served = server.ask("apply-template", messages=chat)["prompt"]
            tokens = server.ask("tokenize", content=served, add_special=True)["tokens"]
            assert tokens == tokenizer(wanted, add_special_tokens=False).input_ids


@pytest.mark.parametrize(
    ("template", "call"),
    [
        (templates.JSON_CALLS, '{"name": "weather", "arguments": {"city": "Oslo"}}'),
        (templates.XML_CALLS, "<function=weather><parameter=city>Oslo</parameter></function>"),
    ],
    ids=["json", "xml"],
)
def test_tools_reach_the_prompt_and_a_thought_and_a_call_are_parsed(
    template, call, ollama, make, tmp_path
):
    pieces = ("<think>", "Hmm", "</think>", "<tool_call>", call, "</tool_call>")
    make(saying(tmp_path / "caller", template, *pieces), **OPTIONS)
    model, tools = ollama.create(make.report.run_line), [chats.WEATHER]
    answer = ollama.chat(model, chats.CALLED[:1], tools=tools)["message"]
    (made,) = (own["function"] for own in answer["tool_calls"])
    assert (made["name"], made["arguments"]) == ("weather", {"city": "Oslo"})
    assert (answer["thinking"], answer["content"]) == ("Hmm", "")
    for think in (True, False):
        prompt = ollama.prompt(model, chats.CALLED, tools=tools, think=think)
        wanted = chats.prompt(
            chats.tokenizer(template), chats.CALLED, tools=tools, enable_thinking=think
        )
        # Go writes JSON without spaces, and with `required` before the properties.
        assert sorted(prompt.replace(" ", "")) == sorted(wanted.replace(" ", ""))
        assert prompt.split("<|im_end|>")[-2:] == wanted.split("<|im_end|>")[-2:]


def test_the_printed_line_chats_and_stops_at_the_templates_own_token(ollama, make, tmp_path):
    source = saying(tmp_path / "it's here", templates.PLAIN["turns"], "Hot!")
    (source / "generation_config.json").write_text('{"temperature": 0.25, "do_sample": true}')
    out = make(source, **OPTIONS, context=512)
    assert ollama.shell(make.report.run_line, typed="Hello").strip() == "Hot!"
    model = make.report.run_line.split()[-1]
    shown = " ".join(ollama.ask("api/show", model=model)["parameters"].split())
    assert all(own in shown for own in ("num_ctx 512", "temperature 0.25", "repeat_penalty 1"))
    settings = json.loads((out / "params").read_text())
    assert (settings["num_ctx"], settings["stop"]) == (512, ["</s>", "<|im_end|>"])
    assert (out / "template").read_text() in (out / "Modelfile").read_text()


def test_a_template_that_no_table_follows_is_the_plans_first_word(make, tmp_path):
    source = chats.save(tmp_path / "counting", chats.tokenizer(templates.NUMBERED))
    first, second = bitkiln.plan(source, **OPTIONS).choice.why.split(". ")[:2]
    assert "would not give it the right prompt" in first and "llama.cpp" in second
    out = make(source, **OPTIONS)
    assert "TEMPLATE" not in (out / "Modelfile").read_text() and not (out / "template").exists()


def test_each_type_has_a_modelfile_and_the_owners_is_kept(ollama, tiny_folder, tmp_path):
    def add(kind, **more):
        return bitkiln.quantize(tiny_folder(), runtime="ollama", type=kind, out=out, **more)

    out = tmp_path / "ladder"
    add("q4_0", measure=False, context=256)
    (out / "Modelfile").write_text(mine := "FROM somewhere else")
    lines = [add("q8_0", measure=False).run_line]
    stored = json.loads((out / "bitkiln-report.json").read_text())
    lines += [own["snippet"] for own in (stored, *stored["others"])]
    shown = [ollama.ask("api/show", model=ollama.create(line, cwd=out)) for line in lines]
    found = {(own["details"]["quantization_level"], "256" in own["parameters"]) for own in shown}
    assert found == {("Q8_0", False), ("Q4_0", True)}
    assert (out / "Modelfile").read_text() == mine


@pytest.mark.parametrize("name", IN_OLLAMA)
def test_ollama_computes_the_sources_probabilities(name, ollama, make, tmp_path):
    model, tokenizer = families.build(name, **IN_OLLAMA[name]), tiny.tokenizer()
    # Ollama holds back a token that is half a character.
    letters = tokenizer.convert_tokens_to_ids([chr(code) for code in range(33, 127)])
    model.lm_head.weight[[n for n in range(tiny.VOCABULARY) if n not in letters]] = 0
    model.save_pretrained(tmp_path / name)
    tokenizer.save_pretrained(tmp_path / name)
    make(tmp_path / name, **OPTIONS)
    prompt, options = "Forty tokens, or about so many, of text.", {"num_predict": 1, "top_k": 1}
    asked = {"prompt": prompt, "raw": True, "stream": False, "logprobs": True, "top_logprobs": 10}
    reply = ollama.ask(
        "api/generate", model=ollama.create(make.report.run_line), options=options, **asked
    )
    found = [own["logprob"] for own in reply["logprobs"][0]["top_logprobs"]]
    logits = model(torch.tensor([tokenizer(prompt).input_ids])).logits[0, -1]
    assert found == pytest.approx(logits.log_softmax(-1).topk(10).values.tolist(), abs=0.01)
