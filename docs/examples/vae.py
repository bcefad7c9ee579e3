"""A variational autoencoder for pictures of rings, with a checkpoint to resume from."""

import argparse
import os

import engine as torch
import engine.nn.functional as F
from engine import nn
from engine.utils.data import DataLoader, TensorDataset

SIDE = 20


def rings(count):
    """Pictures with three causes: a ring's row, its column and its radius."""
    row, column, radius = torch.rand(3, count, 1, 1)
    axis = torch.linspace(-0.5, 1.5, SIDE)
    distance = torch.sqrt((axis[:, None] - row) ** 2 + (axis - column) ** 2)
    return torch.exp(-40 * (distance - 0.2 - 0.3 * radius) ** 2)


class VAE(nn.Module):
    def __init__(self, hidden=256, latent=8):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Flatten(), nn.Linear(SIDE * SIDE, hidden), nn.ReLU(), nn.Linear(hidden, 2 * latent)
        )
        self.decoder = nn.Sequential(
            nn.Linear(latent, hidden),
            nn.ReLU(),
            nn.Linear(hidden, SIDE * SIDE),
            nn.Sigmoid(),
            nn.Unflatten(1, (SIDE, SIDE)),
        )

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, dim=1)
        z = mean + torch.randn_like(mean) * torch.exp(0.5 * log_variance)
        return self.decoder(z), mean, log_variance


def negative_elbo(x, decoded, mean, log_variance):
    reconstruction = F.binary_cross_entropy(decoded, x, reduction="sum")
    divergence = 0.5 * torch.sum(mean.pow(2) + log_variance.exp() - log_variance - 1)
    return (reconstruction + divergence) / len(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=8192)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--out", default="vae.pt", help="resumed from, if it exists")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = DataLoader(TensorDataset(rings(args.samples)), args.batch_size, shuffle=True)
    model = VAE().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.9)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    done = 0
    if os.path.exists(args.out):
        checkpoint = torch.load(args.out, map_location=device)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        done = checkpoint["epoch"]

    for epoch in range(done + 1, args.epochs + 1):
        total = 0.0
        for (x,) in loader:
            x = x.to(device)
            loss = negative_elbo(x, *model(x))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() * len(x)
        scheduler.step()
        rate = scheduler.get_last_lr()[0]
        print(f"epoch {epoch}: loss {total / len(loader.dataset):.3f}, next rate {rate:.5f}")
        states = {name: part.state_dict() for name, part in parts.items()}
        torch.save({"epoch": epoch, **states}, args.out)

    with torch.no_grad():
        picture = model.decoder(torch.randn(1, 8, device=device))[0].cpu().numpy()
    for row in picture[::2]:
        print("".join(" .o@"[int(value * 3.99)] for value in row))


if __name__ == "__main__":
    main()
