"""Linux may hand a process's SIGTERM to any of its threads."""

from embedshard_server.children import Child, stop_children

CHILD = """
import signal, threading, time
from embedshard_server.children import Parent

def terminate_this_thread():
    time.sleep(0.2)  # until the main thread waits again
    signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

Parent().wait_for_stop(lambda: threading.Thread(target=terminate_this_thread).start() or {})
"""


def test_child_stops_when_a_thread_other_than_the_main_one_gets_sigterm(tmp_path, monkeypatch):
    (tmp_path / "signalled_child.py").write_text(CHILD)
    monkeypatch.chdir(tmp_path)
    child = Child("the child", "signalled_child", import_from_cwd=True)
    try:
        child.send({})
        assert child.receive() == {}
        assert child.process.wait(20) == 0
    finally:
        child.process.kill()
        stop_children([child])
