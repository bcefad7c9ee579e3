"""A character LSTM that learns a text, by default some of Python's own source, and continues it."""

import argparse
from pathlib import Path

import engine as torch
import engine.nn.functional as F
from engine import nn, optim
from engine.utils.data import DataLoader, Dataset


class Characters(Dataset):
    def __init__(self, text, length):
        self.alphabet, self.length = sorted(set(text)), length
        self.codes = {character: code for code, character in enumerate(self.alphabet)}
        self.data = torch.tensor([self.codes[character] for character in text], dtype=torch.long)

    def __len__(self):
        return (len(self.data) - 1) // self.length

    def __getitem__(self, index):
        chunk = self.data[index * self.length : (index + 1) * self.length + 1]
        return chunk[:-1], chunk[1:]


class CharRNN(nn.Module):
    def __init__(self, vocabulary, hidden, layers):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, hidden)
        self.lstm = nn.LSTM(hidden, hidden, layers, batch_first=True)
        self.head = nn.Linear(hidden, vocabulary)

    def forward(self, x, state=None):
        output, state = self.lstm(self.embedding(x), state)
        return self.head(output), state


@torch.no_grad()
def sample(model, dataset, prompt, count, device, temperature=0.7):
    model.eval()
    x, state = torch.LongTensor([[dataset.codes[character] for character in prompt]]), None
    for _ in range(count):
        logits, state = model(x.to(device), state)
        x = torch.multinomial(F.softmax(logits[:, -1] / temperature, dim=-1), num_samples=1)
        prompt += dataset.alphabet[x.item()]
    return prompt


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=argparse.__file__)
    parser.add_argument("--length", type=int, default=32)
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--generate", type=int, default=300, help="characters")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    text = args.text.read_text(encoding="utf-8")
    dataset = Characters(text, args.length)
    loader = DataLoader(dataset, batch_size=args.batch_size, shuffle=True, drop_last=True)
    model = CharRNN(len(dataset.alphabet), args.hidden, args.layers).to(device)
    criterion = nn.CrossEntropyLoss()
    optimizer = optim.AdamW(model.parameters(), lr=5e-3)
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=args.epochs)

    for epoch in range(1, args.epochs + 1):
        losses = []
        for x, y in loader:
            logits, _ = model(x.to(device))
            loss = criterion(logits.reshape(-1, logits.size(-1)), y.to(device).view(-1))
            optimizer.zero_grad(set_to_none=True)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
            optimizer.step()
            losses.append(loss.item())
        scheduler.step()
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}")
    print(sample(model, dataset, text[0], args.generate, device))


if __name__ == "__main__":
    main()
