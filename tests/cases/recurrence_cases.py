"""Seeded cases for GatedDeltaNet, each with its float64 results."""

from dataclasses import dataclass, fields

import numpy as np

from runtime.ops.gdn.reference import recur
from runtime.ops.routing import ROUTE_KEY
from tests.support import BFLOAT16, Graph

F32, F16 = np.float32, np.float16


@dataclass(frozen=True)
class RecurrenceCase:
    dtype: type
    lengths: tuple
    sizes: tuple = (2, 4, 32, 24)  # key heads, value heads, key size, value size
    rule: str = "gated_delta"
    layout: str = "batch"  # or "flat", "ragged", "packed"
    per_key: bool = False
    gate: str = "none"
    normalises: bool = False
    capture: int = 0
    strong: bool = False
    stateless: bool = False
    route: str | None = None

    def __str__(self):
        changed = [f"{f.name}={getattr(self, f.name)}" for f in fields(self)[2:] if getattr(self, f.name) != f.default]
        return "-".join([np.dtype(self.dtype).name, str(self.lengths), *changed]).replace(" ", "")

    def _numbers(self):
        """The feeds by token, and the same as the rule sees them after the activations."""
        random, (key_heads, heads, dk, dv), n = np.random.default_rng(sum(self.lengths)), self.sizes, sum(self.lengths)
        q, k = random.standard_normal((2, n, key_heads, dk))
        k = k if self.normalises else k / np.linalg.norm(k, axis=-1, keepdims=True)
        decay = -np.exp(random.normal(-3, 1.5, (n, heads, *[dk] * self.per_key)))
        decay[::5] = -30 if self.strong else decay[::5]
        raw = {"q": q, "k": k, "v": random.standard_normal((n, heads, dv))}
        raw = {name: array.astype(self.dtype) for name, array in raw.items()}
        raw |= {"decay": decay.astype(F32)} if "gated" in self.rule else {}
        raw |= {"beta": random.uniform(0, 1, (n, heads)).astype(F32)} if "delta" in self.rule else {}
        a_log, shift = random.normal(-1, 0.3, heads).astype(F32), random.normal(-2, 1, decay.shape[1:]).astype(F32)
        exact = {name: array.astype(np.float64) for name, array in raw.items()}
        if self.gate != "none":
            x, rate = exact["decay"] + shift, np.exp(a_log.astype(np.float64)).reshape(heads, *[1] * self.per_key)
            exact["decay"] = -rate * np.logaddexp(x, 0) if self.gate == "softplus" else -0.5 / (1 + np.exp(-rate * x))
            exact["beta"] = 1 / (1 + np.exp(-exact["beta"]))
        if self.normalises:
            exact |= {name: exact[name] / np.linalg.norm(exact[name], axis=-1, keepdims=True) for name in "qk"}
        state = random.standard_normal((len(self.lengths), heads, dv, dk)).astype(F32) * (not self.stateless)
        return raw, exact, state, (a_log, shift)

    def build(self):
        (raw, exact, state, gate), ends = self._numbers(), np.cumsum([0, *self.lengths])
        tokens = (len(self.lengths), -1) if self.layout == "batch" else (-1,)
        feeds = {name: array.reshape(*tokens, *array.shape[1:]) for name, array in raw.items()}
        if self.layout == "packed":
            feeds["q"] = np.concatenate([feeds.pop(name).reshape(ends[-1], -1) for name in "qkv"], -1)
        g = Graph()
        for name, array in feeds.items():
            g.like(name, array, dynamic=len(tokens))
        extra = {"offsets": ends.astype(np.int32)} if self.layout == "ragged" else {}
        extra |= {} if self.stateless else {"state": state}
        extra |= {"counts": np.full(len(self.lengths), 2, np.int32)} if self.capture else {}
        for name, array in extra.items():
            feeds[g.like(name, array, dynamic=1)] = array
        inputs = [name if name in feeds else None for name in ("q", "k", "v", "offsets", "decay", "beta", "state")]
        inputs += [*(gate if self.gate != "none" else (None, None)), "counts" if self.capture else None]
        attributes = {
            "update_rule": self.rule,
            "qk_l2_norm": int(self.normalises),
            "state_update_capacity": self.capture,
        }
        if self.gate != "none":
            attributes |= {"gate_activation": self.gate, "beta_activation": "sigmoid", "gate_lower_bound": -0.5}
        outputs = g.GatedDeltaNet(*inputs, outputs=3 if self.capture else 2, domain="com.microsoft", **attributes)
        if self.route:
            g.nodes[-1].metadata_props.add(key=ROUTE_KEY, value=f'{{"version": 1, "pinned": "{self.route}"}}')

        results, captured = [], []
        for request, span in enumerate(map(slice, ends, ends[1:])):
            own = {name: array[span] for name, array in exact.items()}
            gates = {"decay": own.get("decay"), "beta": own.get("beta")}
            results.append(
                recur(
                    query=own["q"],
                    key=own["k"],
                    value=own["v"],
                    **gates,
                    state=state[request],
                    scale=self.sizes[2] ** -0.5,
                )
            )
            if self.capture:
                parts = [
                    part[:2].reshape(len(part[:2]), -1) for part in (np.exp(own["decay"]), own["k"], results[-1][2])
                ]
                captured.append(
                    np.concatenate([np.pad(part, ((0, self.capture - len(part)), (0, 0))).ravel() for part in parts])
                )
        output = np.concatenate([result[0] for result in results])
        wanted = [output.reshape(*tokens, *output.shape[1:]), np.stack([result[1] for result in results])]
        return g.model(*outputs), feeds, wanted + [np.stack(captured)] * bool(self.capture) if captured else wanted


LENGTHS = (1, 63, 64, 65, 1000)
RECURRENCES = [
    *(RecurrenceCase(F32, (length,)) for length in LENGTHS),
    *(RecurrenceCase(F16, (length,), route="chunked") for length in LENGTHS),
    *(RecurrenceCase(F16, (length,)) for length in LENGTHS[1:]),
    RecurrenceCase(F16, (65,), route="recurrent"),
    RecurrenceCase(BFLOAT16, (1, 1, 1), (2, 4, 128, 128), gate="softplus", normalises=True, route="recurrent"),
    RecurrenceCase(F32, (1, 1), (1, 3, 36, 200), per_key=True, gate="sigmoid"),
    RecurrenceCase(F32, (1,), (2, 2, 256, 70), rule="linear", stateless=True),
    RecurrenceCase(F32, (1,), (1, 1, 8, 500), rule="delta"),
    RecurrenceCase(F32, (1,) * 70),
    RecurrenceCase(BFLOAT16, (130, 130), (1, 2, 128, 128), strong=True),
    RecurrenceCase(F16, (70, 0, 1, 129), (3, 3, 96, 192), layout="ragged", gate="softplus", normalises=True),
    RecurrenceCase(F16, (66, 66), (1, 2, 256, 72), layout="packed", rule="delta"),
    RecurrenceCase(BFLOAT16, (67,), (2, 2, 40, 8), rule="gated", stateless=True),
    RecurrenceCase(F16, (65, 65), layout="flat", rule="linear"),
    RecurrenceCase(F16, (23,), (1, 2, 64, 40), route="chunked"),
    RecurrenceCase(F16, (9,), (1, 33, 128, 40), route="chunked"),
    RecurrenceCase(F16, (9, 0, 15), (2, 2, 24, 34), layout="ragged", route="chunked"),
    RecurrenceCase(
        F32, (5, 1, 20), (2, 4, 10, 7), layout="ragged", per_key=True, gate="sigmoid", normalises=True, capture=3
    ),
    RecurrenceCase(F32, (19, 19), strong=True, capture=2),
]
