"""PLDA in a plain PyTorch loop: pseudo-labelling on a torchvision ResNet, with no OpenMMLab import.

    python examples/plain_pytorch.py SOURCE TARGET [STEPS]

Both directories hold one subdirectory per class, as torchvision's ImageFolder expects. The target's
labels are discarded, so any names do. The network starts from scratch, so nothing is downloaded.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, RandomSampler
from torchvision import datasets, models, transforms

from mmplda.core import ChannelMasking, Samples

BATCH_SIZE = 8


def train(source_root: str, target_root: str, steps: int) -> nn.Module:
    crop = transforms.Compose([transforms.RandomResizedCrop(64, (0.5, 1)), transforms.ToTensor()])
    source, target = (datasets.ImageFolder(root, crop) for root in (source_root, target_root))
    loaders = [
        DataLoader(
            images, BATCH_SIZE, sampler=RandomSampler(images, num_samples=steps * BATCH_SIZE)
        )
        for images in (source, target)
    ]
    model = models.resnet18(num_classes=len(source.classes))

    channels = {"layer3": 256, "layer4": 512}
    plda = ChannelMasking(channels, len(source.classes), ratio=0.2)  # 1. create
    plda.attach(model)  # 2. attach, after copying any teacher
    optimiser = torch.optim.SGD([*model.parameters(), *plda.parameters()], 0.01, momentum=0.9)

    for step, ((images, labels), (target_images, _)) in enumerate(zip(*loaders, strict=True), 1):
        with plda.masking() as features:  # 3. mask the student's passes
            logits, target_logits = model(torch.cat([images, target_images])).chunk(2)
        confidence, pseudo_labels = target_logits.detach().softmax(1).max(1)
        target_loss = F.cross_entropy(target_logits, pseudo_labels, reduction="none")
        loss = F.cross_entropy(logits, labels) + (target_loss * (confidence > 0.95)).mean()

        samples = {
            site: [
                Samples(batch[:BATCH_SIZE], labels, True),
                Samples(batch[BATCH_SIZE:], pseudo_labels, False),
            ]
            for site, (batch,) in features.items()
        }
        compute_modeller_loss, _ = plda.loss(samples)  # 4. train the modeller jointly
        optimiser.zero_grad()
        (loss + compute_modeller_loss).backward()
        optimiser.step()
        print(f"step {step}: loss {loss:.3f}, modeller {compute_modeller_loss:.3f}")
    return model.eval()  # outside masking() it is the bare network


if __name__ == "__main__":
    torch.manual_seed(0)
    train(sys.argv[1], sys.argv[2], int(sys.argv[3]) if len(sys.argv) > 3 else 100)
