"""llama.cpp's converter. It has its own `gguf` package, so it runs in another process, which is reused."""

import functools
import json
import os
import runpy
import subprocess
import sys
import traceback


@functools.cache
def _process():
    from peers import recent_llama_cpp

    command = [sys.executable, "-P", __file__, recent_llama_cpp() / "source"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def llama_convert(folder, output, *options):
    """The vocabulary is only a size, since the converter refuses tokenizers that it does not know."""
    print(json.dumps([str(folder), "--outfile", str(output), *options]), file=_process().stdin, flush=True)
    failure = json.loads(_process().stdout.readline())
    assert not failure, failure
    return output


def _serve(source):
    sys.path[:0] = source, f"{source}/gguf-py"
    answers, sys.stdout = sys.stdout, sys.stderr
    main = runpy.run_path(f"{source}/convert_hf_to_gguf.py")["main"]
    from conversion import load_all_models
    from conversion.base import ModelBase, TextModel

    def load_hparams(folder, *_, **__):
        """Not through transformers, which has renamed some of the keys that the converter reads."""
        return json.loads((folder / "config.json").read_text())

    def prepare_metadata(model, vocab_only, original=TextModel.prepare_metadata):
        model.set_vocab = lambda: None
        original(model, vocab_only)
        model.gguf_writer.add_tokenizer_model("none")
        model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])

    ModelBase.load_hparams, TextModel.prepare_metadata = staticmethod(load_hparams), prepare_metadata
    load_all_models()
    for line in sys.stdin:
        if os.fork():  # its options stay behind in its classes
            if os.wait()[1]:
                print('"the converter died"', file=answers, flush=True)
            continue
        sys.argv[1:] = json.loads(line)
        try:
            failure = main()
        except (Exception, SystemExit):
            failure = traceback.format_exc()
        print(json.dumps(failure), file=answers, flush=True)
        os._exit(0)


if __name__ == "__main__":
    _serve(sys.argv[1])
