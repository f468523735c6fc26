"""Crashes, hangs and kills; and that cards, shards and machines change no verdict."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from runner_support import (
    COMMAND,
    environment,
    is_alive,
    qualify,
    records,
    run_on_sim,
    statuses,
    wait_until,
    write,
)

DISASTERS = """
from op_test_base.backend import current

class Test(Witnessed):
    @about(["abs"], "float16")
    def test_1_segfault(self):
        os.write(1, b"last words\\n")
        ctypes.string_at(0)

    @about(["abs"])
    def test_2_out_of_memory(self):
        # The child holds the worker's pipes open, and must not outlive it.
        child = os.fork()
        if not child:
            time.sleep(600)
        open("child", "w").write(str(child))
        os.kill(os.getpid(), signal.SIGKILL)

    @about(["abs"])
    def test_3_hang_holding_the_gil(self):
        ctypes.PyDLL(None).sleep(600)

    @about(["abs"], seconds=120)
    def test_4_slow_but_allowed(self):
        time.sleep(4.2)

    @about(["abs"], seconds=120)
    def test_5_poison(self):
        import paddle
        paddle.abs(paddle.to_tensor([1.0], place=current().place))

    @about(["exp"], seconds=120)
    def test_6_after_the_poison(self):
        import paddle
        assert paddle.exp(paddle.to_tensor([0.0], place=current().place)).numpy() == 1
"""
ORDINARY = """
class Test(Witnessed):
    pass

def add(number):
    @about(["abs"], "float32")
    def test(self):
        if number == 6 and os.path.exists("stall"):
            child = subprocess.Popen(["sleep", "600"])
            with open("pids.new", "w") as file:
                file.write(f"{os.getpid()} {os.getppid()} {child.pid}")
            os.rename("pids.new", "pids")
            ctypes.PyDLL(None).sleep(600)
        if number % 5 == 1:
            self.lack("no kernel")
        assert number % 5
    setattr(Test, f"test_{number:02}", test)

for number in range(12):
    add(number)
"""
VERDICTS = {f"test_{n:02}": {0: "fail", 1: "unsupported"}.get(n % 5, "pass") for n in range(12)}


@pytest.fixture(scope="module")
def disasters(tmp_path_factory):
    home = tmp_path_factory.mktemp("disasters")
    write(home / "t/test_a.py", DISASTERS)
    write(home / "t/test_import.py", "os.abort()")
    done = qualify(home, "run", "t", "--device", "sim", "--timeout", "4", NPU_SIM_FAULT="abs:sticky_error")
    assert done.returncode == 1, done.stderr
    return SimpleNamespace(home=home, out=home / "npu-results")


def test_each_disaster_costs_one_test(disasters):
    assert statuses(disasters.out) == {
        "t/test_import.py": "crash",
        "test_1_segfault": "crash",
        "test_2_out_of_memory": "crash",
        "test_3_hang_holding_the_gil": "timeout",
        "test_4_slow_but_allowed": "pass",
        "test_5_poison": "fail",
        "test_6_after_the_poison": "pass",
    }


def test_a_death_is_recorded_with_its_signal_and_last_output(disasters):
    _, segfault, killed, hang, *_ = records(disasters.out).values()
    assert (segfault["signal"], segfault["kernels"], segfault["dtype"]) == ("SIGSEGV", ["abs"], "float16")
    assert segfault["output"].startswith("last words") and "pluggy" not in segfault["output"]
    assert killed["signal"] == "SIGKILL" and "out of memory" in killed["message"]
    assert "in test_3_hang_holding_the_gil" in hang["output"]


def test_nothing_is_left_of_a_dead_worker(disasters):
    assert not is_alive((disasters.home / "child").read_text())
    assert not list(disasters.home.glob(".scratch/npu-qualify*"))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_a_killed_run_leaves_no_orphans_and_resumes(tmp_path, how):
    write(tmp_path / "t/test_a.py", ORDINARY)
    (tmp_path / "stall").touch()
    run = subprocess.Popen(
        [*COMMAND, "run", "t", "--device", "cpu", "--seed", "7"],
        cwd=tmp_path,
        env=environment(tmp_path),
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    out = tmp_path / "npu-results"
    try:
        wait_until(lambda: (tmp_path / "pids").exists() and len(records(out)) == 6)
    finally:
        os.killpg(run.pid, how)
    assert run.wait(60) != 0
    wait_until(lambda: not any(map(is_alive, (tmp_path / "pids").read_text().split())), 30)
    assert len(records(out)) == 6
    if how == signal.SIGINT:
        assert "6 of 12 tests have no result" in (out / "summary.md").read_text()
    else:
        with (out / "results.jsonl").open("a") as file:
            file.write('{"id": "t/test_a.py::Test::test_06", "sta')
        refused = qualify(tmp_path, "run", "--resume", "--seed", "8")
        assert refused.returncode == 2 and "seed" in refused.stderr
    (tmp_path / "stall").unlink()
    assert qualify(tmp_path, "run", "--resume").returncode == 1
    assert statuses(out) == VERDICTS


def test_merged_shards_give_the_verdicts_of_one_run(tmp_path):
    write(tmp_path / "t/test_a.py", ORDINARY)
    for part in "12":
        qualify(tmp_path, "run", "t", "--device", "cpu", "--shard", f"{part}/2", "--out", part)
    assert records(tmp_path / "1").keys().isdisjoint(records(tmp_path / "2"))
    assert 0 < len(records(tmp_path / "1")) < len(VERDICTS)
    assert qualify(tmp_path, "report", "1", "2", "--out", "all").returncode == 1
    assert statuses(tmp_path / "all") == VERDICTS


MEETING = """
from op_test_base.backend import current

class Test(Witnessed):
    pass

# No test ends before two workers are in one, so both must take part.
def add(number):
    @about(["abs"])
    def test(self):
        open(f"{MEETING}/{os.getpid()}", "w").close()
        while len(os.listdir(MEETING)) < 2:
            time.sleep(0.05)
        self.result.modes = [str(current().place)]
    setattr(Test, f"test_meet_{number}", test)

for number in range(4):
    add(number)
"""


def write_meeting(folder):
    (folder / "meeting").mkdir()
    write(folder / "t/test_0.py", f"MEETING = {str(folder / 'meeting')!r}\n{MEETING}")


@pytest.mark.parametrize("device, cards", [(["sim:1,2"], {1, 2}), (["sim", "-n", "2"], {0, 1})])
def test_each_worker_has_its_own_card(tmp_path, device, cards):
    write_meeting(tmp_path)
    assert qualify(tmp_path, "run", "t", "--device", *device, NPU_SIM_CARDS="3").returncode == 0
    found = {(record["card"], *record["modes"]) for record in records(tmp_path / "npu-results").values()}
    assert found == {(card, f"Place(npu:{card})") for card in cards}


def test_large_tests_run_last_each_in_a_fresh_process(tmp_path):
    tests = """
        class Test(Witnessed):
            def tearDown(self):
                self.result.modes = [str(os.getpid())]
            @about(["abs"], large=True)
            def test_a(self): pass
            @about(["abs"], large=True)
            def test_b(self): pass
            @about(["abs"])
            def test_c(self): pass
    """
    write(tmp_path / "t/test_a.py", tests)
    assert qualify(tmp_path, "run", "t", "--device", "cpu", "--level", "large").returncode == 0
    assert list(statuses(tmp_path / "npu-results")) == ["test_c", "test_a", "test_b"]
    assert len({record["modes"][0] for record in records(tmp_path / "npu-results").values()}) == 3


@pytest.fixture
def socket_machines(tmp_path):
    """Two of execnet's servers on loopback, each on a port that the system chose."""
    command = [sys.executable, "-u", "-m", "execnet.script.socketserver", "127.0.0.1:0"]
    options = {"cwd": tmp_path, "env": environment(tmp_path), "stdout": subprocess.PIPE, "text": True}
    servers = [subprocess.Popen(command, **options) for _ in range(2)]
    try:
        ports = [re.search(r"(\d+)\)", server.stdout.readline())[1] for server in servers]
        yield [f"socket=127.0.0.1:{port}" for port in ports]
    finally:
        for server in servers:
            server.kill()
            server.communicate()


def test_socket_workers_give_the_verdicts_of_one_run_and_survive_a_crash(tmp_path, socket_machines):
    write_meeting(tmp_path)
    write(tmp_path / "t/test_a.py", ORDINARY)
    write(tmp_path / "t/test_1.py", "class T(unittest.TestCase):\n def test_abort(self): os.abort()")
    machines = [f"--machine={machine}//python={sys.executable}" for machine in socket_machines]
    done = qualify(tmp_path, "run", "t", "--device", "sim", *machines)
    assert (done.returncode, done.stderr) == (1, "")
    meetings = {f"test_meet_{number}": "pass" for number in range(4)}
    assert statuses(tmp_path / "npu-results") == {**VERDICTS, **meetings, "test_abort": "crash"}
    found = records(tmp_path / "npu-results")
    assert {record["machine"] for record in found.values()} == set(socket_machines)
    assert found["t/test_1.py::T::test_abort"]["signal"] == "SIGABRT"


@pytest.fixture
def ssh_machine(tmp_path):
    """A real sshd on loopback, which knows only a key that is made here."""
    if not (sshd := shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("needs OpenSSH's server")
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "known_hosts").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host_key.pub').read_text()}")
    (tmp_path / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {tmp_path}/host_key\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {tmp_path}/user_key.pub\nAuthenticationMethods publickey\nUsePAM yes\n"
    )
    (tmp_path / "ssh_config").write_text(
        f"HostName 127.0.0.1\nPort {port}\nIdentityFile {tmp_path}/user_key\nIdentitiesOnly yes\n"
        f"UserKnownHostsFile {tmp_path}/known_hosts\nBatchMode yes\n"
    )
    command = [sshd, "-D", "-e", "-f", tmp_path / "sshd_config"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            greeting = server.stderr.readline()
            if "privilege separation directory" in greeting:
                pytest.skip(greeting)
            assert "listening" in greeting, greeting
            yield f"ssh=rack1//ssh_config={tmp_path}/ssh_config//python={sys.executable}"
        finally:
            server.kill()


def test_a_machine_behind_ssh_gets_the_settings_and_survives_a_crash(tmp_path, ssh_machine):
    remote = f"--machine={ssh_machine}//env:NPU_SIM_CACHE={environment(tmp_path)['NPU_SIM_CACHE']}"
    tests = ["npu_tests/test_softmax.py", "--level=quick", "-k", "float32"]
    run = run_on_sim(tmp_path, *tests, remote, NPU_SIM_FAULT="softmax_grad:crash")
    assert run.blamed == {"softmax_grad"}
    assert {(each["status"], each["machine"]) for each in run.results.values()} == {
        ("pass", "ssh=rack1"),
        ("crash", "ssh=rack1"),
    }


def test_a_paddle_that_dies_at_start_is_a_broken_environment(tmp_path):
    write(tmp_path / "site/paddle.py", "os.write(2, b'bad driver'); os.abort()", "import os\n")
    done = qualify(tmp_path, "doctor", PYTHONPATH=str(tmp_path / "site"))
    assert done.returncode == 2 and "SIGABRT" in done.stderr and "bad driver" in done.stderr


def test_a_gradient_test_is_not_blamed_for_its_forward_kernels_crash(tmp_path):
    test = "npu_tests/test_softmax.py::TestSoftmax::test_grad_float32"
    qualify(tmp_path, "run", test, "--device", "sim", "--level", "quick", NPU_SIM_FAULT="softmax:crash")
    crash = records(tmp_path / "npu-results")[test]
    assert (crash["status"], crash["kernels"], crash["blamed"]) == ("crash", ["softmax_grad"], ["softmax"])
    assert "Segmentation fault" in crash["output"] and "backend" not in crash["output"]


LEAKING = """
KEPT = []

def add(number):
    class Test(Witnessed):
        @classmethod
        def tearDownClass(cls):
            open("torn_down", "a").write(f"{number} ")

    for repeat in range(100):
        @about(["abs"], "float32")
        def test(self):
            KEPT.append(os.urandom(int(os.environ["NPU_TEST_LEAK"])))
            open("pids", "a").write(f"{os.getpid()} ")
        setattr(Test, f"test_{repeat:02}", test)
    globals()[f"Test{number}"] = Test

for number in range(6):
    add(number)
"""


@pytest.mark.parametrize(("leak", "processes"), [(1, 1), (1 << 20, 2)])
def test_only_a_worker_that_has_grown_is_replaced_and_no_test_is_lost(tmp_path, leak, processes):
    write(tmp_path / "test_leaking.py", LEAKING)
    done = qualify(
        tmp_path, "run", "test_leaking.py", "-n1", "--device=cpu", "--out=out", NPU_TEST_LEAK=str(leak)
    )
    assert done.returncode == 0, done.stdout
    assert [record["status"] for record in records(tmp_path / "out").values()] == ["pass"] * 600
    pids = (tmp_path / "pids").read_text().split()
    assert (len(pids), min(len(set(pids)), 2)) == (600, processes)
    assert (tmp_path / "torn_down").read_text().split() == list("012345")
