"""Models that are already in memory, chat templates, and answers of several tokens."""

import re

import pytest
import torch

import pathsum
from pathsum import PathsumError
from pathsum.model.chat import ChatTemplate

import tiny
from enumeration import assert_same, values_of
from simulated_gpu import simulated_gpu

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_a_live_model_equals_the_same_one_from_disk(tiny_model, name):
    live = pathsum.load(tiny.reference_model(name))
    tables = (values_of(m.expand(tiny.IDS, 7).split("through")) for m in (live, tiny_model(name)))
    assert_same(*tables, 1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_live_model_is_shared_and_never_changed(dtype):
    model = tiny.reference_model("gpt2").to(dtype).requires_grad_(True).train()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    loaded = pathsum.load(model)
    assert str(loaded.expand(tiny.IDS).explain(prove=True))
    assert str(loaded.heads())
    theirs = model.transformer.h[1].mlp.c_proj.weight
    assert (
        loaded._loaded.weights.blocks[1].mlp.neurons.output.weight.data_ptr() == theirs.data_ptr()
    )
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(module.training for module in model.modules())
    assert all(p.requires_grad and p.grad is None for p in model.parameters())


@pytest.mark.parametrize("elsewhere", ["disk", "meta"])
def test_offloaded_weights_are_refused_by_name(tmp_path, elsewhere):
    from accelerate import dispatch_model

    model = tiny.reference_model("llama-biases")
    loaded = pathsum.load(model)
    if elsewhere == "disk":
        places = dict.fromkeys(["embed_tokens", "rotary_emb", "layers.0", "norm"], "cpu")
        places = {f"model.{name}": place for name, place in (places | {"layers.1": "disk"}).items()}
        dispatch_model(model, places | {"lm_head": "cpu"}, offload_dir=tmp_path)
    else:
        model.model.layers[1].to("meta")
    message = r"on cpu \(model.embed_tokens.* on meta \(model.layers.1.self_attn.*on one device"
    with pytest.raises(PathsumError, match=message):
        pathsum.load(model)
    with pytest.raises(PathsumError, match=f"has changed since it was loaded.*{message}"):
        loaded.expand(tiny.IDS, 7)


def spread_llama():
    """With its layers on the GPU and the rest on the CPU, joined as accelerate joins two GPUs."""
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    model = tiny.reference_model("llama-biases")
    for layer in model.model.layers:
        for module in layer.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                module._parameters[name] = parameter.to("cuda")
        hook = add_hook_to_module(layer, AlignDevicesHook(io_same_device=True))._hf_hook
        hook.execution_device = "cuda:0"
    return model


@pytest.mark.parametrize(("device", "used"), [("auto", "cuda:0"), ("cpu", "cpu")])
def test_a_model_on_two_devices_is_copied_to_one(tiny_model, device, used):
    expected = values_of(tiny_model("llama-biases").expand(tiny.IDS, 7).split("through"))
    with simulated_gpu():
        model = pathsum.load(spread_llama(), device=device)
        split = model.expand(tiny.IDS, 7).split("through")
        assert_same(values_of(split), expected, 1e-4)
    (note,) = split.notes
    assert re.search(rf"on cpu \(model.embed.* on cuda:0 \(model.layers.0.*copied to {used}", note)


def test_a_model_on_two_devices_that_fits_on_neither_is_refused_by_name(monkeypatch):
    monkeypatch.setattr("pathsum.model.live.free_memory", lambda device: 100)
    message = r'on cpu \(model.embed.* on cuda:0 \(model.layers.0.*needs 2.3 kB.*device="cpu"'
    with simulated_gpu(), pytest.raises(PathsumError, match=message):
        pathsum.load(spread_llama())


def test_what_a_caller_holds_on_the_cpu_serves_a_model_on_a_gpu(folder_of, tiny_model):
    class Plain:
        def __init__(self):
            self.directions = torch.eye(12, dtype=torch.float64)[:3]

        def encode(self, x):
            return x @ self.directions.T

        def decode(self, activations):
            return activations @ self.directions

    def answers(model):
        paths = model.expand(tiny.IDS, 7, dictionary=model.dictionary(Plain(), "R1"))
        ones = torch.ones(tiny.VOCAB, tiny.VOCAB, dtype=torch.float64)
        table = ones @ model.matrix("ov", "L0H0") @ ones
        return values_of(paths.split("feature")) | {"norm": table.norm()}

    expected = answers(tiny_model("gpt2"))
    with simulated_gpu():
        assert_same(answers(pathsum.load(folder_of("gpt2"), dtype="float64")), expected)


def test_an_active_hook_is_an_error_and_not_a_wrong_answer():
    model = tiny.reference_model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: 0.9 * output)
    with pytest.raises(PathsumError, match="Remove any hooks"):
        pathsum.load(model)


def test_what_is_not_a_language_model_is_refused_by_name():
    with pytest.raises(PathsumError, match="A Linear is not a model"):
        pathsum.load(torch.nn.Linear(2, 2))
    with pytest.raises(PathsumError, match="gives no logits"):
        pathsum.load(tiny.reference_model("gpt2").transformer)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("opt", {"do_layer_norm_before": False}, "do_layer_norm_before"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional"),
        ("llama", {"rope_parameters": {"rope_type": "ntk"}}, "ntk"),
        ("olmo3", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("gpt_oss", {"quantization_config": {"quant_method": "awq"}}, "quantised.*awq"),
    ],
)
def test_unsupported_options_are_refused_by_name(tmp_path, name, changes, message):
    tiny.edit_config(tiny.save(name, tmp_path), **changes)
    with pytest.raises(PathsumError, match=message):
        pathsum.load(tmp_path)


def test_older_configs_with_two_rotary_bases_give_the_same_model(tiny_model, tmp_path):
    old = {"rope_theta": 80.0, "rope_local_base_freq": 9.0, "sliding_window_pattern": 2}
    old["rope_scaling"] = {"rope_type": "linear", "factor": 2.0}
    tiny.edit_config(
        tiny.save("gemma3_text", tmp_path), without=["rope_parameters", "layer_types"], **old
    )
    models = pathsum.load(tmp_path, dtype="float64"), tiny_model("gemma3_text")
    assert_same(*(values_of(model.expand(tiny.IDS, 7).split("head")) for model in models))


def test_chat_uses_the_models_own_template(real_model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = real_model(INSTRUCT), AutoTokenizer.from_pretrained(INSTRUCT)
    ask = [{"role": "user", "content": "What is the capital of France?"}]
    begun = [*ask, {"role": "assistant", "content": "It is"}]
    paths = model.expand(ask[0]["content"], chat=True)
    assert (
        list(paths._run.case.ids)
        == tokenizer.apply_chat_template(ask, add_generation_prompt=True).input_ids
    )
    expected = tokenizer.apply_chat_template(begun, continue_final_message=True).input_ids
    assert list(model.expand(begun, chat=True)._run.case.ids) == expected
    for given in (tokenizer, None):
        live = pathsum.load(AutoModelForCausalLM.from_pretrained(INSTRUCT), given)
        assert live.expand(ask, chat=True).total == pytest.approx(paths.total, abs=1e-3)


def test_chat_needs_a_template(gpt2):
    with pytest.raises(PathsumError, match="no chat template"):
        gpt2.expand("Hello", chat=True)


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{{ messages.pop() }}",
        "{{ 'a' * 10000000000 }}",
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{{ raise_exception('roles must alternate') }}",
        "{% if",
    ],
)
def test_a_template_cannot_leave_its_sandbox_or_run_for_ever(source):
    with pytest.raises(PathsumError, match="chat template failed"):
        ChatTemplate(source, {}).render([{"role": "user", "content": "Hi"}])


def test_each_token_of_an_answer_is_conditioned_on_the_true_ones_before_it(tiny_model):
    model, answer = tiny_model("gpt2"), [8, 1, 20]
    each = model.expand_answer(tiny.IDS, answer)
    assert len({id(paths._run.trace) for paths in each}) == 1
    for index, paths in enumerate(each):
        alone = model.expand(tiny.IDS + answer[:index], answer[index], metric="logprob")
        assert paths.total == pytest.approx(alone.total)
        assert_same(values_of(paths.top(10)), values_of(alone.top(10)))
        assert_same(values_of(paths.split("token")), values_of(alone.split("token")))


def test_an_answer_on_the_command_line(shell, gpt2):
    answer = shell.json(
        "split gpt2 'The capital of France is home to the' --answer ' Eiffel Tower'"
    )
    assert [row["name"] for row in answer["rows"]] == [" E", "iff", "el", " Tower"]
    assert [one["total"] for one in answer["results"]] == [row["value"] for row in answer["rows"]]
    assert "Give only one" in shell.error("split gpt2 a --answer b --target c")
