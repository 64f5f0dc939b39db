"""The voxel grid of a volume: how it is sliced, and how another volume is aligned to it."""

from dataclasses import dataclass
from itertools import product

import numpy as np

_MAX_MISALIGNMENT = 0.4  # voxels, at any corner of the grid


@dataclass(frozen=True, eq=False)
class Grid:
    """The geometry of an array that is indexed by (i, j, k), as in NIfTI.

    Attributes:
        affine: The 4×4 matrix from (i, j, k, 1) to RAS millimetres, or None if it is not stated.
        axes: The array's axes that are the slices, the rows and the columns.
        steps: For the rows and the columns, -1 if they are reversed along their axis, else 1.
    """

    shape: tuple[int, ...]
    affine: np.ndarray | None = None
    axes: tuple[int, ...] = (2, 1, 0)
    steps: tuple[int, ...] = (1, 1)

    def view_slices(self, voxels: np.ndarray) -> np.ndarray:
        """Returns an N×H×W view of an I×J×K array. Any further axes stay last."""
        return np.moveaxis(voxels, self.axes, (0, 1, 2))[:, :: self.steps[0], :: self.steps[1]]

    def get_corners(self) -> np.ndarray:
        """Returns the 4×8 homogeneous indices of the corner voxels."""
        return np.transpose(list(product(*((0, size - 1) for size in self.shape), [1])))

    def describe(self) -> str:
        """Returns the shape and the extent, for an error message."""
        text = f"{'×'.join(map(str, self.shape))} voxels"
        if self.affine is None:
            return text
        corners = (self.affine @ self.get_corners())[:3]
        bounds = np.round([corners.min(1), corners.max(1)], 2) + 0  # adding 0 turns -0 into 0
        low, high = (", ".join(f"{value:g}" for value in bound) for bound in bounds)
        return f"{text} from ({low}) to ({high}) mm"

    def align_voxels(self, voxels: np.ndarray, grid: "Grid") -> np.ndarray | None:
        """Returns ``voxels``, which lie on ``grid``, in this grid's axis order and directions.

        Returns None if the grids cover different voxels. Without two affines, indices are matched.
        """
        if self.affine is not None and grid.affine is not None:
            from nibabel import orientations

            mapping = np.linalg.solve(self.affine, grid.affine)
            orientation = orientations.io_orientation(mapping)
            mapping = mapping @ orientations.inv_ornt_aff(orientation, grid.shape)
            corners = self.get_corners()
            if np.abs(mapping @ corners - corners).max() > _MAX_MISALIGNMENT:
                return None
            voxels = orientations.apply_orientation(voxels, orientation)
        return voxels if voxels.shape[:3] == self.shape else None
