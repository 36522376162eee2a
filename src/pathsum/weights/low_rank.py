"""A matrix kept as two thin factors, so that a table of tokens by tokens is never built."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from pathsum.errors import PathsumError, check_count
from pathsum.progress import track

# A block of the product is used while it is still in the processor's cache.
_ROWS, _COLUMNS = 1024, 512
# A GPU is waited for after each block, so it gets few.
_COLUMNS_ON_A_GPU = 32_768
_WHOLE_ROWS = 128
_ROWS_IN_FLOAT64 = 4096


@dataclass(frozen=True, eq=False)
class LowRank:
    """The matrix left @ right. It multiplies with tensors and with its own kind."""

    left: Float[Tensor, "m r"]
    right: Float[Tensor, "r n"]

    def __post_init__(self) -> None:
        shapes = [list(getattr(factor, "shape", ())) for factor in (self.left, self.right)]
        if list(map(len, shapes)) != [2, 2] or shapes[0][1] != shapes[1][0]:
            raise PathsumError(f"The factors have shapes {shapes}, but must be [m, r] and [r, n].")

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[0], self.right.shape[1]

    @property
    def T(self) -> "LowRank":
        return LowRank(self.right.T, self.left.T)

    def dense(self) -> Float[Tensor, "m n"]:
        return self.left @ self.right

    def row(self, index: int) -> Float[Tensor, "n"]:
        return self.left[index] @ self.right

    def column(self, index: int) -> Float[Tensor, "m"]:
        return self.left @ self.right[:, index]

    def __matmul__(self, other: "LowRank | Tensor") -> "LowRank":
        if not isinstance(other, LowRank):
            return LowRank(self.left, self.right @ self._beside(other))
        middle = self.right @ self._beside(other.left)
        right = self._beside(other.right)
        if middle.shape[0] <= middle.shape[1]:
            return LowRank(self.left, middle @ right)
        return LowRank(self.left @ middle, right)

    def __rmatmul__(self, other: Tensor) -> "LowRank":
        return LowRank(self._beside(other) @ self.left, self.right)

    def norm(self) -> float:
        """The Frobenius norm."""
        # right @ left has the same eigenvalues but a different norm: do not swap.
        return float((_gram(self.left) * _gram(self.right.T)).sum().clamp(min=0).sqrt())

    def eigenvalues(self) -> Tensor:
        """The r eigenvalues that may differ from zero, as complex numbers."""
        if self.shape[0] != self.shape[1]:
            raise PathsumError(f"Only a square matrix has eigenvalues, and this is {self.shape}.")
        return torch.linalg.eigvals((self.right @ self.left).cpu())

    def svd(self) -> tuple[Float[Tensor, "m k"], Float[Tensor, "k"], Float[Tensor, "k n"]]:
        """U, S and Vh, as from torch.linalg.svd: the matrix is U @ diag(S) @ Vh."""
        q_left, r_left = torch.linalg.qr(self.left)
        q_right, r_right = torch.linalg.qr(self.right.T)
        u, s, vh = torch.linalg.svd(r_left @ r_right.T, full_matrices=False)
        return q_left @ u, s, vh @ q_right.T

    def largest(self, k: int) -> tuple[Float[Tensor, "k"], Int[Tensor, "k"], Int[Tensor, "k"]]:
        """The k most positive entries, exactly: their values, their rows and their columns.

        No entry exceeds its row's norm times its column's (Cauchy-Schwarz). With rows and columns
        sorted by norm, whole blocks fall below the k-th best entry and are never multiplied out.
        """
        check_count("k", k, 1_000_000)
        row_norms, column_norms = self._norms()
        row_norms, rows = row_norms.sort(descending=True)
        column_norms, columns = column_norms.sort(descending=True)
        column_norms = column_norms * (1 + 1e-3)  # for rounding in the decomposition
        left, right = self.left[rows], self.right.T[columns]
        best, places = left.new_empty(0), rows.new_empty(0, 2)
        threshold, step = -torch.inf, _COLUMNS if left.is_cpu else _COLUMNS_ON_A_GPU
        for top in track(range(0, len(left), _ROWS), "Searching the table"):
            reach = int((column_norms * row_norms[top] > threshold).sum())
            for start in range(0, reach, step):
                block = left[top : top + _ROWS] @ right[start : min(start + step, reach)].T
                hopeful = (block.amax(1) > threshold).nonzero()[:, 0]
                if len(hopeful):
                    width = block.shape[1]
                    values, flat = block[hopeful].flatten().topk(min(k, len(hopeful) * width))
                    found = [rows[top + hopeful[flat // width]], columns[start + flat % width]]
                    best, kept = torch.cat([best, values]).topk(min(k, len(best) + len(values)))
                    places = torch.cat([places, torch.stack(found, 1)])[kept]
                    threshold = float(best[-1]) if len(best) == k else threshold
        return best, places[:, 0], places[:, 1]

    def _beside(self, other: Tensor) -> Tensor:
        """On the device of the factors."""
        return other.to(self.left.device) if isinstance(other, Tensor) else other

    def _norms(self) -> tuple[Float[Tensor, "m"], Float[Tensor, "n"]]:
        """Of each row and column of factors that share the singular values evenly: the tightest."""
        u, s, vh = self.svd()
        return (u.square_() @ s).sqrt(), (s @ vh.square_()).sqrt()

    def __repr__(self) -> str:
        return f"<pathsum.LowRank {self.shape[0]} x {self.shape[1]}, rank {self.left.shape[1]}>"


def row_blocks(
    matrix: LowRank, description: str
) -> Iterator[tuple[slice, Float[Tensor, "rows n"]]]:
    """The whole product, a few rows at a time."""
    for top in track(range(0, len(matrix.left), _WHOLE_ROWS), description):
        rows = slice(top, top + _WHOLE_ROWS)
        yield rows, matrix.left[rows] @ matrix.right


def _gram(factor: Float[Tensor, "m r"]) -> Float[Tensor, "r r"]:
    pieces = (piece.cpu().double() for piece in factor.split(_ROWS_IN_FLOAT64))
    return torch.stack([piece.T @ piece for piece in pieces]).sum(0)
