"""The slow reference for Qwen3.5 and Gemma 4: every path, listed one by one from dense matrices.

It reads transformers' own config and tensors, and takes nothing from pathsum. Each layer is written
out token by token, in numbers that carry both runs and any small batch of changes. Every operation
passes a change on by its own rule: the secant in a contrast, and with gates held in a frozen run.
"""

from collections import defaultdict
from functools import partial

import torch
from torch.nn import functional


class Both:
    """`runs` is [2, *shape] and `changes` is [batch, *shape]. A frozen run is the same in both."""

    def __init__(self, runs, changes, frozen):
        self.runs, self.changes, self.frozen = runs, changes, frozen

    def linear(self, function):
        return Both(function(self.runs), function(self.changes), self.frozen)

    def carrying(self, changes=None):
        """The same numbers with other changes, or with none."""
        return Both(self.runs, 0 * self.runs[:1] if changes is None else changes, self.frozen)

    def __getitem__(self, index):
        return self.linear(lambda x: x[:, index])

    def __add__(self, other):
        return Both(self.runs + other.runs, self.changes + other.changes, self.frozen)

    def __mul__(self, other):
        if not isinstance(other, Both):
            return self.linear(lambda x: x * other)
        changes = self.runs.mean(0) * other.changes + other.runs.mean(0) * self.changes
        return Both(self.runs * other.runs, changes, self.frozen)

    def through(self, function):
        x, y = self.runs, function(self.runs)
        if self.frozen:
            return Both(y, self.changes * (y[0] / x[0]).nan_to_num(0, 0, 0), True)
        # Where the runs are equal, no path has a change to bring.
        return Both(y, self.changes * ((y[0] - y[1]) / (x[0] - x[1])).nan_to_num(0, 0, 0), False)

    def divided(self, eps, total=torch.mean):
        squares = (self * self).linear(partial(total, dim=-1, keepdim=True))
        inverse = squares.through(lambda x: (x + eps).rsqrt())
        return self * (inverse.carrying() if self.frozen else inverse)

    def softmax(self):
        p, log_p = self.runs.softmax(-1), self.runs.log_softmax(-1)
        weights = ((p[0] - p[1]) / (log_p[0] - log_p[1])).where((p[0] - p[1]).abs() > 1e-14, p[0])
        shift = (weights * self.changes).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True)
        return Both(p, weights * (self.changes - shift), self.frozen)


def stacked(rows):
    changes = torch.broadcast_tensors(*(row.changes for row in rows))
    return Both(torch.stack([row.runs for row in rows], 1), torch.stack(changes, 1), rows[0].frozen)


class Reference:
    def __init__(self, model):
        self.config = model.config.get_text_config()
        self.is_gemma = self.config.model_type.startswith("gemma")
        tensors = model.state_dict().items()
        self.tensors = {
            name.removeprefix("model.").removeprefix("language_model."): x.double()
            for name, x in tensors
        }

    def matrix(self, x, name, rows=slice(None)):
        y = x.linear(lambda each: each @ self.tensors[f"{name}.weight"][rows].T)
        bias = self.tensors.get(f"{name}.bias")
        return y if bias is None else Both(y.runs + bias[rows], y.changes, y.frozen)

    def norm(self, x, name):
        gain = self.tensors[f"{name}.weight"] + (0 if self.is_gemma else 1)
        return x.divided(self.config.rms_norm_eps) * gain

    def is_recurrent(self, layer):
        return self.config.layer_types[layer] == "linear_attention"

    def ports(self, layer):
        return "QKV" if self.is_gemma else "QKVWDG" if self.is_recurrent(layer) else "QKVG"

    def heads(self, layer):
        config = self.config
        return (
            config.linear_num_value_heads
            if self.is_recurrent(layer)
            else config.num_attention_heads
        )

    def layer_read(self, layer, port):
        kinds = self.config.layer_types
        own = len(kinds) - getattr(self.config, "num_kv_shared_layers", 0)
        if layer < own or port == "Q":
            return layer
        return max(n for n in range(own) if kinds[n] == kinds[layer])

    def head(self, layer, head, streams):
        """What one head adds before any norm on their sum, from the stream that each port reads."""
        read = {
            port: self.norm(x, f"layers.{self.layer_read(layer, port)}.input_layernorm")
            for port, x in streams.items()
        }
        recurrent = self.is_recurrent(layer)
        mixed = (self.memory if recurrent else self.attention)(layer, head, read)
        output = self.tensors[
            f"layers.{layer}.{'linear_attn.out' if recurrent else 'self_attn.o'}_proj.weight"
        ]
        return mixed.linear(lambda x: x @ output.chunk(self.heads(layer), 1)[head].T)

    def memory(self, layer, head, read):
        config, name = self.config, f"layers.{layer}.linear_attn"
        groups, k, r = (
            config.linear_num_key_heads,
            config.linear_key_head_dim,
            config.linear_value_head_dim,
        )
        each = config.linear_num_value_heads // groups
        group, place = divmod(head, each)
        channels = {
            "Q": (group * k, k),
            "K": ((groups + group) * k, k),
            "V": (2 * groups * k + head * r, r),
        }
        found = {port: ("qkv", *span) for port, span in channels.items()}
        found |= {"G": ("z", head * r, r), "W": ("b", head, 1), "D": ("a", head, 1)}
        if config.model_type == "qwen3_next":
            first = group * (2 * k + 2 * each * r)
            found = {
                "Q": ("qkvz", first, k),
                "K": ("qkvz", first + k, k),
                "V": ("qkvz", first + 2 * k + place * r, r),
                "G": ("qkvz", first + 2 * k + (each + place) * r, r),
                "W": ("ba", 2 * each * group + place, 1),
                "D": ("ba", 2 * each * group + each + place, 1),
            }
        at = {
            port: self.matrix(read[port], f"{name}.in_proj_{matrix}", slice(start, start + width))
            for port, (matrix, start, width) in found.items()
        }

        def convolved(port, t):
            start, width = channels[port]
            taps = self.tensors[f"{name}.conv1d.weight"][start : start + width, 0].T.flip(0)
            first, *others = (at[port][t - lag] * tap for lag, tap in enumerate(taps[: t + 1]))
            return sum(others, first).through(functional.silu)

        def column(x):
            return x.linear(lambda each: each[..., None])

        rate, bias = (
            self.tensors[f"{name}.A_log"][head].exp(),
            self.tensors[f"{name}.dt_bias"][head],
        )
        memory = Both(torch.zeros(2, k, r).double(), torch.zeros(1, k, r).double(), at["V"].frozen)
        outputs, over_keys = [], partial(torch.sum, dim=-2)
        for t in range(read["V"].runs.shape[1]):
            query, key = (column(convolved(port, t).divided(1e-6, torch.sum)) for port in "QK")
            memory = memory * column(
                at["D"][t].through(lambda a: (-rate * functional.softplus(a + bias)).exp())
            )
            error = convolved("V", t) + (memory * key).linear(over_keys) * -1
            written = at["W"][t].through(torch.sigmoid) * error
            memory = memory + key * written[None]
            outputs.append((memory * query).linear(over_keys) * k**-0.5)
        normed = stacked(outputs).divided(config.rms_norm_eps) * self.tensors[f"{name}.norm.weight"]
        return normed * at["G"].through(functional.silu)

    def attention(self, layer, head, read):
        config, kind = self.config, self.config.layer_types[layer]
        own, lent = (f"layers.{n}.self_attn" for n in (layer, self.layer_read(layer, "K")))
        r = len(self.tensors[f"{own}.q_norm.weight"])
        shared = (
            head * len(self.tensors[f"{lent}.k_proj.weight"]) // r // config.num_attention_heads
        )
        rows, first = slice(shared * r, shared * r + r), head * r * (1 if self.is_gemma else 2)
        queries = self.norm(
            self.matrix(read["Q"], f"{own}.q_proj", slice(first, first + r)), f"{own}.q_norm"
        )
        keys = self.norm(self.matrix(read["K"], f"{lent}.k_proj", rows), f"{lent}.k_norm")
        values = self.matrix(
            read["V"],
            f"{lent}.{'v' if f'{lent}.v_proj.weight' in self.tensors else 'k'}_proj",
            rows,
        )
        values = values.divided(config.rms_norm_eps) if self.is_gemma else values
        rope = config.rope_parameters[kind] if self.is_gemma else config.rope_parameters
        pairs = int(r * rope.get("partial_rotary_factor", 1)) // 2
        apart = r // 2 if self.is_gemma else pairs

        def turned(x):
            y = x.clone()
            for n in range(pairs):
                angles = torch.arange(x.shape[1]).double() * rope["rope_theta"] ** (-n / apart)
                a, b = x[..., n], x[..., n + apart]
                y[..., n] = a * angles.cos() - b * angles.sin()
                y[..., n + apart] = b * angles.cos() + a * angles.sin()
            return y

        queries, keys, outputs = queries.linear(turned), keys.linear(turned), []
        for t in range(queries.runs.shape[1]):
            seen = slice(
                max(t + 1 - config.sliding_window, 0) if kind == "sliding_attention" else 0, t + 1
            )
            scores = (keys[seen] * queries[t : t + 1]).linear(partial(torch.sum, dim=-1))
            pattern = (
                (scores * (1 if self.is_gemma else r**-0.5))
                .softmax()
                .linear(lambda x: x[..., None])
            )
            outputs.append((pattern * values[seen]).linear(partial(torch.sum, dim=-2)))
        if self.is_gemma:
            return stacked(outputs)
        gates = self.matrix(read["G"], f"{own}.q_proj", slice(first + r, first + 2 * r))
        return stacked(outputs) * gates.through(torch.sigmoid)

    def added_by_heads(self, layer, streams, changed=None):
        """`changed` is a head, one of its ports, and the changes that only that port is given."""
        each = []
        for head in range(self.heads(layer)):
            read = {
                port: streams[self.layer_read(layer, port)].carrying() for port in self.ports(layer)
            }
            if changed and changed[0] == head:
                read[changed[1]] = read[changed[1]].carrying(changed[2])
            each.append(self.head(layer, head, read))
        total = sum(each[1:], each[0])
        total.runs = total.runs + self.tensors.get(f"layers.{layer}.self_attn.o_proj.bias", 0)
        return (
            self.norm(total, f"layers.{layer}.post_attention_layernorm") if self.is_gemma else total
        )

    def gated(self, gate, other):
        """A frozen run gives half of the product to each factor."""
        function = (
            partial(functional.gelu, approximate="tanh") if self.is_gemma else functional.silu
        )
        hidden = gate.through(function) * other
        return hidden.carrying(hidden.changes / 2) if hidden.frozen else hidden

    def dense(self, x, name):
        hidden = self.gated(self.matrix(x, f"{name}.gate_proj"), self.matrix(x, f"{name}.up_proj"))
        return self.matrix(hidden, f"{name}.down_proj")

    def experts(self, x, name, scores, chosen, scales, routing):
        chances = scores.softmax(-1)
        shares = chances * (chances >= chances.topk(chosen).values[..., -1:])
        shares, outputs = shares / shares.sum(-1, keepdim=True) * scales, []
        inputs, downs = self.tensors[f"{name}.gate_up_proj"], self.tensors[f"{name}.down_proj"]
        for share, both, down in zip(shares.split(1, -1), inputs, downs, strict=True):
            gate, other = (x.linear(partial(functional.linear, weight=w)) for w in both.chunk(2))
            output = self.gated(gate, other).linear(partial(functional.linear, weight=down))
            outputs.append(output * self.share(share, x, routing))
        return sum(outputs[1:], outputs[0])

    def share(self, share, like, routing):
        return Both(share, (share[:1] - share[1:]) * routing, like.frozen)

    def mlp(self, layer, x, per_layer, routing=0):
        """All that a layer adds after its heads. With `routing`, the change in the shares is one too."""
        config, name = self.config, f"layers.{layer}"
        if not self.is_gemma:
            x, name = self.norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp"
            if f"{name}.gate.weight" not in self.tensors:
                return self.dense(x, name)
            scores, share = (
                self.matrix(x, f"{name}.gate"),
                self.matrix(x, f"{name}.shared_expert_gate"),
            )
            shared = self.dense(x, f"{name}.shared_expert") * self.share(
                share.runs.sigmoid(), x, routing
            )
            return shared + self.experts(
                x, f"{name}.experts", scores.runs, config.num_experts_per_tok, 1, routing
            )
        added = self.dense(self.norm(x, f"{name}.pre_feedforward_layernorm"), f"{name}.mlp")
        if config.enable_moe_block:
            routed = x.divided(config.rms_norm_eps) * self.tensors[f"{name}.router.scale"]
            scores = self.matrix(routed * config.hidden_size**-0.5, f"{name}.router.proj").runs
            read, scales = (
                self.norm(x, f"{name}.pre_feedforward_layernorm_2"),
                self.tensors[f"{name}.router.per_expert_scale"],
            )
            experts = self.experts(
                read, f"{name}.experts", scores, config.top_k_experts, scales, routing
            )
            added = self.norm(added, f"{name}.post_feedforward_layernorm_1")
            added += self.norm(experts, f"{name}.post_feedforward_layernorm_2")
        added = self.norm(added, f"{name}.post_feedforward_layernorm")
        if per_layer is None:
            return added
        hidden = self.gated(self.matrix(x + added, f"{name}.per_layer_input_gate"), per_layer)
        return added + self.norm(
            self.matrix(hidden, f"{name}.per_layer_projection"), f"{name}.post_per_layer_input_norm"
        )

    def per_layer(self, x, ids):
        """For each layer, with all of itself, or all of its change, as the change."""
        config = self.config
        if not (width := getattr(config, "hidden_size_per_layer_input", 0)):
            return [None] * config.num_hidden_layers
        projected = self.matrix(x, "per_layer_model_projection") * config.hidden_size**-0.5
        projected = projected.linear(lambda each: each.unflatten(-1, (-1, width)))
        rows = self.tensors["embed_tokens_per_layer.weight"][ids].unflatten(-1, (-1, width))
        both = (self.norm(projected, "per_layer_projection_norm").runs + rows * width**0.5) / 2**0.5
        return [Both(p, explained(p, x.frozen)[None], x.frozen) for p in both.unbind(2)]


def explained(runs, frozen):
    return runs[0] if frozen else runs[0] - runs[1]


def every_path(model, prompt, contrast, direction, view):
    """Each path's value by its name, and the target in both runs: a direction, at the last token."""
    plain, frozen = Reference(model), contrast is None
    ids, width, length = (
        torch.tensor([prompt, contrast or prompt]),
        plain.config.hidden_size,
        len(prompt),
    )
    embedded = plain.tensors["embed_tokens.weight"][ids] * (width**0.5 if plain.is_gemma else 1)
    x = Both(embedded, 0 * embedded[:1], frozen)
    basis = torch.eye(length * width).double().view(-1, length, width)
    # At each position: the vector of each path that has come to it.
    paths = [defaultdict(float) for _ in prompt]

    def enter(source, vectors):
        for j, vector in enumerate(vectors):
            if vector.abs().max() > 1e-12:
                paths[j][f"{source}@{j}"] = paths[j][f"{source}@{j}"] + vector

    def step(read, unit, changes):
        """`changes` are what the unit makes of the basis. With no unit, the paths keep their names."""
        for j, own in enumerate(read):
            for i, matrix in enumerate(changes.view(length, width, length, width)[j].unbind(1)):
                if own and matrix.any():
                    for name, vector in zip(
                        own, torch.stack(list(own.values())) @ matrix, strict=True
                    ):
                        longer = f"{name} > {unit}@{i}" if unit else name
                        paths[i][longer] = vector if unit else paths[i][longer] + vector

    def copied():
        return [dict(own) for own in paths]

    enter("input", explained(x.runs, frozen))
    streams, entered = [], []
    for layer, per_layer in enumerate(plain.per_layer(x, ids)):
        streams.append(x)
        entered.append(copied())
        added = plain.added_by_heads(layer, streams)
        biases = added.runs[0]
        for head in range(plain.heads(layer)):
            for port in "V" if frozen else plain.ports(layer):
                changes = plain.added_by_heads(layer, streams, (head, port, basis)).changes
                source = plain.layer_read(layer, port)
                step(entered[source], f"L{layer}H{head}{'' if frozen else f':{port}'}", changes)
                biases = biases - torch.tensordot(streams[source].runs[0].flatten(), changes, 1)
        if frozen:
            enter("input", biases)
        x, quiet = (x + added).carrying(), per_layer and per_layer.carrying()
        added = plain.mlp(layer, x.carrying(basis), quiet)
        step(copied(), f"M{layer}" if view == "step" else None, added.changes)
        enter("input", plain.mlp(layer, x, per_layer).changes[0])
        enter("routing", plain.mlp(layer, x, quiet, routing=1).changes[0])
        scale = float(plain.tensors.get(f"layers.{layer}.layer_scalar", 1))
        x = ((x + added) * scale).carrying()
        paths = [defaultdict(float, {name: v * scale for name, v in own.items()}) for own in paths]
    last = plain.norm(x[-1].carrying(torch.stack(list(paths[-1].values()))), "norm")
    values = (last.changes @ direction.double()).tolist()
    return dict(zip(paths[-1], values, strict=True)), (last.runs @ direction.double()).tolist()
