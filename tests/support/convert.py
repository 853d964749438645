"""Runs llama.cpp's converter on tiny models, in a process that has its own `gguf` package.

    convert.py LLAMA_SOURCE TOKENIZER FOLDER...

Each folder gets `f32.gguf` and `q8_0.gguf`. The converter knows only published vocabularies, so
that one step is replaced.
"""

import sys
from pathlib import Path


def main(source, tokenizer, *folders):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import conversion
    import gguf
    import torch
    from gguf_files import add_tokenizer

    kinds = {"f32": gguf.LlamaFileType.ALL_F32, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
    for folder in map(Path, folders):
        settings = conversion.ModelBase.load_hparams(folder, False)
        converter = conversion.get_model_class(settings["architectures"][0])
        converter.set_vocab = lambda self: add_tokenizer(self.gguf_writer, Path(tokenizer))
        converter.no_mtp = True
        for name, kind in kinds.items():
            with torch.inference_mode():
                converter(folder, kind, folder / f"{name}.gguf", eager=True).write()


if __name__ == "__main__":
    main(*sys.argv[1:])
