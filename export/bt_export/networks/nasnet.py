"""NASNet-A Mobile, assembled from timm's cells."""

from timm.models.nasnet import CellStem0, CellStem1, FirstCell, NormalCell, ReductionCell0, ReductionCell1
from torch import Tensor, nn
from torch.nn import functional

_STEM, _WIDTH, _CELLS = 32, 44, 4


class NasNetMobile(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv0 = nn.Sequential(nn.Conv2d(3, _STEM, 3, 2, bias=False), nn.BatchNorm2d(_STEM, eps=0.001))
        self.stem0, self.stem1 = CellStem0(_STEM, _WIDTH // 4, "same"), CellStem1(_STEM, _WIDTH // 2, "same")
        self.stages, self.reductions = nn.ModuleList(), nn.ModuleList()
        for stage in range(3):
            width = _WIDTH << stage
            before, given = (3 * width, 4 * width) if stage else (width, 2 * width)
            if stage:
                self.reductions.append(
                    (ReductionCell0, ReductionCell1)[stage - 1](before, width, before, width, "same")
                )
            lefts = [given] + [6 * width] * (_CELLS - 2)
            normal = (NormalCell(left, width, 6 * width, width, "same") for left in lefts)
            self.stages.append(nn.Sequential(FirstCell(before, width // 2, given, width, "same"), *normal))

    def forward_features(self, values: Tensor) -> Tensor:
        first = self.conv0(values)
        before = self.stem0(first)
        current = self.stem1(first, before)
        for stage, cells in enumerate(self.stages):
            if stage:
                current = self.reductions[stage - 1](current, before)
            for cell in cells.children():
                current, before = cell(current, before), current
        return functional.relu(current)
