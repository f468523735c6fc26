"""Every command of the manual is run, with the simulated NPU in place of the device `npu`."""

import re
import shlex
from pathlib import Path

import pytest
from runner_support import qualify, write

ROOT = Path(__file__).parents[1]
SOFTMAX = "npu_tests/test_softmax.py::TestSoftmax"
TRAINING = """
import paddle

model = paddle.nn.Linear(4, 2)
optimizer = paddle.optimizer.SGD(parameters=model.parameters())
for _ in range(3):
    model(paddle.rand([3, 4])).mean().backward()
    optimizer.step()
"""
OWN_TEST = """
from op_test_base import OpTest, Sample
import paddle

class TestTanh(OpTest):
    api, kernels, dtypes = paddle.tanh, ["tanh"], ["float32"]

    def samples(self, make):
        yield Sample(make(3, 5))
"""


def commands_of(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.S)
    lines = [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
    return [words for words in lines if "npu-qualify" in words[:2]]


def shortened(command, arguments):
    """Fewer tests, and a smaller model, than the manual's commands would take."""
    if command == "model":
        return ["train.py" if word == "resnet50" else word for word in arguments]
    if command == "mutate":
        return [*arguments, "--sample=1", *["npu_tests/test_softmax.py"] * ("my_tests/" not in arguments)]
    if command in ("run", "bench"):
        return [SOFTMAX, *arguments, *["-k", "output_float16"] * (command == "bench")]
    return arguments


def prepare(page, folder, variables):
    write(folder / "train.py", TRAINING, preamble="")
    write(folder / "my_tests/test_tanh.py", OWN_TEST, preamble="")
    (folder / "known.txt").write_text("")
    (folder / "device.toml").write_text(
        next(iter(re.findall(r"```toml\n(.*?)```", page.read_text("utf-8"), re.S)), "")
    )
    if page.name == "running.md":
        qualify(folder, "run", SOFTMAX, "--out=last-release", **variables)
    if page.name == "models.md":
        import paddle

        image = paddle.static.InputSpec([None, 3, None, None], name="image")
        paddle.jit.save(paddle.nn.Conv2D(3, 1, 1), str(folder / "inference/model"), [image])
        qualify(folder, "capture", "train.py", "--out=job.rank0.calls")
        (folder / "job.rank1.calls").write_bytes((folder / "job.rank0.calls").read_bytes())


PAGES = [page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if commands_of(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_of_a_page_work_in_their_order(page, tmp_path):
    variables = {"NPU_TEST_DEVICE": "sim", "NPU_TEST_LEVEL": "quick"}
    prepare(page, tmp_path, variables)
    for words in commands_of(page):
        start = words.index("npu-qualify")
        command, *arguments = (re.sub(r"^npu(?=:|$)", "sim", word) for word in words[start + 1 :])
        faults = dict(word.split("=", 1) for word in words[:start])
        planted = {"NPU_SIM_FAULT": "softmax_grad:zeros"} if command == "repro" else faults
        done = qualify(tmp_path, command, *shortened(command, arguments), **variables, **planted)
        statuses = (0, 1) if command == "mutate" else (bool(faults),)  # the level quick may miss a mutant
        assert done.returncode in statuses and "Traceback" not in done.stderr, (
            f"{shlex.join(words)}\n{done.stdout}{done.stderr}"
        )


def test_both_readmes_give_the_same_commands_links_and_figures():
    english, chinese = (ROOT / name for name in ("README.md", "README.zh-CN.md"))
    assert commands_of(english) == commands_of(chinese)
    for pattern in (r"\(docs/[^)]+\)", r"\d[\d,.]*\d"):
        assert sorted(re.findall(pattern, english.read_text("utf-8"))) == sorted(
            re.findall(pattern, chinese.read_text("utf-8"))
        )
