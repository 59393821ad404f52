"""The expand, inspect and verify commands."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import timm
import torchvision
from checks import output_difference, randomise
from click.testing import CliRunner
from growkit.cli.main import growkit as command
from safetensors.torch import load_file, save_file
from support import images, small_cnn

import growkit

OWN = ("--model", "support:small_cnn")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def own():
    model = randomise(small_cnn(), images())
    save_file(model.state_dict(), "own.safetensors")
    return model


def run(*arguments, status=0):
    result = CliRunner().invoke(command, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_a_bare_resnet_grows_twice_with_no_other_flag():
    x = images(side=64)
    model = randomise(timm.create_model("resnet18"), x)
    save_file(model.state_dict(), "model.safetensors")
    report = run("expand", "model.safetensors", "--channels", "8")
    assert len(report.splitlines()) <= 24
    assert all(part in report for part in ("64 -> 72", "11,689,512 ->", "resnetblur18", "Output difference"))
    run("expand", "model-grown.safetensors", "--channels", "8")
    twice = growkit.load("model-grown-grown.safetensors", "torchvision:resnet18")
    assert twice.conv1.out_channels == 80
    assert output_difference(model, twice, x) < 1e-4
    assert "same function" in run("verify", "model.safetensors", "model-grown-grown.safetensors")


def test_the_report_of_densenet_201_stays_short():
    save_file(torchvision.models.densenet201().state_dict(), "model.safetensors")
    assert (
        len(
            run(
                "expand", "model.safetensors", "-n", "1", "--input-shape", "1,3,32,32", "--dry-run"
            ).splitlines()
        )
        < 24
    )
    assert os.listdir() == ["model.safetensors"]


@pytest.mark.parametrize(
    "options",
    [
        ("--ratio", "1.5", "--multiple-of", "4", "--init", "split", "--seed", "3"),
        ("-n", "2", "--only", "0", "--input-shape", "(1, 3, 9, 9)"),
        ("--outputs", "2", "--inputs", "1"),
        ("--strategy", "lateral"),
        ("--strategy", "depth", "--skip", "0"),
        ("-n", "2", "--dtype", "bfloat16"),
    ],
)
def test_each_kind_of_growth_verifies_and_grows_again(own, options):
    run("expand", "own.safetensors", *OWN, *options, "-o", "é t/wide.safetensors")
    run("expand", "é t/wide.safetensors", *OWN, "-n", "1")
    assert "same function" in run("verify", "own.safetensors", "é t/wide-grown.safetensors", *OWN)


def test_verify_fails_for_another_function(own):
    run("expand", "own.safetensors", *OWN, "-n", "2", "--init", "random")
    assert "do not compute" in run("verify", "own.safetensors", "own-grown.safetensors", *OWN, status=1)


def test_a_factory_in_the_working_folder(own):
    Path("my_net.py").write_text("from support import small_cnn as make")
    run("expand", "own.safetensors", "--model", "my_net:make", "-n", "2")
    assert load_file("own-grown.safetensors")["0.bias"].shape == (10,)


def test_inspect(own):
    assert "2 of 3 groups can grow" in run("inspect", "own.safetensors", *OWN, "--picture", "graph.png")
    assert Path("graph.png").read_bytes().startswith(b"\x89PNG")
    groups = json.loads(run("inspect", "own.safetensors", *OWN, "--json"))["groups"]
    assert [(group["width"], group["granularity"], group["cause"]) for group in groups] == [
        (8, 1, None),
        (6, 1, None),
        (5, 0, "interface"),
    ]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("own.safetensors", "-n", "1"), 1, "can't tell which model"),
        (("own.safetensors", "-n", "1", "--model", "resnet19"), 1, "resnet19"),
        (("own.safetensors", "-n", "1", "--model", "resnet18"), 1, "missing from the file"),
        (("own.safetensors", "-n", "1", "--model", "nowhere:make"), 1, "nowhere"),
        (
            ("own.safetensors", "-n", "1", *OWN, "--input-shape", "1,4,8,8"),
            1,
            "does not run on inputs of shape",
        ),
        (("own.safetensors", "-n", "1", *OWN, "--input-shape", "1,3,99999,99999"), 1, "limit"),
        (("own.safetensors", "-n", "1", *OWN, "--skip", "*"), 1, "nothing can grow"),
        (("own.safetensors", "-n", "1", *OWN, "-o", "./own.safetensors", "--force"), 1, "is the input"),
        (("own.safetensors", "-n", "1", *OWN, "-o", "wide.pt"), 1, "safetensors only"),
        (("own.safetensors", "-n", "1", *OWN, "-o", "own.safetensors/a.safetensors"), 1, "can't write"),
        (("missing.safetensors", "-n", "1"), 1, "can't read missing.safetensors"),
        (("own.safetensors", "-n", "0"), 2, "--channels"),
        (("own.safetensors", "-n", "1", "--input-shape", "1,three"), 2, "--input-shape"),
        (("own.safetensors",), 2, "how much"),
    ],
)
def test_bad_input_gets_one_message_and_no_file(own, arguments, status, message):
    output = run("expand", *arguments, status=status)
    assert message in output.splitlines()[-1]
    assert status == 2 or len(output.splitlines()) == 1
    assert os.listdir() == ["own.safetensors"]


def test_an_existing_output_needs_force(own):
    Path("own-grown.safetensors").write_text("precious")
    assert "--force" in run("expand", "own.safetensors", *OWN, "-n", "1", status=1)
    assert Path("own-grown.safetensors").read_text() == "precious"
    run("expand", "own.safetensors", *OWN, "-n", "1", "--force")
    Path("plain").touch()
    assert Path("own-grown.safetensors").stat().st_mode == Path("plain").stat().st_mode


def process(*arguments, before="", environment=None, **options):
    code = f"{before}\nfrom growkit.cli.main import main\nmain()"
    paths = os.pathsep.join(str(Path(__file__).parents[2] / name) for name in ("tests/support", "benchmarks"))
    variables = os.environ | {"PYTHONPATH": paths} | (environment or {})
    return subprocess.Popen(
        [sys.executable, "-c", code, *arguments], env=variables, stderr=subprocess.PIPE, text=True, **options
    )


def test_help_imports_no_torch():
    before = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules, file=sys.stderr))"
    assert process("--help", before=before, stdout=subprocess.DEVNULL).communicate()[1].strip() == "False"


REPLACING = ("expand", "own.safetensors", *OWN, "-n", "1", "-o", "old.safetensors", "--force")


def test_a_full_disk_leaves_the_old_file(own):
    Path("old.safetensors").write_text("precious")
    child = process(*REPLACING, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)))
    assert "can't write old.safetensors" in child.communicate()[1]
    assert sorted(os.listdir()) == ["old.safetensors", "own.safetensors"]
    assert Path("old.safetensors").read_text() == "precious"


@pytest.mark.parametrize("kind", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_the_write_leaves_the_old_file(own, kind):
    Path("old.safetensors").write_text("precious")
    child = process(
        *REPLACING, before="import os, time; os.fsync = lambda _: (open('writing', 'w'), time.sleep(60))"
    )
    while not Path("writing").exists() and child.poll() is None:
        time.sleep(0.05)
    child.send_signal(kind)
    assert "Traceback" not in child.communicate()[1]
    assert Path("old.safetensors").read_text() == "precious"
    assert sorted(file.name for file in Path().rglob("*.safetensors")) == [
        "old.safetensors",
        "own.safetensors",
    ]
    assert kind == signal.SIGKILL or len(os.listdir()) == 3


def test_a_hub_that_cannot_be_reached(folder):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{unanswered.getsockname()[1]}",
            "HF_HOME": str(folder / "cache"),
        }
        child = process("expand", "someone/model", "-n", "1", environment=hub | {"NO_PROXY": "127.0.0.1"})
        message = child.communicate(timeout=120)[1]
    assert child.returncode == 1
    assert message.startswith("Error: someone/model is not a file or folder, and fetching it")


@pytest.mark.parametrize("name", sorted(command.commands))
def test_each_help_ends_with_an_example_that_parses(name):
    example = CliRunner().invoke(command, [name, "--help"]).output.splitlines()[-1].split()
    assert example[:2] == ["growkit", name]
    command.commands[name].make_context(name, example[2:])
