import torch
from torch import nn
from torch.nn import functional as F


class Ordinary(nn.Module):
    """The blocks of ResNet, DenseNet, SENet and MobileNet, as people write them."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), nn.GroupNorm(4, 16), nn.LeakyReLU(0.1))
        self.main = nn.Sequential(nn.Conv2d(16, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16))
        self.grow = nn.Sequential(nn.BatchNorm2d(16), nn.ReLU6(True), nn.Conv2d(16, 5, 1))
        self.depthwise = nn.Sequential(nn.Conv2d(21, 21, 3, 2, 1, groups=21), nn.Hardswish(True))
        self.dense_gate = nn.Sequential(nn.Linear(21, 4), nn.ReLU(), nn.Linear(4, 21), nn.Sigmoid())
        self.conv_gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(21, 21, 1), nn.Hardsigmoid()
        )
        self.head = nn.Linear(42, 3)

    def forward(self, x):
        x = self.stem(x)
        out = self.main(x)
        out += x
        x = F.relu(out, inplace=True)
        x = self.depthwise(torch.cat([x, self.grow(x)], 1))
        items, channels, _, _ = x.size()
        x = x * self.dense_gate(x.mean((2, 3))).view(items, channels, 1, 1).expand_as(x)
        x = self.conv_gate(x) * x
        x = x + x * self.dense_gate(x.amax((2, 3)))[:, :, None, None]
        pooled = F.adaptive_avg_pool2d(x, 1).squeeze(-1).squeeze(-1)
        return self.head(torch.cat([pooled, x.amax((2, 3))], dim=1))
