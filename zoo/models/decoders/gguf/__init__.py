"""How llama.cpp describes each family. `zoo.gguf` reads and writes the files."""
