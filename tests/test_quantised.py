"""Quantised weights, against the library that packs each format."""

import copy
import pickle

import bitsandbytes as bnb
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import pathsum
from pathsum import PathsumError
from pathsum.model import live, precision
from pathsum.model.packed import Packed
from pathsum.model.quantised import unpacked

import tiny
from adapters import adapted

IDS = torch.tensor([tiny.IDS])
BITS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "nested": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
    },
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True},
}


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_decodes_to(packed, expected):
    assert isinstance(packed, Packed)
    torch.testing.assert_close(packed.to(torch.float32), expected, rtol=1e-6, atol=1e-8)
    for matrix, plain in (
        zip(packed, expected, strict=True) if packed.dim() == 3 else [(packed, expected)]
    ):
        for key in (
            slice(1, None, 2),
            (slice(2, 5), slice(1, -1)),
            (slice(None), slice(1, None, 2)),
            3,
            -1,
            [2, 0],
        ):
            for ours, theirs in ((matrix, plain), (matrix.T, plain.T)):
                torch.testing.assert_close(
                    ours[key].to(torch.float32), theirs[key], rtol=1e-6, atol=1e-8
                )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(precision, "_WIDENED_ON_CPU", 100)
            for ours, theirs in ((matrix, plain), (matrix.T, plain.T)):
                x = random(2, len(ours))
                torch.testing.assert_close(
                    precision.matmul(x, ours), x @ theirs, rtol=1e-4, atol=1e-4
                )


@pytest.mark.parametrize("shape", [(9, 64), (7, 33), (300, 70)])
@pytest.mark.parametrize(("kind", "nested"), [("nf4", False), ("nf4", True), ("fp4", False)])
def test_four_bits_decode_as_bitsandbytes_does(shape, kind, nested):
    places, state = bnb.functional.quantize_4bit(
        random(*shape), quant_type=kind, compress_statistics=nested
    )
    tensors = {"w.weight": places} | {
        f"w.weight.{key}": x for key, x in state.as_dict(packed=True).items()
    }
    (packed,) = unpacked(tensors, {}, stored_in_out=False).values()
    assert_decodes_to(packed, bnb.functional.dequantize_4bit(places, state))


def test_eight_bits_decode_as_bitsandbytes_does():
    values, largest, _ = bnb.functional.int8_vectorwise_quant(random(9, 20).half())
    (packed,) = unpacked({"w.weight": values, "w.SCB": largest}, {}, stored_in_out=False).values()
    assert_decodes_to(packed, bnb.functional.int8_vectorwise_dequant(values, largest))


def mxfp4(experts, rows, width, seed):
    drawn = torch.Generator().manual_seed(seed)
    blocks = torch.randint(
        256, (experts, rows, width // 32, 16), generator=drawn, dtype=torch.uint8
    )
    return blocks, torch.randint(120, 124, blocks.shape[:-1], generator=drawn, dtype=torch.uint8)


def test_mxfp4_decodes_as_transformers_does():
    blocks, scales = mxfp4(3, 10, 64, 0)
    (packed,) = unpacked({"w_blocks": blocks, "w_scales": scales}, {}, stored_in_out=False).values()
    assert_decodes_to(packed, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))


@pytest.mark.parametrize("block", [None, [4, 8]])
def test_fp8_decodes_block_by_block(block):
    values, (tall, wide) = random(2, 10, 20).to(torch.float8_e4m3fn), block or (10, 20)
    scales, expected = random(2, -(-10 // tall), -(-20 // wide), seed=1).abs(), values.float()
    for n, i, j in torch.ones(expected.shape).nonzero().tolist():
        expected[n, i, j] *= scales[n, i // tall, j // wide]
    tensors = {"w": values, "w_scale_inv": scales}
    (packed,) = unpacked(tensors, {"weight_block_size": block}, stored_in_out=False).values()
    assert_decodes_to(packed, expected)


def rewrite(folder, change, **settings):
    save_file(
        change(load_file(folder / "model.safetensors")),
        folder / "model.safetensors",
        {"format": "pt"},
    )
    tiny.edit_config(folder, quantization_config=settings)
    return folder


def as_fp8(tensors):
    for seed, name in enumerate([name for name in tensors if name.endswith("proj.weight")]):
        scales = 0.01 + random(*(n // 2 for n in tensors[name].shape), seed=seed).abs() / 50
        whole = scales.repeat_interleave(2, 0).repeat_interleave(2, 1)
        tensors |= {
            name: (tensors[name] / whole).to(torch.float8_e4m3fn),
            f"{name}_scale_inv": scales,
        }
    return tensors


def as_mxfp4(tensors):
    for seed, name in enumerate(
        [name for name in tensors if name.endswith("_proj") and "experts" in name]
    ):
        experts, reads, writes = tensors.pop(name).shape
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = mxfp4(experts, writes, reads, seed)
    return tensors


def packed_folder(kind, folder):
    """With transformers' own decoding of it."""
    if kind == "mxfp4":
        tiny.save("gpt_oss", folder, hidden_size=32, intermediate_size=32)
        rewrite(folder, as_mxfp4, quant_method="mxfp4", dequantize=True)
    elif kind == "fp8":
        rewrite(
            tiny.save("llama", folder),
            as_fp8,
            quant_method="fp8",
            weight_block_size=[2, 2],
            dequantize=True,
        )
    else:
        name, bits = kind.split()
        packed_in_memory(tiny.save(name, folder / "plain"), bits).save_pretrained(folder)
        return folder, AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32
        ).dequantize()
    return folder, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).float()


def packed_in_memory(name, bits):
    settings = BitsAndBytesConfig(**BITS[bits])
    model = AutoModelForCausalLM.from_pretrained(
        name, quantization_config=settings, dtype=torch.float32
    )
    return with_avx512(model, False)  # That kernel takes no odd shapes.


def with_avx512(model, has_it):
    for module in model.modules():
        if isinstance(module, bnb.nn.Linear4bit):
            module.support_avx512bf16_for_cpu = has_it
    return model


def assert_same_logits(model, theirs, ids=IDS, within=1e-4):
    with torch.no_grad():
        expected = theirs(ids).logits[0].float()
    found = model.expand(ids[0].tolist()).activation("logits")
    assert (found - expected).abs().max() < within * expected.std()


@pytest.mark.parametrize(
    "kind", ["mxfp4", "fp8", "llama nested", "llama int8", "gpt2 nf4", "gpt_neox fp4"]
)
def test_a_packed_model_answers_as_its_decoded_weights_do(tmp_path, kind):
    folder, theirs = packed_folder(kind, tmp_path)
    packed = pathsum.load(folder, dtype="float64")
    assert_same_logits(packed, theirs, within=0.02)
    assert any("for its decoded weights" in note for note in packed.info().notes)
    plain = pathsum.load(theirs, dtype="float64") if kind == "mxfp4" else None
    rows = [{"prompt": tiny.IDS, "contrast": tiny.CONTRAST, "target": [7]}]

    def answers(model):
        paths = model.expand(tiny.IDS, 7, contrast=tiny.CONTRAST)
        assert paths.error == pytest.approx(0, abs=1e-9)
        found = [
            paths.top(3),
            paths.graph(3),
            model.patch(rows, "L0H1", "L0H0 -> L1H1:Q"),
            model.heads(),
        ]
        found += [model.circuit(rows, edges=5, ablation="zero"), model.compose()]
        return [row.value for result in found for row in result]

    ours = answers(packed)
    copied = copy.deepcopy(packed) if kind == "mxfp4" else pickle.loads(pickle.dumps(packed))
    assert ours == pytest.approx(answers(copied))
    assert plain is None or ours == pytest.approx(answers(plain), abs=1e-6)
    packed.run(rows, output=tmp_path / "run.csv")
    assert pathsum.load(folder, dtype="float64").run(rows, output=tmp_path / "run.csv").prompts == 1


def test_a_packed_model_is_set_against_its_original(tmp_path):
    folder, _ = packed_folder("llama nf4", tmp_path)
    packed, plain = (pathsum.load(each, dtype="float64") for each in (folder, folder / "plain"))
    for own, other in ((packed, plain), (plain, packed)):
        paths = own.expand(tiny.IDS, 7, contrast_model=other)
        assert paths.ends == pytest.approx(
            [each.expand(tiny.IDS, 7).total for each in (own, other)]
        )
        assert paths.error == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("bits", ["nested", "int8"])
def test_a_packed_model_in_memory_and_an_adapter_on_it(folder_of, tmp_path, bits):
    theirs = packed_in_memory(folder_of("llama"), bits)
    assert_same_logits(pathsum.load(theirs), theirs, within=0.1)
    theirs.save_pretrained(tmp_path / "base")
    tuned = adapted(theirs, base_model_name_or_path=str(tmp_path / "base"))
    tuned.save_pretrained(tmp_path / "lora")
    for given in (tuned, tmp_path / "lora"):
        assert_same_logits(pathsum.load(given), tuned, within=0.1)


@pytest.mark.parametrize("bits", ["nf4", "nested"])
def test_weights_that_bitsandbytes_reorders_for_a_cpu_are_read_and_left_as_they_are(tmp_path, bits):
    sizes = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    theirs = packed_in_memory(tiny.save("llama", tmp_path, **sizes, **heads), bits)
    layers = [each for each in theirs.modules() if isinstance(each, bnb.nn.Linear4bit)]

    def held():
        return [(x.weight.data.tolist(), x.weight.quant_state.absmax.tolist()) for x in layers]

    before = held()
    plain = pathsum.load(with_avx512(theirs, True)).expand(tiny.IDS).activation("logits")
    assert held() == before
    assert all(layer.support_avx512bf16_for_cpu for layer in layers)

    for layer in layers:  # as its first forward pass does on such a CPU
        layer.weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(
            layer.weight.data, layer.weight.quant_state
        )
    reordered = held()
    assert reordered != before
    with pytest.MonkeyPatch.context() as patch:
        if not bnb.functional.has_avx512bf16():
            patch.setattr(live, "compare", lambda *_, **__: None)  # It could not run here.
        found = pathsum.load(theirs).expand(tiny.IDS).activation("logits")
    assert held() == reordered
    assert (found - plain).abs().max() < 0.05 * plain.std()


def test_smollm2_packed_by_bitsandbytes_gives_its_logits_and_stays_small(real_model, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    real_model(name)
    packed_in_memory(name, "nested").save_pretrained(tmp_path)
    theirs, model = (
        AutoModelForCausalLM.from_pretrained(tmp_path).dequantize(),
        pathsum.load(tmp_path),
    )
    assert_same_logits(model, theirs.float(), torch.tensor([[504, 3575, 282, 4649, 314]]), 1e-3)
    assert model.info().weights_bytes < 1.01 * (tmp_path / "model.safetensors").stat().st_size


@pytest.mark.parametrize("method", ["awq", "gptq", "compressed-tensors"])
def test_other_methods_are_refused_by_name(tmp_path, method):
    tiny.edit_config(tiny.save("llama", tmp_path), quantization_config={"quant_method": method})
    with pytest.raises(PathsumError, match=f"{method}.*original checkpoint"):
        pathsum.load(tmp_path)


def test_scales_that_are_missing_or_do_not_fit_are_refused(tmp_path):
    folder = rewrite(
        tiny.save("llama", tmp_path), as_fp8, quant_method="fp8", weight_block_size=[4, 4]
    )
    with pytest.raises(PathsumError, match="do not fit together"):
        pathsum.load(folder)
    rewrite(
        folder,
        lambda each: {name: x for name, x in each.items() if "scale" not in name},
        quant_method="fp8",
    )
    with pytest.raises(PathsumError, match="nothing says how to decode it"):
        pathsum.load(folder)
