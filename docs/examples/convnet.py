"""A convolutional net that tells discs, squares and crosses apart in noisy pictures."""

import argparse

import numpy as np

import engine as torch
import engine.nn.functional as F
from engine import nn
from engine.utils.data import DataLoader, Dataset, random_split


class Shapes(Dataset):
    classes = ("disc", "square", "cross")

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        random = np.random.default_rng(index)
        label, radius = index % len(self.classes), random.uniform(4, 8)
        y, x = np.abs(np.mgrid[:28, :28] - random.uniform(8, 20, (2, 1, 1)))
        square = np.maximum(x, y) < radius
        shape = [np.hypot(x, y) < radius, square, square & (np.minimum(x, y) < 1.5)][label]
        pixels = (150 * shape + random.uniform(0, 105, shape.shape)).astype(np.uint8)
        image = torch.from_numpy(pixels).float().div(255).unsqueeze(0)
        return (image - 0.3) / 0.2, label


class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 16, kernel_size=3, padding=1, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
            nn.Conv2d(16, 32, kernel_size=3, padding=1),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
        )
        self.dropout = nn.Dropout(0.25)
        self.classifier = nn.Linear(32 * 7 * 7, classes)

    def forward(self, x):
        x = self.features(x)
        return self.classifier(self.dropout(x.view(x.size(0), -1)))


def train(model, loader, optimizer, scheduler, device):
    model.train()
    running_loss = 0.0
    for images, labels in loader:
        images, labels = images.to(device), labels.to(device)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        scheduler.step()
        running_loss += loss.item()
    return running_loss / len(loader)


@torch.no_grad()
def evaluate(model, loader, device):
    model.eval()
    correct = 0
    for images, labels in loader:
        _, predicted = torch.max(model(images.to(device)), 1)
        correct += (predicted == labels.to(device)).sum().item()
    return correct / len(loader.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=5120)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--out", default="convnet.pt")
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    train_set, test_set = random_split(Shapes(args.samples), [0.8, 0.2])
    options = {"batch_size": args.batch_size, "num_workers": args.workers}
    train_loader = DataLoader(train_set, shuffle=True, drop_last=True, **options)
    test_loader = DataLoader(test_set, **options)

    model = Net(len(Shapes.classes)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, max_lr=0.03, epochs=args.epochs, steps_per_epoch=len(train_loader)
    )
    for epoch in range(1, args.epochs + 1):
        loss = train(model, train_loader, optimizer, scheduler, device)
        accuracy = evaluate(model, test_loader, device)
        print(f"epoch {epoch}: loss {loss:.4f}, accuracy {accuracy:.4f}")
    torch.save(model.state_dict(), args.out)


if __name__ == "__main__":
    main()
