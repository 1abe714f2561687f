import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import quantgemm
from integer_weights import make_weights
from quantgemm import Error, tuning


@pytest.fixture(autouse=True)
def table(tmp_path):
    yield tuning.use_table(tmp_path / "cache" / "table.json").path
    tuning.use_table()


def make_linear(device, scheme="int8", n=64, k=128, dtype=torch.bfloat16):
    floats = torch.nn.Linear(k, n, device=device, dtype=dtype)
    return quantgemm.nn.Linear.from_float(floats, scheme)


def make_tokens(m, device, k=128, dtype=torch.bfloat16):
    return torch.randn(m, k, device=device, dtype=dtype)


def make_command(device, *arguments):
    package = Path(quantgemm.__file__).parent
    search_path = os.pathsep.join([str(package / "bin"), str(package / "lib"), os.environ["PATH"]])
    program = shutil.which("quantgemm", path=search_path)
    return [program, *map(str, arguments), *(["--cpu"] if device == "cpu" else [])]


def run_command(device, *arguments):
    return subprocess.run(make_command(device, *arguments), capture_output=True, text=True)


@pytest.mark.parametrize("scheme", quantgemm.schemes())
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_layer_problem_equals_the_recorded_problem(device, scheme, dtype):
    layer = make_linear(device, scheme, n=68, dtype=dtype)
    for m in (1, 5):
        with tuning.record() as problems:
            layer(make_tokens(m, device, dtype=dtype))
        expected = tuning.layer_problem(scheme, m, 68, 128, dtype=dtype, device=device)
        assert problems == [expected]


@pytest.mark.parametrize("scheme", [name for name in quantgemm.schemes() if name != "llm.int8"])
def test_config_expert_problems_equal_the_recorded_problems(device, scheme, tmp_path):
    config = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 1}
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"num_experts": 4, "num_experts_per_tok": 2})
    )
    layers = [layer for layer in tuning.model_layers(tmp_path) if layer.experts]
    gate_up, down = (torch.randn(4, x.n, x.k, device=device, dtype=torch.bfloat16) for x in layers)
    experts = quantgemm.nn.Experts.from_float(gate_up, down, scheme)
    weights, ids = torch.rand(3, 4, device=device).topk(2)
    with tuning.record() as problems:
        experts(make_tokens(3, device), ids, weights)
    expected = tuning.layer_problems(scheme, layers, 3, 3, device=device)
    assert [p.fields for p in problems] == [p.fields for p in expected]


def test_a_recorded_problem_has_the_input_format_of_its_layer(device):
    floats = torch.nn.Linear(128, 64, device=device, dtype=torch.bfloat16)
    layer = quantgemm.nn.Linear.from_float(floats, "int4-a8", input_format="fp8")
    with tuning.record() as problems:
        layer(make_tokens(3, device))
    assert problems == [
        tuning.layer_problem("int4-a8", 3, 64, 128, device=device, input_format="fp8")
    ]
    (result,) = tuning.tune(problems, budget=1, save=False, progress=False)
    assert (result.problem.a, result.problem.b, result.wrong) == ("fp8", "int4", [])


def test_w4a8_experts_with_activation_order_have_their_recorded_problem(device):
    options = {"group_size": 128, "scale_type": "bf16", "asymmetric": False}
    gate_up, down = (make_weights(device, 4, 256, k, **options) for k in (256, 128))
    weights, ids = torch.rand(3, 4, device=device).topk(2)
    with tuning.record() as problems:
        quantgemm.nn.Experts(gate_up, down, "int4-a8")(make_tokens(3, device, 256), ids, weights)
    layer = tuning.Layer(
        n=256, k=256, experts=4, experts_per_token=2, gated=True, activation_order=True
    )
    (expected,) = tuning.layer_problems("int4-a8", [layer], 3, 3, device=device)
    assert problems[0].fields == expected.fields


def test_recordings_nest_and_see_calls_that_were_planned_before(device):
    layer = make_linear(device)
    layer(make_tokens(2, device))
    with tuning.record() as outer:
        layer(make_tokens(2, device))
        with tuning.record() as inner, tuning.force(swizzle=2):
            layer(make_tokens(3, device))
            layer(make_tokens(3, device))
        layer(make_tokens(2, device))
    assert [p.m for p in outer] == [2, 3]
    assert [p.m for p in inner] == [3]


def test_every_kernel_can_be_forced_or_gives_the_reason(device):
    layer, x = make_linear(device), make_tokens(8, device)
    with tuning.record() as problems:
        expected = layer(x)
    statuses = tuning.kernels(problems[0])
    assert [k.name for k in statuses] == [k.name for k in tuning.catalogue(device=device)]
    for kernel in statuses:
        with tuning.force(kernel.name):
            if kernel.declines_because:
                with pytest.raises(Error) as error:
                    layer(x)
                assert kernel.declines_because in str(error.value)
            else:
                assert torch.equal(layer(x), expected)
                assert tuning.choose(problems[0]).kernel == kernel.name
                assert f"Plan       {kernel.name}" in tuning.explain(problems[0])


def test_forcing_ends_with_its_block_and_applies_to_one_thread():
    layer, x = make_linear("cpu"), make_tokens(8, "cpu")
    expected, other_thread_outputs = layer(x), []
    with tuning.force("none"):
        with pytest.raises(Error, match="'none'"):
            layer(x)
        thread = threading.Thread(target=lambda: other_thread_outputs.append(layer(x)))
        thread.start()
        thread.join()
    with pytest.raises(Error, match="along_m"), tuning.force(raster="diagonal"):
        pass
    assert torch.equal(layer(x), expected)
    assert torch.equal(other_thread_outputs[0], expected)


def test_a_candidate_is_forced_with_launch_options(device):
    problem = tuning.layer_problem("int8", 8, 64, 128, device=device)
    last = tuning.candidates(problem)[-1]
    with tuning.force(last, raster="along_n", dependent_launch=False):
        assert str(tuning.choose(problem)) == f"{last} along N without dependent launch"


def test_tuning_saves_entries_that_later_calls_use(device, table, capsys):
    layer, x = make_linear(device), make_tokens(4, device)
    expected = layer(x)
    problems = tuning.layer_problems("int8", tuning.layers(k=[128], n=[64]), 3, 6, device=device)
    results = tuning.tune(problems)
    assert [result.problem.m for result in results] == [3, 4, 6]
    assert all(0 < result.us <= result.default_us for result in results)
    printed = capsys.readouterr().err
    assert "[3/3] M 6, N 64, K 128" in printed
    assert printed.endswith(tuning.report(results))
    assert tuning.table() == (table, 3, "")
    assert str(tuning.choose(problems[1])) == str(results[1].choice)
    assert torch.equal(layer(x), expected)

    document = json.loads(table.read_text())
    for entry in document["plans"]:
        entry["choice"] = {
            **entry["default_choice"],
            "schedule": dict(entry["default_choice"]["schedule"], launch={"swizzle": 7}),
        }
    table.write_text(json.dumps(document))
    tuning.use_table(table)
    assert str(tuning.choose(problems[1])).endswith("swizzle 7")


def test_an_interruption_keeps_the_finished_entries():
    def interrupt(line):
        if line.startswith("[2/"):
            raise KeyboardInterrupt

    problems = tuning.layer_problems("int8", [tuning.Layer(n=8, k=16)], device="cpu")
    with pytest.raises(KeyboardInterrupt):
        tuning.tune(problems, progress=interrupt)
    assert tuning.use_table(tuning.table().path).entries == 2


def test_sigint_raises_keyboard_interrupt_and_keeps_the_reported_entries(table):
    script = """if True:
        import os, signal, sys, threading
        from quantgemm import tuning
        signal.signal(signal.SIGINT, signal.default_int_handler)
        tuning.use_table(sys.argv[1])
        lines = []
        for attempt in range(10):
            layers = [tuning.Layer(n=n, k=16 + attempt) for n in range(1, 200)]
            problems = tuning.layer_problems("int8", layers, device="cpu", m_end=4)
            try:
                threading.Timer(0.03, os.kill, (os.getpid(), signal.SIGINT)).start()
                tuning.tune(problems, progress=lines.append)
                signal.pause()
            except KeyboardInterrupt:
                pass
        print(len(lines))
    """
    done = subprocess.run([sys.executable, "-c", script, table], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 0 <= tuning.use_table(table).entries - int(done.stdout) <= 10


def test_sigint_makes_the_command_report_its_saved_entries(table):
    sizes = ",".join(str(size) for size in range(64, 128))
    command = make_command("cpu", "tune", "-k", sizes, "-n", sizes, "--table", table)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        assert process.stderr.readline().startswith("[1/")
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate()
    assert process.returncode == 1
    skipped, total = re.search(r"(\d+) of (\d+) problems .* interruption", output).groups()
    assert tuning.use_table(table).entries == int(total) - int(skipped)


def test_a_table_of_the_first_release_gains_entries(table):
    stored = Path(__file__).parents[1] / "stored" / "0.1.0" / "tuning.json"
    table.parent.mkdir()
    shutil.copyfile(stored, table)
    tuning.tune(tuning.layer_problems("int8", [tuning.Layer(n=8, k=16)], 1, 2, device="cpu"))
    old, *new = json.loads(table.read_text())["plans"]
    assert [old] == json.loads(stored.read_text())["plans"]
    assert [entry["problem"]["m"] for entry in new] == [1, 2]


def test_a_corrupt_table_is_reported_and_unchanged(table):
    table.parent.mkdir()
    table.write_bytes(b'{"format": "\xff')
    assert "cannot be read" in tuning.use_table(table).damage
    assert make_linear("cpu")(make_tokens(2, "cpu")).shape == (2, 64)
    with pytest.raises(Error, match="repair or delete the file"):
        tuning.tune([tuning.layer_problem("int8", 1, 8, 16, device="cpu")])
    assert table.read_bytes() == b'{"format": "\xff'


def test_the_environment_names_the_table(monkeypatch, tmp_path):
    names = ["QUANTGEMM_TUNING_TABLE", "XDG_CACHE_HOME", "HOME"]
    for name in names:
        monkeypatch.setenv(name, str(tmp_path / name))
    for name, rest in zip(
        names, ["", "quantgemm/tuning.json", ".cache/quantgemm/tuning.json"], strict=True
    ):
        assert tuning.use_table().path == tmp_path / name / rest
        make_linear("cpu")(make_tokens(2, "cpu"))
        monkeypatch.delenv(name)
    assert tuning.use_table().path is None
    make_linear("cpu")(make_tokens(2, "cpu"))
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(Error, match="no home directory"):
        tuning.tune([tuning.layer_problem("int8", 1, 8, 16, device="cpu")])


def test_the_command_tunes_a_models_config(device, table, tmp_path):
    config = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    config |= {"num_local_experts": 4, "num_experts_per_tok": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    arguments = ["tune", "--config", tmp_path, "--tensor-parallel", "2", "--m-end", "2"]
    done = run_command(device, *arguments, "--table", table)
    assert done.returncode == 0, done.stderr
    assert "Speed-up in geometric mean" in done.stdout
    assert tuning.use_table(table).entries == 8
    for problem in tuning.layer_problems(
        "int8", tuning.model_layers(tmp_path, 2), 1, 2, device=device
    ):
        assert f"at M = {problem.m}," in tuning.explain(problem)


def test_the_command_tunes_the_layers_of_a_gptq_checkpoint(device, table, tmp_path):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}
    config = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config |= {"torch_dtype": "float16", "quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    done = run_command(device, "tune", "--config", tmp_path, "--m-end", "1", "--table", table)
    assert done.returncode == 0, done.stderr
    tuning.use_table(table)

    format = "int4:1x32:f16:asymmetric"
    q = quantgemm.quantize(torch.randn(64, 128, device=device), format)
    g_idx = torch.arange(128, dtype=torch.int32, device=device) % 4
    weights = quantgemm.QuantizedTensor.from_groups(
        q.values, q.scales, format, q.zero_points, g_idx
    )
    with tuning.record() as problems:
        quantgemm.matmul(make_tokens(1, device, dtype=torch.float16), quantgemm.prepare(weights))
    assert "at M = 1," in tuning.explain(problems[0])
    down = tuning.model_layers(tmp_path)[-1]
    assert (down.weight_format, down.activation_order) == (format, True)
    assert problems == tuning.layer_problems(
        "int4-a16", [down], 1, 1, dtype=torch.float16, device=device
    )


INT4_OPTIONS = ["--weights", "int4:1x32:f16:asymmetric", "--activation-order"]
INT4_OPTIONS += ["-m", "3", "-n", "64", "-k", "256"]


def test_the_demo_applies_zero_points_and_activation_order(device):
    done = run_command(device, "demo", *INT4_OPTIONS)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "int4:1x32:f16:asymmetric, with activation order" in done.stdout
    assert float(re.search(r"Error +([\d.]+)%", done.stdout)[1]) < 10


@pytest.mark.parametrize("experts", [0, 4])
def test_bench_times_every_candidate_of_a_weight_format(device, experts):
    options = ["--sweep", "inf", "--json", *(["--experts", experts] if experts else [])]
    done = run_command(device, "bench", *INT4_OPTIONS, *options)
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)["rows"]
    assert (row["scheme"], row["activation_order"]) == ("int4-a16", True)
    layer = tuning.Layer(
        n=64, k=256, experts=experts, weight_format=row["weights"], activation_order=True
    )
    (problem,) = tuning.layer_problems("int4-a16", [layer], 3, 3, device=device)
    assert [x["plan"] for x in row["gemm_candidates"]] == list(map(str, tuning.candidates(problem)))
    assert all(x["us"] > 0 for x in row["gemm_candidates"])


@pytest.mark.parametrize("option", [["--weights", "int4"], ["--activation-order"]])
def test_the_command_refuses_weight_options_that_the_scheme_would_ignore(option):
    done = run_command("cpu", "demo", "--scheme", "fp8", *option)
    assert done.returncode == 1
    assert option[0] in done.stderr


def test_paddle_rows_round_trip(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("32,64,128,21,0,0,15,0,0,9,0,0.5\n8,64,128,23,1,0,18,2,1,9,256,0.25\n")
    rows = tuning.read_paddle_csv(path)
    assert tuning.find_paddle_row(rows, m=4, k=64, n=128).algorithm["id"] == 21
    assert tuning.find_paddle_row(rows, m=4, k=128, n=64) is None
    tuning.write_paddle_csv(tmp_path / "copy.csv", rows)
    assert tuning.read_paddle_csv(tmp_path / "copy.csv") == rows[::-1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": "fp8"}, "dtype is 'fp8'"),
        ({"is_read_from_file": True}, "exactly one"),
        ({"N": [64, 128]}, "K has 1 values and N has 2"),
        ({"K": [1.5]}, "K is 1.5"),
        ({"K": 128}, "list of ints"),
        ({"M_start": 9}, "from 9 to 5"),
    ],
)
def test_paddles_tuner_refuses_bad_arguments(tmp_path, change, message):
    arguments = {"K": [128], "N": [64], "M_start": 1, "M_end": 5, "dtype": "int8"}
    arguments |= {"is_test": True, "is_read_from_file": False, "path": tmp_path / "rows.csv"}
    with pytest.raises(Error, match=message):
        quantgemm.compat.tune_cublaslt_gemm(**arguments | change)
    assert not arguments["path"].exists()


@pytest.mark.cuda
def test_paddles_tuner_writes_rows_and_runs_them(tmp_path):
    path = tmp_path / "rows.csv"
    sizes = (torch.tensor([1024]), torch.tensor([512]))
    for _ in range(2):
        tuned = quantgemm.compat.tune_cublaslt_gemm(*sizes, 4, 10, "int8", True, False, str(path))
    rows = tuning.read_paddle_csv(path)
    assert [(row.m, row.k, row.n) for row in rows] == [(m, 1024, 512) for m in (4, 8, 10)]
    timed = quantgemm.compat.tune_cublaslt_gemm(
        [1024, 256], [512, 512], 4, 10, "int8", False, True, path
    )
    assert [x.choice for x in timed[:3]] == [x.choice for x in tuned]
    assert all(x.choice == x.default_choice for x in timed[3:])
    assert not any(x.wrong for x in timed)


@pytest.mark.cuda
def test_cublaslt_replays_in_a_graph():
    layer, x = make_linear("cuda"), make_tokens(8, "cuda")
    graph = torch.cuda.CUDAGraph()
    with tuning.force("cublaslt_int8"):
        layer(x)
        with torch.cuda.graph(graph):
            y = layer(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, layer(x))
