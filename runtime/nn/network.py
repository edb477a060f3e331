"""The parts that architectures are made of. Each checks its tensors and adds operations to the plan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.native import operations
from rowloom.runtime.native.abi import Weights
from rowloom.runtime.native.operations import Buffer, Epilogue, Linear
from rowloom.runtime.nn.hyperparameters import MAX_EXPERTS, MAX_WIDTH, Hyperparameters
from rowloom.runtime.nn.plan import FLOAT, Plan
from rowloom.runtime.nn.rope import Pairing, Rope, scaled_rope
from rowloom.runtime.nn.weights import WeightStore
from rowloom.runtime.text.tokenizer import MAX_VOCABULARY

EMBEDDINGS = "token_embd.weight"


@dataclass(frozen=True)
class Normed:
    """An RMS norm of `x`, which whatever reads it computes on the way."""

    x: Buffer
    weights: int  # their address


class Scope:
    """The tensors under one prefix."""

    def __init__(self, sizes: Hyperparameters, weights: WeightStore, plan: Plan, prefix: str = "") -> None:
        self.sizes = sizes
        self._weights = weights
        self._plan = plan
        self._prefix = prefix

    def norm(self, name: str, x: Buffer) -> Normed:
        return Normed(x, self._vector(f"{name}.weight", x.width))

    def _has(self, name: str) -> bool:
        return self._prefix + name in self._weights

    def _vector(self, name: str, size: int) -> int:
        return self._weights.vector(self._prefix + name, size).ctypes.data

    def _linears(self, name: str, rows: Sequence[int], cols: int, biased: bool = True) -> list[Linear]:
        """The matrices stacked in one tensor, each with its part of the bias if the file has one."""
        matrices = self._weights.matrices(f"{self._prefix}{name}.weight", rows, cols)
        linears = [Linear(Weights.of(matrix)) for matrix in matrices]
        if biased and self._has(f"{name}.bias"):
            bias = self._vector(f"{name}.bias", sum(rows))
            for i, linear in enumerate(linears):
                linear.bias = bias + FLOAT * sum(rows[:i])
        return linears

    def _project(
        self,
        source: Buffer | Normed,
        linears: Sequence[Linear],
        results: Sequence[Buffer],
        epilogue: Epilogue = Epilogue.STORE,
        first_for_outputs: bool = False,
    ) -> None:
        x, norm = (source.x, source.weights) if isinstance(source, Normed) else (source, None)
        for linear, y in zip(linears, results, strict=True):
            linear.y = y
        job = operations.Project(
            x, norm, self.sizes.epsilon, epilogue, len(linears), first_for_outputs, tuple(linears)
        )
        self._plan.add(job, linears)


class Network(Scope):
    """A decoder-only transformer, from tokens to logits."""

    def __init__(self, sizes: Hyperparameters, weights: WeightStore, plan: Plan) -> None:
        super().__init__(sizes, weights, plan)
        self.vocabulary = weights.rows(EMBEDDINGS, MAX_VOCABULARY)
        self._tied: Tensor | None = None

    def rope(self, pairing: Pairing) -> Rope:
        return scaled_rope(self.sizes, self._weights, pairing)

    def embed(self, scale: float = 1.0) -> Buffer:
        """Start the residual stream."""
        if self._has("output.weight"):
            table = self._weights.table(EMBEDDINGS, self.vocabulary, self.sizes.width)
        else:
            table = self._tied = self._weights.matrices(EMBEDDINGS, [self.vocabulary], self.sizes.width)[0]
        x = self._plan.buffer("residual", self.sizes.width)
        self._plan.add(operations.Embed(Weights.of(table), scale, x))
        return x

    def layers(self) -> Iterator["Layer"]:
        return (Layer(self.sizes, self._weights, self._plan, index) for index in range(self.sizes.layers))

    def logits(self, source: Normed, cap: float = 0.0) -> None:
        if self._tied:
            output = [Linear(Weights.of(self._tied))]
        else:
            output = self._linears("output", [self.vocabulary], source.x.width)
        logits = Buffer(None, FLOAT * self.vocabulary, self.vocabulary)
        self._project(source, output, [logits])
        if cap:
            self._plan.add(operations.Cap(logits, cap))


class Layer(Scope):
    """One block. Its sublayers end in a `Product`, which `add` puts on the residual stream."""

    def __init__(self, sizes: Hyperparameters, weights: WeightStore, plan: Plan, index: int) -> None:
        super().__init__(sizes, weights, plan, f"blk.{index}.")
        self._index = index

    def attention(
        self, source: Normed, rope: Rope, head_norms: bool = False, window: int = 0, scale: float = 0.0
    ) -> "Product":
        """Grouped-query attention. `head_norms` puts an RMS norm on each query and key before RoPE."""
        sizes, plan = self.sizes, self._plan
        rows = [count * sizes.head_size for count in (sizes.heads, sizes.kv_heads, sizes.kv_heads)]
        if self._has("attn_qkv.weight"):
            linears = self._linears("attn_qkv", rows, sizes.width)
        else:
            parts = zip(("attn_q", "attn_k", "attn_v"), rows, strict=True)
            linears = [self._linears(name, [count], sizes.width)[0] for name, count in parts]
        q, k, v = map(plan.buffer, ("queries", "keys", "values"), rows)

        # Later tokens need only the keys and values of the last layer.
        last = self._index == sizes.layers - 1
        self._project(source, linears, [q, k, v], first_for_outputs=last)
        plan.for_outputs = last

        y, angles = plan.buffer("attended", q.width), plan.angles(rope)
        job = operations.Attend(sizes.heads, sizes.kv_heads, sizes.head_size, angles.width, rope.pairing)
        job.window, job.scale, job.epsilon = window, scale or sizes.head_size**-0.5, sizes.epsilon
        job.q, job.k, job.v, job.y, job.angles = q, k, v, y, angles
        if head_norms:
            job.q_norm = self._vector("attn_q_norm.weight", sizes.head_size)
            job.k_norm = self._vector("attn_k_norm.weight", sizes.head_size)
        plan.add_attention(job)
        return Product(self._linears("attn_output", [sizes.width], y.width)[0], y)

    def feed_forward(self, source: Normed, gate: Epilogue, stacked: bool = False) -> "Product":
        """down(activation(gate(x)) * up(x)). If `stacked`, the gate is the first half of `ffn_up`."""
        width, rows = self.sizes.width, self.sizes.count("feed_forward_length", MAX_WIDTH)
        if stacked:
            linears = self._linears("ffn_up", [rows, rows], width, biased=False)
        else:
            linears = [self._linears(name, [rows], width, biased=False)[0] for name in ("ffn_gate", "ffn_up")]
        hidden = self._plan.buffer("hidden", rows)
        self._project(source, linears, [hidden, hidden], gate)
        return Product(self._linears("ffn_down", [width], rows)[0], hidden)

    def add(self, x: Buffer, product: "Product", norm: str | None = None) -> None:
        """x += product, through the RMS norm of that name if one is given."""
        if norm is None:
            self._project(product.x, [product.linear], [x], Epilogue.ADD)
            return
        branch = self.norm(norm, self._plan.buffer("branch", x.width))
        self._project(product.x, [product.linear], [branch.x])
        self._plan.add(operations.AddNorm(branch.x, x, branch.weights, self.sizes.epsilon))

    def add_experts(self, source: Normed, rows: int) -> None:
        """source.x += the mean of the best experts' SwiGLU networks, weighted by the router's softmax."""
        sizes, plan, x = self.sizes, self._plan, source.x
        experts = sizes.count("expert_count", MAX_EXPERTS)
        used = sizes.count("expert_used_count", experts)

        def stack(name: str, rows: int, cols: int, role: str) -> Linear:
            first = self._weights.experts(f"{self._prefix}{name}.weight", experts, rows, cols)
            return Linear(Weights.of(first), first.data.size, None, plan.buffer(role, used * rows))

        router = self._linears("ffn_gate_inp", [experts], x.width, biased=False)
        gate, up = (stack(name, rows, x.width, "hidden") for name in ("ffn_gate_exps", "ffn_up_exps"))
        down = stack("ffn_down_exps", x.width, rows, "expert results")
        scores, normed = plan.buffer("scores", experts), plan.buffer("branch", x.width)
        ids, shares = plan.buffer("expert ids", used), plan.buffer("expert shares", used)
        self._project(source, router, [scores])
        job = operations.MixExperts(
            x, scores, normed, ids, shares, source.weights, sizes.epsilon, gate, up, down
        )
        plan.add(job, [gate, up], [down])


@dataclass(frozen=True)
class Product:
    """A matrix times `x`, not yet computed."""

    linear: Linear
    x: Buffer
