"""Results over a file: mean paths, shares beside their tests, the map of the stream, and tensors."""

import json
import random
import statistics
from contextlib import suppress
from pathlib import Path

import pandas
import pytest
import torch
from distributed import LocalCluster

import pathsum
from pathsum import PathsumError
from pathsum.questions import chunks, outcomes, runs

import tiny

INPUTS, RELEASED = Path(__file__).parent / "inputs", Path(__file__).parent / "released"
FACTS = Path(__file__).parents[1] / "examples" / "facts.csv"


def rows(count=7, *, unequal=False, seed=0):
    """Subjects of one to three tokens, in prompts of differing lengths."""
    choose, found = random.Random(seed), []
    for n in range(count):
        subject = [str(t) for t in choose.sample(range(17, 23), 1 + n % 3)]
        rest = [str(t) for t in choose.sample(range(10, 17), 2 + n % 2)]
        other = [*subject[:-1], *([] if unequal and n % 3 else ["9"])]
        found.append(
            {
                "prompt": " ".join(["3", *subject, *rest]),
                "contrast": " ".join(["3", *other, *rest]),
                "target": [4 + n % 3],
                "versus": [8],
                "at_subject": f"2..{1 + len(subject)}",
                "group": "abc"[n % 3],
            }
        )
    return found


def mean_sum(model, some, pattern, options):
    total = 0.0
    for row in some:
        with suppress(PathsumError):  # It has no such position, or no such path.
            total += model.run([row], sums=[pattern], **options)[0].value
    return total / len(some)


KINDS = {
    "frozen": ("gpt2", {"pairs": False}),
    "steps": ("llama", {"pairs": False, "mlp": "step"}),
    "sources": ("gpt2", {"pairs": False, "mlp": "source"}),
    "pairs": ("llama", {}),
    "parallel": ("gpt_neox", {"mlp": "step"}),
    "normed": ("gemma2", {}),
    "edit": ("gpt2", {"pairs": False, "edit": "L0H1"}),
    "neuron": ("gpt2", {"target": "M1N3"}),
    "lens": ("gpt2", {"layer": 1}),
    "matching": ("gpt2", {"matching": "... > M0 > ..."}),
}


@pytest.mark.parametrize("unequal", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_mean_path_is_the_mean_of_its_names_sums_over_every_prompt(tiny_model, kind, unequal):
    name, options = KINDS[kind]
    model, some = tiny_model(name), rows(unequal=unequal)
    found = model.run(some, mean_top=4, top=2, **options)
    assert found.prompts == len(some)
    assert len(found.mean_paths) == 4
    sizes = [abs(row.value) for row in found.mean_paths]
    assert sizes == sorted(sizes, reverse=True)
    options = {key: value for key, value in options.items() if key != "matching"}
    for row in [*found.mean_paths, *found[-3:]]:
        assert row.value == pytest.approx(mean_sum(model, some, row.name, options), abs=1e-9)
        assert row.interval[0] <= row.value <= row.interval[1]


def test_mean_paths_between_two_models(tiny_model, folder_of):
    other = tiny.reference_model("gpt2")
    module = type(other).from_pretrained(folder_of("gpt2")).double()
    with torch.no_grad():
        module.transformer.h[0].attn.c_attn.weight *= 1.3
        module.transformer.wte.weight *= 1.1
    options = {"contrast_model": module, "pairs": False}
    found = tiny_model("gpt2").run(rows(3), mean_top=6, **options)
    for row in found.mean_paths:
        expected = mean_sum(tiny_model("gpt2"), rows(3), row.name, options)
        assert row.value == pytest.approx(expected, abs=1e-9)


def test_a_path_that_few_prompts_listed_is_not_overstated(tiny_model):
    found = tiny_model("gpt2").run(rows(), top=2, pairs=False)
    rare = [row for row in found if row.prompts < found.prompts]
    assert rare
    assert all(row.value != pytest.approx(row.when_listed) for row in rare)
    assert found.total == pytest.approx(found.constant + found.rest + sum(r.value for r in found))


@pytest.mark.parametrize("stop_in", ["_outcomes_of", "_values"])
def test_mean_paths_resume_from_either_pass(tiny_model, tmp_path, monkeypatch, stop_in):
    model, file = tiny_model("gpt2"), tmp_path / "out.csv"
    whole = model.run(rows(), mean_top=3)
    monkeypatch.setattr(runs, "_CHUNK", 3)
    work, calls = getattr(chunks, stop_in), []

    def stopping(*given):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return work(*given)

    monkeypatch.setattr(chunks, stop_in, stopping)
    with pytest.raises(KeyboardInterrupt):
        model.run(rows(), mean_top=3, output=file)
    stopped = pathsum.open_run(f"{file}.partial")
    assert not stopped.mean_paths
    assert "were not valued" in repr(stopped)
    for found in (model.run(rows(), mean_top=3, output=file), pathsum.open_run(file)):
        assert {row.name: row.value for row in found} == pytest.approx(
            {row.name: row.value for row in whole}, abs=1e-9
        )
    assert len(calls) == 4  # The chunk that was done was not done again.


def test_a_run_in_memory_has_the_rows_that_a_stored_one_has(tiny_model, tmp_path, monkeypatch):
    model, asked = tiny_model("gpt2"), {"by": "head", "sums": ["... > L1H0"]}
    model.run(rows(), output=tmp_path / "out.csv", **asked)
    stored = pandas.read_csv(tmp_path / "out.csv").dropna(subset="value")
    frame = model.run(rows(), **asked).by_prompt()
    for column in ("line", "prompt", "question", "name"):
        assert list(frame[column]) == list(stored[column])
    assert list(frame.value) == pytest.approx(list(stored.value), abs=1e-9)
    monkeypatch.setattr(outcomes, "MOST_KEPT", 20)
    with pytest.raises(PathsumError, match="Give `run` an `output=`"):
        model.run(rows(), **asked).by_prompt()


def test_a_cluster_itself_serves_as_a_client(folder_of):
    model = pathsum.load(folder_of("gpt2"), dtype="float64")
    options = {"processes": False, "n_workers": 1, "dashboard_address": None, "protocol": "inproc"}
    with LocalCluster(**options) as cluster:
        found = model.run(rows(), mean_top=3, client=cluster)
    assert [r.value for r in found] == pytest.approx(
        [r.value for r in model.run(rows(), mean_top=3)]
    )


ASKED = {"target": [4], "versus": [8]}
PROMPT, CONTRAST = "3 21 22 11 12", "3 21 9 11 12"


@pytest.mark.parametrize("contrast", [None, CONTRAST, "3 21 11 12"])
@pytest.mark.parametrize(
    "by",
    ["head", "through", "through,port", "token", "neuron", "neuron,position", "layer,position"],
)
def test_a_splits_test_is_what_patch_measures(tiny_model, by, contrast):
    model, asked = tiny_model("llama"), {**ASKED, "contrast": contrast}
    found = model.expand(PROMPT, **asked).split(by, top=5, test=True)
    tested = [row for row in found if row.measured is not None]
    assert len(tested) >= min(2, len(found) - 1)
    assert "measured change" in repr(found)
    for row in tested:
        if "@c" not in row.name and row.name[0] not in "(.":
            assert row.measured == pytest.approx(model.patch(PROMPT, row.name, **asked)[0].value)


@pytest.mark.parametrize(
    "more", [{}, {"mlp": "step"}, {"contrast": CONTRAST}, {"blank": 2, "metric": "logprob"}]
)
def test_paths_layers_and_nodes_are_tested_as_patch_does(tiny_model, more):
    model, asked = tiny_model("gpt2"), {**ASKED, **more}
    paths = model.expand(PROMPT, **asked)

    def patched(site):
        return pytest.approx(model.patch(PROMPT, site, **asked)[0].value, abs=1e-9)

    for row in paths.explain(12, test=True):
        if ">" in row.name:
            assert row.measured == patched(row.name)
        elif more.get("mlp") == "step":
            assert row.measured == patched(f"{row.name} -> logits")
    assert paths.split("layer", test=True)["L1"].measured == patched("L1H*, M1")
    graph = paths.graph(4, groups={"pair": "L1H0@-1, L1H1@-1"}, test=True)
    assert graph["target"].measured is None
    assert any(row.group for row in graph)
    for row in graph[:-1]:
        assert row.measured == patched(", ".join(member.name for member in row.members))


def test_a_step_by_its_keys_or_values_is_patched_only_for_its_own_position(tiny_model):
    """In the last layer, the last position is all that counts. In the first, its O shows the rest."""
    model, asked = tiny_model("gpt2"), {**ASKED, "contrast": CONTRAST}
    paths, theirs = model.expand(PROMPT, **asked), tiny.reference_model("gpt2")
    steps = [row for row in paths.explain(test=True).steps if row.measured is not None]
    assert {"K", "V"} & {row.port for row in steps}
    ids = [torch.tensor([[0, *map(int, text.split())]]) for text in (PROMPT, CONTRAST)]
    for row in steps:
        layer, head = (int(n) for n in row.name[1:].partition(":")[0].split("H"))
        attn = theirs.transformer.h[layer].attn
        own = slice(head * attn.head_dim, (head + 1) * attn.head_dim)
        start = "QKV".index(row.port) * attn.split_size
        port = slice(start + own.start, start + own.stop)
        other, plain = seen(theirs, attn.c_attn, ids[1]), seen(theirs, attn.c_proj, ids[0], 0)

        def replace_port(_, __, out, other=other, port=port):
            out[..., port] = other[..., port]

        def keep_one_position(_, given, plain=plain, at=row.position):
            return (torch.where(torch.arange(plain.shape[1])[:, None] == at, given[0], plain),)

        before = margin(theirs, ids[0])
        with (
            attn.c_attn.register_forward_hook(replace_port),
            attn.c_proj.register_forward_pre_hook(keep_one_position),
        ):
            assert row.measured == pytest.approx(margin(theirs, ids[0]) - before, abs=1e-6)


@torch.no_grad()
def margin(model, ids, **given):
    logits = model(ids, **given).logits[0, -1]
    return float(logits[4] - logits[8])


@torch.no_grad()
def seen(model, module, ids, argument=None):
    found = []

    def keep(_, given, out):
        found.append((out if argument is None else given[argument]).clone())

    with module.register_forward_hook(keep):
        model(ids)
    return found[0]


def test_a_mean_graphs_test_is_the_mean_patch(tiny_model):
    model, some = tiny_model("gpt2"), [row | {"at_subject": 2} for row in rows()]
    for row in model.graph(some, top=4, test=True)[:-1]:
        if row.position in (-1, "subject"):
            assert row.measured == pytest.approx(model.patch(some, row.name)[0].value, abs=1e-9)


def test_what_cannot_be_patched_is_refused_by_name(tiny_model):
    model = tiny_model("gpt2")
    paths = model.expand(PROMPT, **ASKED)
    for ask, cause in [
        (lambda: paths.split("order", test=True), "no sites of the model"),
        (lambda: paths.split("layer,position", matching="... > L1H0"), "of all paths"),
        (lambda: paths.query("L1H0").explain(test=True), "a head's attention"),
        (lambda: paths.graph(test="yes"), "True or False"),
        (lambda: model.expand(PROMPT, edit="L0H0").explain(test=True), "already those of a patch"),
    ]:
        with pytest.raises(PathsumError, match=cause):
            ask()


@pytest.mark.parametrize("name", ["gpt2", "llama", "gpt_neox"])
def test_the_map_of_the_stream_is_the_paths_that_are_there(tiny_model, name):
    paths = tiny_model(name).expand(PROMPT, contrast=CONTRAST, **ASKED)
    found = paths.split("layer,position")
    for j in (3, 4, 5):
        there = f"input@{j} > L1H*{{0,1}} or ... > L0H*@{j} > L1H*{{0,1}}"
        assert found[f"R1@{j}"].value == pytest.approx(paths.sum(there)[0].value, abs=1e-9)
    for layer in range(3):
        assert sum(r.value for r in found if r.layer == layer) == pytest.approx(paths.total)
    assert found["R1@1"].value == 0
    assert found.figure("positions")


def test_the_mean_map_has_the_parts_of_each_span(tiny_model):
    model, some = tiny_model("gpt2"), rows(6)
    found = model.run(some, by="layer,position", blank="@subject")
    expected = {"first": [], "middle": [], "last": []}
    for row in some:
        size = int(row["at_subject"][-1]) - 1
        paths = model.expand(row["prompt"], row["target"], row["versus"], blank=f"2..{size + 1}")
        each = [paths.split("layer,position")[f"R1@{2 + n}"].value for n in range(size)]
        for part, value in zip(expected, (each[0], sum(each[1:-1]), each[-1]), strict=True):
            expected[part].append(value)
    for part, values in expected.items():
        assert found[f"R1@subject.{part}"].value == pytest.approx(statistics.mean(values), abs=1e-9)
    labels = [label.get_text() for label in found.figure().axes[0].get_xticklabels()]
    assert labels[-1] == "-1"
    assert labels.index("subject.first") < labels.index("subject.last")


def test_causal_tracing_equals_hooks_on_transformers(tiny_model):
    model, theirs, some = tiny_model("gpt2"), tiny.reference_model("gpt2"), rows(3)
    options = {"blank": "@subject", "noise": 3}
    found = model.patch(
        some, "stream@*", reverse=True, each=True, target=[4], versus=[8], **options
    )
    for n, row in enumerate(some):
        ids, last = torch.tensor([[0, *map(int, row["prompt"].split())]]), 2 + n % 3
        alike = model.activations([row] * 3, "R0", second_run=True, **options)[n]
        noisy = alike - theirs.transformer.wpe.weight[: ids.shape[1]].detach()
        moved = (noisy - theirs.transformer.wte(ids)[0]).abs().sum(1) > 1e-6
        assert moved.nonzero()[:, 0].tolist() == list(range(2, last + 1))
        clean = seen(theirs, theirs.transformer.h[1], ids, 0)

        def restore(_, given, clean=clean, last=last):
            given[0][:, last] = clean[:, last]

        embedded = {"inputs_embeds": noisy[None].to(clean)}
        before = margin(theirs, None, **embedded)
        with theirs.transformer.h[1].register_forward_pre_hook(restore):
            change = margin(theirs, None, **embedded) - before
        assert found["R1@subject.last"].changes[n] == pytest.approx(change, abs=1e-6)


@pytest.mark.parametrize(
    "site", ["R1@-1", "M0@subject.last", "stream@-2..-1", "L1H*:Q@-1", "M1N*@-1", "logits@-1"]
)
@pytest.mark.parametrize("unequal", [False, True])
def test_a_files_tensors_are_each_prompts_own(tiny_model, site, unequal):
    model, some = tiny_model("llama"), rows(9, unequal=unequal)
    stacked = model.activations(some, site), model.covectors(some, site)
    for row, activation, covector in zip(some, *stacked, strict=True):
        own = site.replace("subject.last", row["at_subject"][-1])
        paths = model.expand(row["prompt"], row["target"], row["versus"], contrast=row["contrast"])
        torch.testing.assert_close(activation, paths.activation(own))
        # A row's named span decides how it lines up with a contrast of another length.
        alone = model.covectors([row], site)[0] if unequal else paths.covector(own)
        torch.testing.assert_close(covector, alone)


def test_a_files_activations_are_those_of_transformers(tiny_model):
    model, theirs, some = tiny_model("llama"), tiny.reference_model("llama"), rows()
    for key, second in (("prompt", False), ("contrast", True)):
        for row, x in zip(some, model.activations(some, "R1@-1", second_run=second), strict=True):
            ids = torch.tensor([[0, *map(int, row[key].split())]])
            expected = theirs(ids, output_hidden_states=True).hidden_states[1][0, -1]
            torch.testing.assert_close(x, expected.detach().to(x), atol=1e-5, rtol=1e-5)


def test_tensors_never_lose_a_row_or_mix_shapes(tiny_model):
    model = tiny_model("gpt2")
    with pytest.raises(PathsumError, match=r"on line 2\. Name one position"):
        model.activations(rows(), "R1@subject")
    with pytest.raises(PathsumError, match="Position 6 does not exist"):
        model.activations(rows(), "R1@6")
    with pytest.raises(PathsumError, match="Every row must be used, and line 2"):
        model.activations(["3 4 5 6", "3"], "R1@3")


@pytest.mark.parametrize("find", ["circuit", "neurons"])
def test_a_second_file_or_a_column_judges_what_the_others_chose(tiny_model, tmp_path, find):
    ask, size = getattr(tiny_model("gpt2"), find), {"edges" if find == "circuit" else "top": 16}
    first, second, file = rows(6), rows(4, seed=1), tmp_path / "kept.json"
    ask(first, holdout=0, output=file, **size)
    expected = ask(second, keep=file)
    marked = [row | {"split": "Train"} for row in first] + [
        row | {"split": "test"} for row in second
    ]
    named = [row | {"split": n} for n, some in enumerate((first, second)) for row in some]
    for found in (
        ask(first, judge=second, **size),
        ask(marked, holdout_by="Split", **size),
        ask(named, holdout_by="split=1", **size),
    ):
        held = found.held_out if find == "circuit" else found.to_dict()
        assert held["faithfulness"] == pytest.approx(expected.faithfulness, abs=1e-9)
        assert held["curve"][-1]["interval"] == pytest.approx(expected.curve[-1]["interval"])
        assert len(held["curve"]) > 2
        assert found.figure("faithfulness").axes[0].collections
    assert "are no fair test" in repr(ask(first, judge=first[:2], **size))
    assert "Held out: the 2 rows whose group is" in repr(ask(first, holdout_by="group", **size))
    for options, cause in [
        ({"holdout_by": "kind"}, 'no column "kind"'),
        ({"holdout_by": "group=z"}, 'and no "z"'),
        ({"holdout_by": "group=a,b,c"}, "must choose"),
        ({"judge": second, "holdout": 0.5}, "Leave out"),
        ({"judge": second, "keep": file}, "only measured"),
    ]:
        with pytest.raises(PathsumError, match=cause):
            ask(first, **options)


def test_a_saved_set_of_neurons_opens_and_a_wrong_one_is_refused(tiny_model, tmp_path):
    model, file = tiny_model("gpt2"), RELEASED / "neurons-1.json"
    found = model.neurons(rows(), keep=file)
    assert [row.name for row in found] == json.loads(file.read_text())["neurons"]
    written = model.neurons(rows(), keep=", ".join(row.name for row in found))
    assert written.faithfulness == found.faithfulness
    for change, cause in [
        ({"version": 2}, "has the version 2"),
        ({"shape": {}}, "another shape"),
        ({"neurons": ["M0N99999"]}, "is no neuron"),
        ({"format": "x"}, "not a set of neurons"),
    ]:
        (tmp_path / "bad.json").write_text(json.dumps(json.loads(file.read_text()) | change))
        with pytest.raises(PathsumError, match=cause):
            model.neurons(rows(), keep=tmp_path / "bad.json")


def test_a_file_of_scores_can_be_read_by_signed_score(tiny_model, tmp_path):
    scores = {"a1.h0->logits": 1.0, "a1.h1->logits": -3.0, "m1->logits": 2.0}
    file = tmp_path / "scores.json"
    file.write_text(json.dumps({"edges": {name: {"score": x} for name, x in scores.items()}}))
    for signed, senders in ((True, {"L1H0", "M1"}), (False, {"L1H1", "M1"})):
        found = tiny_model("gpt2").circuit(rows(), keep=file, edges=2, signed=signed)
        assert {edge.sender for edge in found.edges} == senders


@pytest.mark.parametrize("target", ["probe", "lens", "M1N3"])
def test_patch_measures_a_target_within_the_model_as_hooks_do(tiny_model, target):
    model, theirs = tiny_model("gpt2"), tiny.reference_model("gpt2")
    blocks, ids = theirs.transformer.h, torch.tensor([[0, *map(int, PROMPT.split())]])
    probe = torch.randn(theirs.config.n_embd, generator=torch.Generator().manual_seed(0)).double()
    asked = {"probe": {"target": probe, "layer": 1}, "lens": ASKED | {"layer": 1}}

    @torch.no_grad()
    def read():
        if target == "M1N3":
            return float(seen(theirs, blocks[1].mlp.act, ids)[0, -1, 3])
        stream = seen(theirs, blocks[1], ids, 0)[0, -1]
        logits = theirs.lm_head(theirs.transformer.ln_f(stream))
        return float(stream.double() @ probe if target == "probe" else logits[4] - logits[8])

    found, before = model.patch(PROMPT, "M0", **asked.get(target, {"target": target})), read()
    with blocks[0].mlp.register_forward_hook(lambda _, __, out: out * 0):
        after = read()
    assert model.expand(PROMPT, **asked.get(target, {"target": target})).total == pytest.approx(
        found.total
    )
    assert (found.total, found[0].after) == pytest.approx((before, after), abs=1e-5)


def test_a_metric_can_see_its_row(tiny_model):
    model, some = tiny_model("gpt2"), rows()

    def own(logits, row):
        return logits[row["target"][0]] - logits[8]

    assert model.patch(some, "L0H1", metric=own)[0].changes == pytest.approx(
        model.patch(some, "L0H1")[0].changes
    )
    with pytest.raises(PathsumError, match="The metric asked for 'gold'"):
        model.patch(some, "L0H1", metric=lambda logits, row: logits[row["gold"]])


STEER = 'patch gpt2 "I think that this film is" --target " great" --versus " terrible"'


@pytest.mark.parametrize(
    ("site", "ablation", "vector", "expected"),
    [
        ("R6@-1..", "add", "steer", 0.5450),
        ("R6@1..3", "add", "steer_per_position", 0.8636),
        ("head", "remove", "steer", 2.8097),
        ("head, mlp", "remove", "steer", 0.7609),
        ("A6", "add", "steer", -0.8186),
    ],
)
def test_steering_gives_what_hooks_on_transformers_gave(
    gpt2, shell, site, ablation, vector, expected
):
    more = ["--generate", 8] if site.endswith("..") else []
    found = shell.json(
        STEER, site, "--ablation", ablation, "--vector", INPUTS / f"{vector}.npy", *more
    )
    assert found["rows"][0]["after"] == pytest.approx(expected, abs=1e-3)
    assert not more or found["rows"][0]["generated"] == [" a bit of a joke. I'm"]


def test_a_mean_for_each_position(gpt2):
    prompts = ["The keys to the cabinet", "The dogs by the gate", "The boy near the cars"]
    found = gpt2.patch(prompts, "M5", ablation="position_mean", target=" are", versus=" is")
    assert found[0].after == pytest.approx(0.8564, abs=1e-3)


@pytest.mark.parametrize(
    ("file", "columns", "totals"),
    [
        ("long_form.tab", "prompt=prefix,target=form", [3.6338, 4.2265]),
        ("whole_sentences.jsonl", "prompt=,target=good,versus=bad", [4.9606, 9.0871]),
        (
            "keyed_rows.json",
            "prompt={key} is a city in,target=Country",
            [14.5596, 11.9585, 15.4635],
        ),
    ],
)
def test_common_shapes_of_file(gpt2, file, columns, totals):
    for found in (
        gpt2.run(INPUTS / file, columns=columns),
        gpt2.patch(INPUTS / file, "L9H9", columns=columns),
    ):
        assert [each["total"] for each in found.totals] == pytest.approx(totals, abs=1e-3)


def test_a_list_of_messages_is_one_prompt_in_every_method(real_model):
    model = real_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Name a colour."},
    ]
    total = model.expand(chat, chat=True).total
    for found in (model.run(chat, chat=True), model.patch(chat, "M29", chat=True)):
        assert (found.prompts, found.total) == (1, pytest.approx(total, abs=1e-3))
    assert len(model.activations(chat, "R3@-1", chat=True)) == 1


def test_a_mean_path_pasted_back_gives_its_mean_though_some_prompts_lack_it(tiny_model):
    model, some = tiny_model("gpt2"), rows()
    found = model.run(some, mean_top=30, pairs=False)
    names = [row.name for row in found]
    pasted = model.run(some, sums=names, pairs=False)
    assert any("@-6" in name or "@-7" in name for name in names)
    assert (pasted.prompts, pasted.skipped) == (len(some), [])
    assert [row.value for row in pasted] == pytest.approx([row.value for row in found], abs=1e-9)
    with pytest.raises(PathsumError, match="no position named subjct"):
        model.run(some, sums=["input@subjct > L1H0@-1"])


def test_rows_with_classes_are_no_pairs_and_a_lost_row_joins_none(gpt2, tmp_path):
    file = tmp_path / "rows.csv"
    file.write_text("prompt,sentiment\nI loved it,good\nI hated it,bad\nSuperb,good\nDull,bad\n")
    assert len(gpt2.activations(file, "R3@-1")) == 4
    lines = [
        "keys, are,correct",
        "keys, is,wrong",
        "key, are,wrong",
        "dogs, are,correct",
        "dogs, is,wrong",
    ]
    file.write_text("\n".join(["prompt,target,class", *(f"The {line}" for line in lines)]))
    found = gpt2.run(file)
    assert ([each["line"] for each in found.totals], found.skipped[0]["line"]) == ([2, 5], 4)
    with pytest.raises(PathsumError, match="file of whole sentences"):
        gpt2.activations(
            INPUTS / "whole_sentences.jsonl", "R3@-1", columns="prompt=,target=good,versus=bad"
        )
    assert gpt2.activations(FACTS.with_name("names.csv"), "R3@changed").shape == (4, 1, 768)


def named_rows():
    """Position -4 is the subject's in some prompts, and only some subjects have a middle."""
    return [
        {"prompt": prompt, "at_subject": subject, "target": [4]}
        for prompt, subject in [
            ("3 17 10 11", "2"),
            ("3 9 17 18 19 11", "3..5"),
            ("17 18 5", "1..2"),
        ]
    ]


def test_a_printed_position_means_the_same_when_it_is_typed(tiny_model):
    model, some = tiny_model("gpt2"), named_rows()
    split = model.run(some, by="token")
    assert {"input@-2.only", "input@-1", "input@subject"} <= {row.name for row in split}
    assert split["input@-2"] is split["input@-2.only"]
    typed = model.run(
        some, sums=[f"{name} > ..." for name in (*(r.name for r in split), "input@-2")]
    )
    assert typed.prompts == 3
    for row in split:
        assert typed[f"{row.name} > ..."].value == pytest.approx(row.value, abs=1e-9)
    assert typed["input@-2 > ..."].value != pytest.approx(split["input@-2.only"].value)

    sweep = model.patch(some, "R1@*", each=True)
    assert {"R1@subject.middle.only", "R1@subject.last"} <= {row.name for row in sweep}
    again = model.patch(some, *(row.name for row in sweep))
    assert [row.changes for row in again] == [pytest.approx(row.changes) for row in sweep]
    assert {row.name for row in sweep} <= {row.name for row in model.run(some, by="layer,position")}

    nodes = model.graph(some, top=8, test=True).rows
    assert any(row.name.endswith(".only") for row in nodes)
    nodes = [row for row in nodes if row.measured is not None]
    again = model.patch(some, *(row.name for row in nodes))
    assert [row.value for row in again] == pytest.approx([row.measured for row in nodes])
    with pytest.raises(PathsumError, match="is no row's position"):
        model.patch(some, "R1@1..2.only")
    with pytest.raises(PathsumError, match="no position named subjct"):
        model.patch(some, "R1@subjct.only")
    with pytest.raises(PathsumError, match="no position named subjct"):
        model.run(some, sums=["input@subjct.only > ..."])


def test_a_span_with_no_middle_is_never_taken_for_zero(tiny_model):
    model, some = tiny_model("gpt2"), named_rows()
    with pytest.raises(PathsumError, match="no middle"):
        model.expand(tiny.IDS).sum("input@1..2.middle > ...")
    for found in (
        model.patch(some, "R1@subject.middle"),
        model.run(some, sums=["input@subject.middle > ..."]),
    ):
        assert [skip["line"] for skip in found.skipped] == [1, 3]
        assert "@subject has no middle" in found.skipped[0]["cause"]
    for found in (
        model.patch(some[::2], "R1@*", each=True),
        model.run(some[::2], by="layer,position"),
    ):
        assert {row.name for row in found if row.name.startswith("R1@subject")} == {
            "R1@subject.first",
            "R1@subject.last",
        }


@pytest.mark.parametrize(
    ("option", "asked"),
    [("narrowed", {"by": "token"}), ("needs_middle", {"sums": ["input@subject.middle > ..."]})],
)
def test_a_run_whose_names_meant_something_else_opens_and_is_not_resumed(
    tiny_model, tmp_path, monkeypatch, option, asked
):
    model, file, stored = tiny_model("gpt2"), tmp_path / "run.csv", runs._stored_options
    with monkeypatch.context() as patched:
        patched.setattr(
            runs, "_stored_options", lambda *a: {k: v for k, v in stored(*a).items() if k != option}
        )
        patched.setattr("pathsum.many.store.Store.finish", lambda *_: None)
        before = model.run(named_rows(), output=file, **asked)
    with pytest.raises(PathsumError, match=rf"other options \({option}\)"):
        model.run(named_rows(), output=file, **asked)
    assert pathsum.open_run(f"{file}.partial").rows == before.rows


def test_the_column_to_hold_out_by_is_not_called_unused(tiny_model):
    some = [row | {"remark": "x"} for row in rows(6)]
    found = tiny_model("gpt2").neurons(some, top=2, holdout_by="Group=a")
    assert any("Not used: remark." in note for note in found.notes)


def test_mean_paths_that_could_be_one_path_leave_no_rest(tiny_model):
    """The subject is the last token of the first prompt, which has that path under both names."""
    some = [
        {"prompt": prompt, "at_subject": "2", "target": [4]} for prompt in ("3 17 10", "3 9 17 18")
    ]
    found = tiny_model("gpt2").run(some, mean_top=100)
    assert {"input@subject > L0H0@-1", "input@-1 > L0H0@-1"} <= {row.name for row in found}
    assert found.rest is None
